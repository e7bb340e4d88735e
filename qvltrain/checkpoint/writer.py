"""Writes a checkpoint while training goes on. It is whole or absent, on any number of ranks.

Each rank's threads write its files into a partial folder and leave a receipt there. Rank 0's thread waits for all the
receipts, adds the manifest and renames the folder. The threads run no collective and touch no device, so a checkpoint
is completed even while a rank's training loop is stuck or has failed.
"""

import json
import math
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent import futures
from pathlib import Path
from typing import Any

from torch import Tensor

from qvltrain.checkpoint.files import partial_name, replace_folder, writing
from qvltrain.checkpoint.host_buffer import HostBuffer, Pipe
from qvltrain.checkpoint.store import shard_key, write_manifest
from qvltrain.errors import RunFault
from qvltrain.models.source import device_threads
from qvltrain.models.tensor_file import write_tensors
from qvltrain.parallel.engines.engine import WEIGHT, Shard
from qvltrain.parallel.mesh import Mesh

SECONDS_BETWEEN_LOOKS = 0.02
# In a run that has failed, a rank may be dead. This must end before the ranks give each other up.
SECONDS_FOR_OTHERS_AFTER_FAILURE = 10.0
COMFORT = "Earlier checkpoints are untouched"
# One thread can neither fill a fast disk nor sum as fast, and threads that share a file wait for each other.
# So where there are fewer ranks than this, each writes several files, if it has so many bytes for each.
# A file keeps two cores busy, and the training loop needs some too.
FILES_AT_ONCE, FILE_BYTES = 4, 2**30


