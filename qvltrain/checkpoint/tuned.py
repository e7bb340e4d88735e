"""A model as its source and what training changed, whether a checkpoint holds that or an adapter."""

import dataclasses
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from qvltrain.checkpoint.identity import stored_config
from qvltrain.checkpoint.store import MANIFEST, Checkpoint, newest_whole, open_verified, saved_steps
from qvltrain.config import Config
from qvltrain.config.json_files import read_json
from qvltrain.config.schema import LoraConfig, ModelConfig
from qvltrain.errors import UserError
from qvltrain.models.blueprint import Blueprint
from qvltrain.models.merging import ADDED_KINDS, Additions
from qvltrain.models.peft_files import PEFT_CONFIG, TABLES, StoredAdapter
from qvltrain.models.selection import owner_of
from qvltrain.models.source import EMBEDDING, HEAD, ReadWeight, Source
from qvltrain.models.tensor_file import PIECE_ELEMENTS
from qvltrain.models.vocabulary import VocabularyChange
from qvltrain.parallel.mesh import Mesh


def describe_changes(blueprint: Blueprint) -> dict[str, Any]:
    """For a manifest. The first release's lack the last three keys."""
    return {
        "source": blueprint.source.lasting_name,
        "shapes": {name: blueprint.shapes[name] for name in blueprint.changed},
        **dataclasses.asdict(blueprint.additions),
        "vocabulary": dataclasses.asdict(blueprint.source.change),
    }


@dataclasses.dataclass
class Tuned:
    folder: Path
    source: Source
    additions: Additions
    shapes: dict[str, tuple[int, ...]]  # of what was changed or added
    read: ReadWeight
    config: Config | None = None  # A checkpoint knows its run.

    @classmethod
    def of_checkpoint(cls, checkpoint: Checkpoint, source: Source) -> "Tuned":
        manifest = checkpoint.manifest
        lora = manifest["lora"] and LoraConfig(**manifest["lora"])
        additions = Additions(lora, manifest.get("alphas", {}), manifest.get("token_ids", {}))
        shapes = {name: tuple(shape) for name, shape in manifest["shapes"].items()}
        read, config = checkpoint.over(source.read), stored_config(manifest["config"])
        return cls(checkpoint.folder, source, additions, shapes, read, config)

    def whole(self, name: str) -> Tensor:
        shape = self.shapes.get(name) or self.source.tensors[name].shape
        return self.read(name, 0, math.prod(shape)).view(shape).cpu()

    def as_stored(self, stored_name: str) -> Iterator[Tensor]:
        """One of the source's tensors after training, in pieces, laid out as the source has it."""
        excerpt = self.source.excerpt(stored_name)
        return (
            self.merged(self.source.family.our_name(stored_name)) if excerpt is None else excerpt.pieces(self._expert)
        )

    def _expert(self, weight: str, expert: int) -> Tensor:
        def matrix(name: str) -> Tensor:
            shape = (self.shapes.get(name) or self.source.tensors[name].shape)[1:]
            return self.read(name, expert * math.prod(shape), (expert + 1) * math.prod(shape)).view(shape).cpu()

        module = owner_of(weight)
        added = {kind: matrix(f"{module}.{kind}") for kind in ADDED_KINDS if f"{module}.{kind}" in self.shapes}
        return self.additions.merge(module, matrix(weight), added) if added else matrix(weight)

    def merged(self, name: str) -> Iterator[Tensor]:
        """One of the source's weights after training, in pieces."""
        if name == HEAD and self.source.architecture.text.tied:
            name = EMBEDDING
        module = owner_of(name)
        kinds = [kind for kind in ADDED_KINDS if f"{module}.{kind}" in self.shapes]
        if kinds and name.endswith(".weight"):
            added = {kind: self.whole(f"{module}.{kind}") for kind in kinds}
            yield self.additions.merge(module, self.whole(name), added)
            return
        size = math.prod(self.source.tensors[name].shape)
        for start in range(0, size, PIECE_ELEMENTS):
            yield self.read(name, start, min(size, start + PIECE_ELEMENTS))


def open_tuned(folder: Path, model: str | None, best: bool) -> Tuned:
    """`model` names the source model if it has moved."""
    if os.path.isdir(folder) and (checkpoint := _best(folder) if best else _newest(folder)):
        name = model or checkpoint.manifest["source"]
        source = _source(name, VocabularyChange(**checkpoint.manifest.get("vocabulary", {})))
        if source.fingerprint != checkpoint.manifest["identity"]["model"]:
            raise UserError(f"--model: {name} is not the model that {checkpoint.folder} started from")
        return Tuned.of_checkpoint(checkpoint, source)
    if os.path.isfile(folder / PEFT_CONFIG):
        source = _source(model or str(read_json(folder / PEFT_CONFIG).get("base_model_name_or_path")))
        # An embedder's source may have no head.
        with_head = any(owner_of(name) == TABLES[1] for name in StoredAdapter(str(folder), source).tensors)
        blueprint = Blueprint(ModelConfig(source.name, freeze=[], adapter=str(folder)), with_head=with_head)
        blueprint.check()
        shapes = {name: blueprint.shapes[name] for name in blueprint.changed}
        return Tuned(folder, blueprint.source, blueprint.additions, shapes, blueprint.read)
    if os.path.isfile(folder / "config.json"):
        if model is not None:
            raise UserError(f"--model: {folder} is a whole model, and needs no other")
        source = Source(str(folder))
        return Tuned(folder, source, Additions(), {}, source.read)
    raise UserError(f"{folder}: neither a checkpoint nor the folder of a run with one, an adapter or a model")


def _source(name: str, change: VocabularyChange | None = None) -> Source:
    try:
        return Source(name, change)
    except UserError as error:
        raise UserError(f"{error}. Export needs the model that the run started from; name it with --model") from None


def _newest(folder: Path) -> Checkpoint | None:
    for root in (folder / "checkpoints", folder):
        if saved_steps(root):
            checkpoint, damaged = newest_whole(root, Mesh())
            if checkpoint is None:
                raise UserError(f"{next(iter(damaged.values()))}, and no older one is whole")
            return checkpoint
    if any(folder.glob("rank-*.safetensors")) or (folder / MANIFEST).exists():
        return open_verified(folder, Mesh())
    return None


def _best(folder: Path) -> Checkpoint:
    for root in (folder / "checkpoints", folder):
        if (root / "best.json").is_file():
            return open_verified(root / f"step-{read_json(root / 'best.json').get('step')}", Mesh())
    raise UserError(f"--best: {folder} has no checkpoints/best.json; give the folder of a run with checkpoint.monitor")
