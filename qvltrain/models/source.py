"""A Hugging Face model folder: where it is, and its weights under our parameter names."""

import dataclasses
import functools
import hashlib
import math
import os
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from qvltrain.config.json_files import read_json
from qvltrain.config.paths import user_path
from qvltrain.errors import UserError
from qvltrain.models.quantized_files import StoredWeight, join_parts
from qvltrain.models.registry import read_architecture
from qvltrain.models.stored_experts import Excerpt, Readable, join_experts
from qvltrain.models.tensor_file import PIECE_ELEMENTS, StoredTensor, read_header
from qvltrain.models.vocabulary import ExtendedTable, Vocabulary, VocabularyChange

# (parameter name, start, stop) -> those elements of the flattened parameter, on the host, in their stored dtype.
ReadWeight = Callable[[str, int, int], Tensor]

EMBEDDING = "language.embed_tokens.weight"
HEAD = "lm_head.weight"
SIDE_FILE_PATTERNS = ["*.json", "*.jinja", "*.txt", "*.model", "*.md", "LICENSE*"]
READERS = min(8, os.cpu_count() or 1)


def locate(name: str, key: str, weights: bool = True) -> Path:
    """A folder as it is; a hub id downloaded, with or without its weights."""
    path = user_path(name, key)
    if path.is_dir():
        return path.resolve()
    if path.exists() or path.is_absolute() or name.startswith(".") or name.count("/") != 1:
        raise UserError(f"{key}: {name} is neither a folder nor a hub id (owner/name)")
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=SIDE_FILE_PATTERNS + ["*.safetensors"] * weights))
    except Exception as error:
        reason = str(error).strip().splitlines()[0] if str(error).strip() else type(error).__name__
        raise UserError(f"{key}: {name} is not a folder, and the hub did not serve it: {reason}") from None


class Room(NamedTuple):
    """A contiguous tensor that is to hold a parameter's elements from `start` on."""

    tensor: Tensor
    name: str
    start: int = 0


def fill(rooms: Iterable[Room], read: ReadWeight) -> None:
    """Several threads call `read`, each for one piece of bounded size at a time."""

    def fill_piece(piece: Room) -> None:
        values = read(piece.name, piece.start, piece.start + len(piece.tensor))
        if piece.tensor.is_cuda and values.is_cpu:
            values = values.pin_memory().to(piece.tensor.device)
        piece.tensor.copy_(values)

    pieces = [
        Room(tensor.detach().view(-1)[offset : offset + PIECE_ELEMENTS], name, start + offset)
        for tensor, name, start in rooms
        for offset in range(0, tensor.numel(), PIECE_ELEMENTS)
    ]
    with device_threads(READERS) as threads:
        list(threads.map(fill_piece, pieces))


def device_threads(count: int) -> ThreadPoolExecutor:
    """Threads on this thread's GPU. Others begin on the first one, and would take memory there for a context."""
    gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else -1
    return ThreadPoolExecutor(count, initializer=torch.cuda.set_device, initargs=(gpu,))


