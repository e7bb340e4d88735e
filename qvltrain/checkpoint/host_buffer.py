"""The host memory through which a checkpoint passes from the training loop to its writer."""

import contextlib
import itertools
import os
import queue
import re
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from qvltrain.models.source import device_threads
from qvltrain.parallel.engines.offload import pinned_zeros

PAGE_BYTES = 2**25
FEWEST_PAGES = 2  # for each lane: one is filled while the other is written.
# The rest is for loader workers, offloaded activations and a RAM disk.
SHARE_OF_FREE_MEMORY = 0.25


class HostBuffer:
    """Pages that are kept once they are allocated, as pinning memory takes far longer than filling it."""

    def __init__(self, pinned: bool = False) -> None:
        self.pinned = pinned
        self.pages: dict[int, Tensor] = {}
        self.reserved: list[Future[Tensor]] = []

    def reserve(self, size: float) -> None:
        """Allocate so many bytes in the background."""
        thread = device_threads(1)
        self.reserved = [thread.submit(self._allocate) for _ in range(int(size // PAGE_BYTES))]
        thread.shutdown(wait=False)

    def page(self, number: int) -> Tensor:
        if number not in self.pages:
            self.pages[number] = self.reserved[number].result() if number < len(self.reserved) else self._allocate()
        return self.pages[number]

    def release(self) -> None:
        for page in self.reserved:
            page.cancel()
        self.pages, self.reserved = {}, []

    def _allocate(self) -> Tensor:
        if self.pinned:
            return pinned_zeros(PAGE_BYTES // 4).view(torch.uint8)
        return torch.empty(PAGE_BYTES, dtype=torch.uint8)


class _Copy(NamedTuple):
    """One that may still be under way."""

    lane: int
    number: int
    page: Tensor
    gpus: set[torch.device]


class Pipe:
    """Carries tensors' bytes from one thread to a reader on each lane, in at most `limit` bytes of a buffer."""

    def __init__(self, buffer: HostBuffer, limit: float, lanes: int = 1) -> None:
        self.buffer, self.closed = buffer, False
        self.free: queue.SimpleQueue[int | None] = queue.SimpleQueue()
        self.lanes = [queue.SimpleQueue[tuple[int, Tensor] | None]() for _ in range(lanes)]
        for number in range(max(FEWEST_PAGES * lanes, int(limit // PAGE_BYTES))):
            self.free.put(number)

    def send(self, loads: Sequence[Iterable[Tensor]]) -> None:
        """A load for each lane. Waits whenever all pages are full. Once it returns, the tensors may change."""
        copies: list[_Copy] = []
        try:
            for turn in itertools.zip_longest(*map(_by_page, loads)):
                for lane, parts in enumerate(turn):
                    if parts is None:
                        continue
                    # No sooner: busy readers would slow this thread, for which training waits.
                    if self.free.empty():
                        self._hand_over(copies)
                    if (number := self.free.get()) is None or self.closed:
                        return
                    sizes = [len(part) for part in parts]
                    page = self.buffer.page(number)[: sum(sizes)]
                    for room, part in zip(page.split(sizes), parts):
                        room.copy_(part, non_blocking=True)
                    copies.append(_Copy(lane, number, page, {part.device for part in parts if part.is_cuda}))
        finally:
            try:
                self._hand_over(copies)
            finally:
                self._end_lanes()

    def _hand_over(self, copies: list[_Copy]) -> None:
        for gpu in {gpu for copy in copies for gpu in copy.gpus}:
            torch.cuda.current_stream(gpu).synchronize()
        for copy in copies:
            self.lanes[copy.lane].put((copy.number, copy.page))
        copies.clear()

    def receive(self, lane: int) -> Iterator[Tensor]:
        """Bytes on the host, each piece valid until the next."""
        while (filled := self.lanes[lane].get()) is not None and not self.closed:
            yield filled[1]
            self.free.put(filled[0])

    def close(self) -> None:
        """Both ends give up."""
        self.closed = True
        self.free.put(None)
        self._end_lanes()

    def _end_lanes(self) -> None:
        for lane in self.lanes:
            lane.put(None)


def _by_page(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    parts: list[Tensor] = []
    room = PAGE_BYTES
    for tensor in tensors:
        rest = tensor.detach().reshape(-1).contiguous().view(torch.uint8)
        while len(rest):
            parts.append(rest[:room])
            rest, room = rest[room:], room - len(parts[-1])
            if not room:
                yield parts
                parts, room = [], PAGE_BYTES
    if parts:
        yield parts


def buffer_limit(gib: float | str, ranks_on_node: int) -> float:
    """A rank's bytes under `checkpoint.buffer_gib`."""
    return SHARE_OF_FREE_MEMORY * free_host_bytes() / ranks_on_node if gib == "auto" else float(gib) * 2**30


def free_host_bytes(root: Path = Path("/")) -> float:
    """What the machine has left, or the SLURM job or container if that is less. File caches count as free."""
    if not (root / "proc/meminfo").exists():
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2
    free = [1024 * _total(root / "proc/meminfo", "MemAvailable:")]
    groups = root / "proc/self/cgroup"
    for version_1, path in re.findall(r"^\d+:(memory)?:/(.*)$", groups.read_text() if groups.exists() else "", re.M):
        limit, used = ("limit_in_bytes", "total_rss|total_shmem") if version_1 else ("max", "anon|shmem")
        for group in (Path(path), *Path(path).parents):
            folder = root / "sys/fs/cgroup" / version_1 / group
            # A group that we cannot see, or whose limit is "max".
            with contextlib.suppress(OSError, ValueError):
                free.append(int((folder / f"memory.{limit}").read_text()) - _total(folder / "memory.stat", used))
    return max(0, min(free))


def _total(table: Path, names: str) -> int:
    return sum(map(int, re.findall(rf"^(?:{names})\s+(\d+)", table.read_text(), re.M)))
