"""A checkpoint to a Hugging Face folder or a PEFT adapter, one tensor at a time and without a GPU."""

import json
import os
import shutil
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import torch
import yaml
from torch import Tensor

from qvltrain.checkpoint.store import MANIFEST, Checkpoint, newest_whole, replace_folder
from qvltrain.config import Config, load_config
from qvltrain.config.schema import LoraConfig
from qvltrain.errors import RunFault, UserError
from qvltrain.model import lora
from qvltrain.model.architecture import read_json
from qvltrain.model.source import EMBEDDING, HEAD, Source, our_name
from qvltrain.model.tensor_file import PIECE_ELEMENTS, StoredTensor, write_tensors
from qvltrain.parallel.mesh import Mesh

WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".onnx", ".h5", ".msgpack", ".ckpt")
# What a trainer leaves in a model folder describes that run, not the exported model.
TRAINER_FILES = ("args.json", "trainer_state.json", "pytorch_model.bin.index.json")


def export(
    checkpoint: str | os.PathLike[str],
    output: str | os.PathLike[str],
    merge_lora: bool = False,
    model: str | None = None,
) -> Path:
    """Export a checkpoint, or the newest one of a run's folder. `model` names the source model if it has moved."""
    folder, target = Path(checkpoint).expanduser(), Path(output).expanduser().resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"--output: {output} exists and is not an empty folder")
    if (folder / MANIFEST).exists():
        opened: Checkpoint | None = Checkpoint(folder)
        Checkpoint(folder).verify(Mesh())
    else:
        opened = newest_whole(folder / "checkpoints", Mesh()) or newest_whole(folder, Mesh())
    if opened is None:
        raise UserError(f"{checkpoint}: neither a checkpoint nor the folder of a run with one")
    name = model or opened.manifest["source"]
    try:
        source = Source(name)
    except UserError as error:
        raise UserError(f"{error}. Export needs the model that the run started from; name it with --model") from None
    if source.fingerprint != opened.manifest["identity"]["model"]:
        raise UserError(f"--model: {name} is not the model that {opened.folder} started from")
    if merge_lora and opened.manifest["lora"] is None:
        raise UserError(f"--merge-lora: {opened.folder} holds no adapter")
    write_export(opened, source, target, merge_lora)
    return target


def write_export(checkpoint: Checkpoint, source: Source, target: Path, merge_lora: bool) -> None:
    config = load_config(yaml.safe_load(checkpoint.manifest["config"]))
    partial = target.with_name(f".{target.name}.partial")
    try:
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        adapter_only = checkpoint.manifest["lora"] is not None and not merge_lora
        _copy_side_files(source, partial, adapter_only)
        (_write_adapter if adapter_only else _write_model)(checkpoint, source, partial)
        _set_pixel_budget(config, source, partial)
        if config.task in ("embedding", "reranker"):
            from qvltrain.checkpoint.retrieval_files import add_retrieval_files

            add_retrieval_files(config, source, partial)
        replace_folder(partial, target)
    except OSError as error:
        shutil.rmtree(partial, ignore_errors=True)
        raise RunFault(f"cannot write {target}: {error.strerror}. {checkpoint.folder} is untouched") from None


def _copy_side_files(source: Source, target: Path, adapter_only: bool) -> None:
    model_files = ("config.json", "model.safetensors.index.json") if adapter_only else ()
    for path in source.folder.iterdir():
        if path.is_file() and path.suffix not in WEIGHT_SUFFIXES and path.name not in TRAINER_FILES + model_files:
            shutil.copyfile(path, target / path.name)


def _write_model(checkpoint: Checkpoint, source: Source, target: Path) -> None:
    """The source's files, names and dtypes, with the trained values."""
    files: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
    for name, tensor in source.stored.items():
        files[tensor.path.name][name] = tensor
    for file, tensors in files.items():
        pieces = (
            piece.to(tensor.dtype)
            for name, tensor in tensors.items()
            for piece in _trained_values(checkpoint, source, our_name(name))
        )
        write_tensors(target / file, {name: (tensor.dtype, tensor.shape) for name, tensor in tensors.items()}, pieces)


def _trained_values(checkpoint: Checkpoint, source: Source, name: str) -> Iterator[Tensor]:
    if name == HEAD and source.architecture.text.tied:
        name = EMBEDDING
    stored, layer = source.tensors[name], name.removesuffix(".weight")
    if checkpoint.has(f"{layer}.lora_A"):
        settings = LoraConfig(**checkpoint.manifest["lora"])
        matrices = (_whole(checkpoint, f"{layer}.lora_{side}") for side in "AB")
        yield lora.merged(stored.read().view(stored.shape), *matrices, scale=settings.alpha / settings.rank)  # type: ignore[misc]
        return
    read = checkpoint.over(source.read)
    for start in range(0, stored.size, PIECE_ELEMENTS):
        yield read(name, start, min(stored.size, start + PIECE_ELEMENTS))


def _whole(checkpoint: Checkpoint, name: str) -> Tensor:
    shape = torch.Size(checkpoint.manifest["shapes"][name])
    return checkpoint.read(name, 0, shape.numel()).view(shape)


def _write_adapter(checkpoint: Checkpoint, source: Source, target: Path) -> None:
    shapes, multimodal = checkpoint.manifest["shapes"], source.architecture.vision is not None
    layout = {lora.peft_name(name, multimodal): (torch.float32, tuple(shape)) for name, shape in shapes.items()}
    write_tensors(target / lora.PEFT_WEIGHTS, layout, (_whole(checkpoint, name) for name in shapes))
    config = lora.peft_config(LoraConfig(**checkpoint.manifest["lora"]), list(shapes), source.name, multimodal)
    (target / lora.PEFT_CONFIG).write_text(json.dumps(config, indent=2))


def _set_pixel_budget(config: Config, source: Source, target: Path) -> None:
    """Make the exported processor size pictures as training did."""
    vision = source.architecture.vision
    if vision is None:
        return
    area = (vision.patch * vision.merge) ** 2
    least, most = config.data.image_min_tokens * area, config.data.image_max_tokens * area
    for path in (target / "preprocessor_config.json", target / "processor_config.json"):
        if not path.exists():
            continue
        whole = read_json(path)
        settings = whole.get("image_processor") if path.name == "processor_config.json" else whole
        if settings is not None:
            settings["size"] = {"shortest_edge": least, "longest_edge": most}
            settings.update(
                {key: value for key, value in (("min_pixels", least), ("max_pixels", most)) if key in settings}
            )
            path.write_text(json.dumps(whole, indent=2))