class Source:
    """Opening one reads only its config; weights are fetched when first needed."""

    def __init__(self, name: str, change: VocabularyChange | None = None) -> None:
        self.name, self.change = name, change or VocabularyChange()
        self.folder = locate(name, "model.path", weights=False)
        self.as_stored = stored = read_architecture(self.folder)
        self.family = stored.family
        self.vocabulary = Vocabulary(self.folder, stored.text.vocabulary, self.change)
        tied = stored.text.tied and not self.change.untied
        text = dataclasses.replace(stored.text, vocabulary=self.vocabulary.rows, tied=tied)
        self.architecture = dataclasses.replace(stored, text=text, new_tokens=tuple(self.change.tokens))

    @property
    def lasting_name(self) -> str:
        """A name that finds the model from any working directory."""
        return str(self.folder) if Path(self.name).expanduser().is_dir() else self.name

    @property
    def reshaped(self) -> bool:
        """Whether the model has other parameters than the folder's config.json says."""
        return self.architecture.text != self.as_stored.text

    @functools.cached_property
    def _in_files(self) -> dict[str, StoredTensor]:
        folder = locate(self.name, "model.path")
        index = folder / "model.safetensors.index.json"
        if (folder / "model.safetensors").is_file():
            files = ["model.safetensors"]
        elif index.is_file():
            if not isinstance(weight_map := read_json(index).get("weight_map"), dict):
                raise UserError(f"model.path: {index} has no weight_map")
            files = sorted(set(map(str, weight_map.values())))
        else:
            raise UserError(f"model.path: {folder} has no model.safetensors; pickled weights (.bin) are not loaded")
        return {name: tensor for file in files for name, tensor in read_header(folder / file).items()}

    @functools.cached_property
    def stored(self) -> dict[str, StoredWeight | ExtendedTable]:
        """Every weight, under the checkpoint's own name."""
        weights = join_parts(self._in_files, self.architecture.quantization)
        tables = {self.family.our_name(name): name for name in weights}
        if self.change.untied and EMBEDDING in tables:
            weights[tables.setdefault(HEAD, HEAD)] = weights[tables[EMBEDDING]]
        if not (self.change.tokens or self.reshaped):
            return dict(weights)
        names = [tables[name] for name in (EMBEDDING, HEAD) if name in tables]
        return {**weights, **{name: ExtendedTable(weights[name], self.vocabulary) for name in names}}

    @functools.cached_property
    def _joined(self) -> tuple[dict[str, Readable], dict[str, Excerpt]]:
        named = {self.family.our_name(name): tensor for name, tensor in self.stored.items()}
        return join_experts(named, self.architecture.text)

    @property
    def tensors(self) -> dict[str, Readable]:
        """Under our names, and in our layout."""
        return self._joined[0]

    def excerpt(self, stored_name: str) -> Excerpt | None:
        """For a tensor of experts."""
        return self._joined[1].get(self.family.our_name(stored_name))

    def read(self, name: str, start: int, stop: int) -> Tensor:
        return self.tensors[name].read(start, stop)

    def whole(self, name: str) -> Tensor:
        values = torch.empty(self.tensors[name].shape, dtype=self.read(name, 0, 1).dtype)
        fill([Room(values, name)], self.read)
        return values

    def check(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Refuse weights that are missing, unexpected or of another shape. A head that is not needed may stand."""
        stored = {self.family.our_name(name): name for name in self.stored}
        names = {name: stored.get(name) or self.family.hub_name(name) for name in self.tensors}
        names = {name: theirs for name, theirs in names.items() if not theirs.startswith(self.family.carried)}
        problems = [f"{self.family.hub_name(name)} is missing" for name in shapes if name not in names]
        problems += [f"{names[name]} is unexpected" for name in names if name not in shapes and name != HEAD]
        problems += [
            f"{names[name]} has shape {list(self.tensors[name].shape)}, not {list(shape)}"
            for name, shape in shapes.items()
            if name in names and self.tensors[name].shape != shape
        ]
        if problems:
            more = f"; and {len(problems) - 3} more" if len(problems) > 3 else ""
            raise UserError(f"model.path: {self.name} does not fit its config.json: {'; '.join(problems[:3])}{more}")

    @functools.cached_property
    def fingerprint(self) -> str:
        return fingerprint_of({self.family.our_name(name): tensor for name, tensor in self._in_files.items()})


def fingerprint_of(tensors: Mapping[str, Readable]) -> str:
    """Tells weights apart by every tensor's name, shape and middle elements, without reading them whole."""
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        size = math.prod(tensor.shape)
        sample = tensor.read(size // 2, min(size, size // 2 + 256))
        digest.update(f"{name}{tensor.shape}".encode() + sample.view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()[:32]
