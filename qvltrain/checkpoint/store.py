"""Checkpoint format 1: runs of flattened parameters in safetensors files, and a JSON manifest.

A run of elements is named `kind/parameter@start`. No layout of ranks is recorded, so any layout can read it.
"""

import json
import logging
import os
import re
import shutil
import zlib
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qvltrain.errors import RunFault, UserError
from qvltrain.model.architecture import read_json
from qvltrain.model.source import ReadWeight, fill
from qvltrain.model.tensor_file import StoredTensor, read_header, write_tensors
from qvltrain.parallel.engine import WEIGHT, Shard
from qvltrain.parallel.mesh import Mesh

log = logging.getLogger(__name__)

FORMAT = 1
MANIFEST = "manifest.json"


class DamagedCheckpoint(UserError):
    pass


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.runs: dict[tuple[str, str], list[tuple[int, StoredTensor]]] = defaultdict(list)
        try:
            self.manifest = read_json(folder / MANIFEST)
            self.step: int = self.manifest["step"]
            for file in self.manifest["files"] if self.manifest["format"] == FORMAT else ():
                for key, tensor in read_header(folder / file).items():
                    kind, _, place = key.partition("/")
                    name, _, start = place.rpartition("@")
                    self.runs[kind, name].append((int(start), tensor))
        except (ValueError, KeyError, TypeError) as error:
            raise DamagedCheckpoint(f"{folder} is not a whole checkpoint: {error}") from None
        if self.manifest["format"] != FORMAT:
            raise UserError(f"{folder} has format {self.manifest['format']}; upgrade qvltrain to read it")

    def verify(self, mesh: Mesh) -> None:
        """Compare every file with its checksum; the ranks share the reading."""

        def verify_share() -> None:
            for file, expected in list(self.manifest["files"].items())[mesh.rank :: mesh.size]:
                checksum = 0
                with open(self.folder / file, "rb") as stream:
                    while block := stream.read(2**24):
                        checksum = zlib.crc32(block, checksum)
                if checksum != expected["crc32"]:
                    raise DamagedCheckpoint(f"{self.folder} is damaged: {file} does not match its checksum")

        mesh.together(verify_share)

    def has(self, name: str, kind: str = WEIGHT) -> bool:
        return (kind, name) in self.runs

    def read(self, name: str, start: int, stop: int, kind: str = WEIGHT) -> Tensor:
        parts = [
            tensor.read(max(start - first, 0), min(stop - first, tensor.size))
            for first, tensor in sorted(self.runs.get((kind, name), []), key=lambda run: run[0])
            if first < stop and start < first + tensor.size
        ]
        if sum(map(len, parts)) != stop - start:
            raise DamagedCheckpoint(f"{self.folder} lacks part of {kind} of {name}")
        return torch.cat(parts) if parts else torch.empty(0)

    def over(self, untrained: ReadWeight) -> ReadWeight:
        """Trained weights from here, frozen ones from the source."""
        return lambda name, start, stop: (self.read if self.has(name) else untrained)(name, start, stop)

    def restore_optimizer(self, shards: Iterable[Shard]) -> None:
        for shard in shards:
            for kind, tensor in shard.tensors.items():
                if kind != WEIGHT:
                    fill(tensor, lambda *place, kind=kind: self.read(*place, kind=kind), shard.name, shard.start)  # type: ignore[misc]


def saved_steps(root: Path) -> dict[int, Path]:
    """The checkpoint folders under `root`, oldest first."""
    matches = (re.fullmatch(r"step-(\d+)", path.name) for path in root.glob("step-*"))
    return dict(sorted((int(match[1]), root / match[0]) for match in matches if match))


def newest_whole(root: Path, mesh: Mesh) -> Checkpoint | None:
    problems = []
    for folder in reversed(mesh.on_first(lambda: list(saved_steps(root).values()))):
        try:
            checkpoint = mesh.together(lambda folder=folder: Checkpoint(folder))[mesh.rank]  # type: ignore[misc]
            checkpoint.verify(mesh)
        except DamagedCheckpoint as error:
            problems.append(error)
            continue
        for problem in problems if mesh.rank == 0 else ():
            log.warning("%s; falling back to %s", problem, folder)
        return checkpoint
    if problems:
        raise UserError(f"resume: {problems[0]}, and no older one is whole; remove {root} to start again")
    return None


def save(folder: Path, shards: Iterable[Shard], facts: dict[str, Any], mesh: Mesh, with_optimizer: bool) -> None:
    """Write beside `folder`, then rename: it is whole or absent. Every rank must call this."""
    partial = folder.with_name(f".{folder.name}.partial")
    tensors = {
        f"{kind}/{shard.name}@{shard.start}": tensor
        for shard in shards
        for kind, tensor in shard.tensors.items()
        if shard.replica == 0 and tensor.numel() and (with_optimizer or kind == WEIGHT)
    }

    def begin() -> None:
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)

    def write_share() -> tuple[str, dict[str, int]]:
        path = partial / f"rank-{mesh.rank:05d}.safetensors"
        checksum = write_tensors(path, {key: (t.dtype, (t.numel(),)) for key, t in tensors.items()}, tensors.values())
        return path.name, {"bytes": path.stat().st_size, "crc32": checksum}

    def publish(files: dict[str, dict[str, int]]) -> None:
        manifest = {"format": FORMAT, **facts, "optimizer": with_optimizer, "files": files}
        write_atomically(partial / MANIFEST, json.dumps(manifest, indent=1))
        replace_folder(partial, folder)

    try:
        mesh.on_first(begin)
        files = dict(mesh.together(write_share))
        mesh.on_first(lambda: publish(files))
    except OSError as error:
        mesh.on_first(lambda: shutil.rmtree(partial, ignore_errors=True))
        raise RunFault(f"cannot write {folder}: {error.strerror}. Earlier checkpoints are untouched") from None


def write_atomically(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.partial")
    with open(partial, "w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def replace_folder(new: Path, target: Path) -> None:
    discard(target)
    new.rename(target)
    descriptor = os.open(target.parent, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def discard(folder: Path) -> None:
    """Rename first, so that an interruption leaves no half-deleted folder under a real name."""
    hidden = folder.with_name(f".{folder.name}.discarded")
    shutil.rmtree(hidden, ignore_errors=True)
    if folder.exists():
        folder.rename(hidden)
        shutil.rmtree(hidden)