class CheckpointWrite:
    def __init__(
        self,
        folder: Path,
        shards: Iterable[Shard],
        facts: dict[str, Any],
        mesh: Mesh,
        buffer: HostBuffer,
        limit: float,
        afterwards: Callable[[], None] = lambda: None,
    ) -> None:
        """Every rank must call this, and then `copy`. Rank 0's thread calls `afterwards` once `folder` is whole.

        `facts` go into the manifest. They hold the `shapes` of the parameters, and whether to save the `optimizer`.
        The tensors pass through at most `limit` bytes of `buffer`.
        """
        self.folder, self.partial, self.mesh = folder, partial_name(folder), mesh
        self.facts = json.loads(json.dumps(facts))
        self.tensors = tensors_to_save(shards, facts["optimizer"])
        self.files = _divide(self.tensors, max(1, FILES_AT_ONCE // mesh.size))
        self.pipe = Pipe(buffer, limit, len(self.files))
        self.run_failed_at = math.inf
        with writing(folder, COMFORT):
            self.receipts = self.partial / mesh.on_first(self._make_folder)
        self.threads = device_threads(2)
        self.written = self.threads.submit(self._write, afterwards)
        self.copied: futures.Future[None] | None = None

    def copy(self) -> None:
        """Hand the tensors to the writer. Once this returns, they may change."""
        self.pipe.send([tensors.values() for tensors in self.files])

    def copy_in_background(self) -> None:
        """For tensors that will not change before the write has ended."""
        self.copied = self.threads.submit(self.copy)

    def is_whole(self) -> bool:
        """Every rank must call this. If the write has failed on one, all raise that error."""
        try:
            done = self.mesh.together(self._is_done)
        except RunFault:
            self.abandon()
            self.mesh.gather(None)  # Now no rank writes there.
            self.mesh.on_first(lambda: shutil.rmtree(self.partial, ignore_errors=True))
            raise
        if all(done):
            self.threads.shutdown()
        return all(done)

    def wait(self) -> None:
        """Every rank must call this."""
        while not self.is_whole():
            futures.wait([self.written], SECONDS_BETWEEN_LOOKS)

    def finish_alone(self) -> None:
        """`wait` for a run that has failed, and whose other ranks may join no collective."""
        self.run_failed_at = time.monotonic()
        self.threads.shutdown()
        if self.mesh.size == 1:
            shutil.rmtree(self.partial, ignore_errors=True)
        self._is_done()

    def abandon(self) -> None:
        self.pipe.close()
        self.threads.shutdown()

    def _is_done(self) -> bool:
        if not self.written.done():
            return False
        for outcome in filter(None, (self.copied, self.written)):
            outcome.result()
        return True

    def _make_folder(self) -> str:
        """The receipts' folder has a new name each time, which a rank left over from a killed run cannot know."""
        shutil.rmtree(self.partial, ignore_errors=True)
        self.partial.mkdir(parents=True)
        return Path(tempfile.mkdtemp(prefix="receipts-", dir=self.partial)).name

    def _write(self, afterwards: Callable[[], None]) -> None:
        try:
            with writing(self.folder, COMFORT):
                self._write_share()
                if self.mesh.rank == 0:
                    self._publish(self._all_receipts())
            if self.mesh.rank == 0:
                afterwards()
        finally:
            self.pipe.close()

    def _write_share(self) -> None:
        rank = f"rank-{self.mesh.rank:05d}"
        names = [rank + f"-{lane}" * (lane > 0) + ".safetensors" for lane in range(len(self.files))]
        with futures.ThreadPoolExecutor(len(names)) as threads:
            writes = [threads.submit(self._write_file, name, lane) for lane, name in enumerate(names)]
            for write in futures.as_completed(writes):
                if error := write.exception():
                    self.pipe.close()  # The others then fail too, as their files are cut short.
                    raise error
        weights = sum(tensor.numel() for key, tensor in self.tensors.items() if key.startswith(f"{WEIGHT}/"))
        receipt = {"files": {name: write.result() for name, write in zip(names, writes)}, "weights": weights}
        # Its text is whole before it has its name.
        draft = partial_name(self.receipts / rank)
        draft.write_text(json.dumps(receipt))
        draft.rename(self.receipts / rank)

    def _write_file(self, name: str, lane: int) -> dict[str, int]:
        layout = {key: (tensor.dtype, (tensor.numel(),)) for key, tensor in self.files[lane].items()}
        checksum = write_tensors(self.partial / name, layout, self.pipe.receive(lane))
        return {"bytes": (self.partial / name).stat().st_size, "crc32": checksum}

    def _all_receipts(self) -> list[dict[str, Any]]:
        start, timeout = time.monotonic(), self.mesh.timeout.total_seconds() if self.mesh.timeout else math.inf
        # Listing a folder makes NFS look again, where asking for a name that was absent need not.
        while len(names := [name for name in os.listdir(self.receipts) if name[0] != "."]) < self.mesh.size:
            deadline = min(start + timeout, max(start, self.run_failed_at) + SECONDS_FOR_OTHERS_AFTER_FAILURE)
            if self.pipe.closed or time.monotonic() > deadline:
                late = next(rank for rank in range(self.mesh.size) if f"rank-{rank:05d}" not in names)
                raise RunFault(f"cannot write {self.folder}: rank {late} has not finished its part. {COMFORT}")
            time.sleep(SECONDS_BETWEEN_LOOKS)
        return [json.loads((self.receipts / name).read_text()) for name in sorted(names)]

    def _publish(self, receipts: list[dict[str, Any]]) -> None:
        # Older checkpoints are deleted on the strength of this one.
        written, expected = sum(one["weights"] for one in receipts), sum(map(math.prod, self.facts["shapes"].values()))
        if written != expected:
            raise RunFault(f"{self.folder} would hold {written} weights, where the run has {expected}")
        shutil.rmtree(self.receipts)
        files = {name: file for one in receipts for name, file in one["files"].items()}
        write_manifest(self.partial, self.facts | {"files": files})
        replace_folder(self.partial, self.folder)


def tensors_to_save(shards: Iterable[Shard], optimizer: bool) -> dict[str, Tensor]:
    """This rank's, by their keys."""
    return {
        shard_key(kind, shard): tensor
        for shard in shards
        for kind, tensor in shard.tensors.items()
        if shard.replica == 0 and tensor.numel() and (optimizer or kind == WEIGHT)
    }


def _divide(tensors: dict[str, Tensor], most_files: int) -> list[dict[str, Tensor]]:
    """Each tensor goes whole to the file that is smallest so far."""
    count = min(most_files, max(1, sum(tensor.nbytes for tensor in tensors.values()) // FILE_BYTES))
    files: list[dict[str, Tensor]] = [{} for _ in range(count)]
    sizes = [0] * count
    for key, tensor in tensors.items():
        smallest = sizes.index(min(sizes))
        files[smallest][key] = tensor
        sizes[smallest] += tensor.nbytes
    return files
