"""Checkpoint format 1: shards of flattened parameters in safetensors files, and a JSON manifest.

A shard is named `kind/parameter@start`. No layout of ranks is recorded, so any layout can read it.
"""

import functools
import json
import logging
import re
import zlib
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qvltrain.checkpoint.files import sync
from qvltrain.config.json_files import read_json
from qvltrain.errors import UserError
from qvltrain.models.source import READERS, ReadWeight, Room, fill
from qvltrain.models.tensor_file import StoredTensor, read_header
from qvltrain.parallel.engines.engine import WEIGHT, Shard
from qvltrain.parallel.mesh import Mesh

log = logging.getLogger(__name__)

FORMAT = 1
MANIFEST = "manifest.json"


class DamagedCheckpoint(UserError):
    pass


def read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = read_json(folder / MANIFEST)
    except UserError as error:
        raise DamagedCheckpoint(f"{folder} is damaged or incomplete: {error}") from None
    if isinstance(manifest.get("format"), int) and manifest["format"] > FORMAT:
        raise UserError(f"{folder} has format {manifest['format']}; upgrade qvltrain to read it")
    if manifest.pop("crc32", None) != _checksum(manifest):
        raise DamagedCheckpoint(f"{folder} is damaged: {MANIFEST} does not match its checksum")
    return manifest


def write_manifest(folder: Path, facts: dict[str, Any]) -> None:
    # Through JSON once, so that the checksum is of what a reader will see.
    manifest = json.loads(json.dumps({"format": FORMAT, **facts}))
    (folder / MANIFEST).write_text(json.dumps(manifest | {"crc32": _checksum(manifest)}, indent=1))
    sync(folder / MANIFEST)


def shard_key(kind: str, shard: Shard) -> str:
    return f"{kind}/{shard.name}@{shard.start}"


def _checksum(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True).encode())


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        """Reads the manifest and the headers. `open_verified` also reads the tensors."""
        self.folder, self.manifest = folder, read_manifest(folder)
        self.step: int = self.manifest["step"]
        try:
            self._index(entry for file in self.manifest["files"] for entry in read_header(folder / file).items())
        except (ValueError, KeyError, TypeError) as error:
            raise DamagedCheckpoint(f"{folder} is damaged or incomplete: {error}") from None

    def _index(self, tensors: Iterable[tuple[str, "StoredTensor | _HeldTensor"]]) -> None:
        self.shards: dict[tuple[str, str], list[tuple[int, StoredTensor | _HeldTensor]]] = defaultdict(list)
        for key, tensor in tensors:
            kind, _, place = key.partition("/")
            name, _, start = place.rpartition("@")
            self.shards[kind, name].append((int(start), tensor))

    def has(self, name: str, kind: str = WEIGHT) -> bool:
        return (kind, name) in self.shards

    def read(self, name: str, start: int, stop: int, kind: str = WEIGHT) -> Tensor:
        parts = [
            tensor.read(max(start - first, 0), min(stop - first, tensor.size))
            for first, tensor in sorted(self.shards.get((kind, name), []), key=lambda shard: shard[0])
            if first < stop and start < first + tensor.size
        ]
        if sum(map(len, parts)) != stop - start:
            raise DamagedCheckpoint(f"{self.folder} lacks part of {kind} of {name}")
        return torch.cat(parts) if parts else torch.empty(0)

    def over(self, untrained: ReadWeight) -> ReadWeight:
        """Trained weights from here, frozen ones from the source."""
        return lambda name, start, stop: (self.read if self.has(name) else untrained)(name, start, stop)

    def restore_optimizer(self, shards: Iterable[Shard]) -> None:
        rooms = defaultdict(list)
        for shard in shards:
            for kind in shard.tensors.keys() - {WEIGHT}:
                rooms[kind].append(Room(shard.tensors[kind], shard.name, shard.start))
        for kind in rooms:
            fill(rooms[kind], functools.partial(self.read, kind=kind))


class UnwrittenCheckpoint(Checkpoint):
    """Reads what is still being written from the tensors themselves, on their device. This rank must hold them all."""

    def __init__(self, folder: Path, facts: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        self.folder, self.manifest, self.step = folder, facts, facts["step"]
        self._index((key, _HeldTensor(tensor.detach().reshape(-1))) for key, tensor in tensors.items())


@dataclass(frozen=True)
class _HeldTensor:
    values: Tensor

    @property
    def size(self) -> int:
        return len(self.values)

    def read(self, start: int = 0, stop: int | None = None) -> Tensor:
        return self.values[start:stop]


def open_verified(folder: Path, mesh: Mesh) -> Checkpoint:
    """Compare every file with its checksum. The ranks share the reading, and agree on the outcome."""
    opened = []

    def verify(file: str, expected: dict[str, int]) -> None:
        checksum = 0
        try:
            with open(folder / file, "rb") as stream:
                while block := stream.read(2**24):
                    checksum = zlib.crc32(block, checksum)
        except OSError as error:
            raise DamagedCheckpoint(f"{folder} is damaged: {file}: {error.strerror}") from None
        if checksum != expected["crc32"]:
            raise DamagedCheckpoint(f"{folder} is damaged: {file} does not match its checksum")

    def verify_share() -> None:
        opened.append(checkpoint := Checkpoint(folder))
        files = list(checkpoint.manifest["files"].items())[mesh.rank :: mesh.size]
        with ThreadPoolExecutor(READERS) as threads:
            list(threads.map(verify, *zip(*files)))

    mesh.together(verify_share)
    return opened[0]


def saved_steps(root: Path) -> dict[int, Path]:
    """The checkpoint folders under `root`, oldest first."""
    matches = (re.fullmatch(r"step-(0|[1-9]\d*)", path.name) for path in root.glob("step-*"))
    return dict(sorted((int(match[1]), root / match[0]) for match in matches if match))


def newest_whole(root: Path, mesh: Mesh) -> tuple[Checkpoint | None, dict[Path, str]]:
    """The newest checkpoint that is whole, and what is wrong with each newer one."""
    damaged = {}
    for folder in reversed(mesh.on_first(lambda: list(saved_steps(root).values()))):
        try:
            checkpoint = open_verified(folder, mesh)
        except DamagedCheckpoint as error:
            damaged[folder] = str(error)
            continue
        for problem in damaged.values() if mesh.rank == 0 else ():
            log.warning("%s; falling back to %s", problem, folder)
        return checkpoint, damaged
    return None, damaged
