"""Embeddings from an export or a checkpoint, with the prompt and the picture sizes that it was trained on."""

import dataclasses
import os
import re
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image

from qvltrain.checkpoint.store import MANIFEST
from qvltrain.checkpoint.tuned import open_tuned
from qvltrain.config import Config
from qvltrain.config.data import DataConfig
from qvltrain.config.fields import build
from qvltrain.config.json_files import read_json
from qvltrain.config.schema import BatchConfig, ModelConfig
from qvltrain.config.started import INPUT_SETTINGS, exported_inputs
from qvltrain.data.batches.collate import Collator, MediaError
from qvltrain.data.batches.schedule import next_fit
from qvltrain.data.chat.sequence import TokenSequence
from qvltrain.data.chat.template import Template
from qvltrain.data.files.rows import Row
from qvltrain.errors import RowError, UserError
from qvltrain.models.blueprint import Blueprint
from qvltrain.models.peft_files import BASE_SETTINGS, PEFT_CONFIG
from qvltrain.models.source import ReadWeight, locate
from qvltrain.parallel.sizing import state_memory
from qvltrain.runtime.memory import GIB, card_bytes, forward_tokens
from qvltrain.runtime.precision import resolve_precision, working_dtype
from qvltrain.runtime.runtime import Placement, Runtime
from qvltrain.tasks.embedding.loss import shortened
from qvltrain.tasks.embedding.rows import embedder_prompt
from qvltrain.tasks.retrieval.export import input_settings
from qvltrain.tasks.retrieval.rows import parse_side

Input = str | Image.Image | Mapping[str, Any]
_FILE_NAME = re.compile(r"\S+\.(jsonl?|[ct]sv|parquet|txt|png|jpe?g|webp|mp4)(\.\w{2,3})?", re.IGNORECASE)


def embed(
    model: str | os.PathLike[str],
    inputs: Input | Iterable[Input],
    *,
    width: int | None = None,
    instruction: str | None = None,
    device: str | torch.device | None = None,
    precision: str = "auto",
    micro_tokens: int | Literal["auto"] = BatchConfig.micro_tokens,
    best: bool = False,
) -> np.ndarray:
    """Unit vectors, float32 [inputs, width]; or one vector for one input. Each call loads the model.

    `model` is a model folder, an adapter's folder, a hub id, a checkpoint, or a run's folder for its newest or `best`
    checkpoint. An input is a text, a PIL image, a mapping with any of `text`, `image` and `video`, or a row of the
    training format. `width` keeps the first components, as MRL does.
    """
    blueprint, read, settings, origin = _open(os.fspath(model), best)
    blueprint.check()
    data = _data_config(settings, origin, instruction)
    full_width = blueprint.architecture.text.hidden
    if width is not None and not 1 <= width <= full_width:
        raise UserError(f"width: must be from 1 to the model's {full_width}, got {width}")
    device = _device(device)
    placement = Placement(device, working_dtype(resolve_precision(precision, device.type == "cuda")))
    _refuse_too_small(placement, blueprint)
    runtime = Runtime(Config(task="embedding", model=blueprint.config, data=data), blueprint, placement, read)
    runtime.model.eval()

    template, collator = Template(blueprint.source, data), Collator(blueprint.architecture.vision)
    items = [inputs] if isinstance(inputs, str | Image.Image | Mapping) else inputs
    vectors = [torch.empty(0, width or full_width)]
    capacity = forward_tokens(micro_tokens, runtime.model)
    numbered = ((number, _encode(template, item, number)) for number, item in enumerate(items))
    for pack in map(dict, next_fit(numbered, lambda pair: len(pair[1]), capacity)):
        try:
            batch = collator(list(pack.values()), [(number, 0) for number in pack]).to(device)
        except MediaError as error:
            raise UserError(f"inputs[{error.row}]: {error}") from None
        # Only now, so that the device has run the last pack while this one was prepared.
        vectors[-1] = vectors[-1].cpu()
        # Triton launches on the current device.
        with torch.no_grad(), torch.cuda.device(device if device.type == "cuda" else -1):
            hidden = runtime.forward(batch, lambda hidden, head: hidden)[batch.targets.index]
        vectors.append(shortened(hidden.float(), width or full_width))
    table = torch.cat([part.cpu() for part in vectors]).numpy()
    return table if items is inputs else table[0]


def _device(name: str | torch.device | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except (RuntimeError, TypeError):
        raise UserError(f"device: expected a name such as cpu, cuda or cuda:1, got {name!r}") from None
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise UserError(f"device: there is no {device}; this process sees {torch.cuda.device_count()} GPUs")
    return torch.device("cuda", torch.cuda.current_device()) if device == torch.device("cuda") else device


def _refuse_too_small(placement: Placement, blueprint: Blueprint) -> None:
    weights = state_memory(blueprint, None, placement.dtype.itemsize, placement.layout).resident
    if placement.device.type == "cuda" and weights > (memory := card_bytes(placement.device, 1)):
        sizes = f"the weights take {weights / GIB:.1f} GiB, and {placement.device} has {memory / GIB:.1f}"
        raise UserError(f'device: {sizes}; use a larger GPU, or device="cpu"')


def _open(name: str, best: bool) -> tuple[Blueprint, ReadWeight, dict[str, Any], Path]:
    """The model, its weights, the `data` keys that decide an input's tokens, and the file that gave these."""
    folder = Path(os.path.expanduser(name))
    if best and not os.path.exists(folder / "checkpoints/best.json"):
        raise UserError(f"best: {name} is not the folder of a run with checkpoint.monitor")
    is_model = any(os.path.exists(folder / file) for file in ("config.json", PEFT_CONFIG))
    if not is_model and any(os.path.exists(folder / part) for part in ("checkpoints", MANIFEST)):
        tuned = open_tuned(folder, None, best)
        assert tuned.config is not None
        config = dataclasses.replace(tuned.config.model, path=tuned.source.name, compile=False, fp8=False)
        return Blueprint(config, with_head=False), tuned.read, input_settings(tuned.config), tuned.folder / MANIFEST
    folder = locate(name, "model", weights=False)
    config = ModelConfig(path=name, freeze=[], compile=False)
    if (folder / PEFT_CONFIG).exists() and not (folder / "config.json").exists():
        config.path, config.adapter = str(read_json(folder / PEFT_CONFIG).get("base_model_name_or_path")), name
        if (base := folder / BASE_SETTINGS).exists():
            config.quantize = build(ModelConfig, read_json(base), f"{base}: ").quantize
    blueprint = Blueprint(config, with_head=False)
    return blueprint, blueprint.read, exported_inputs(folder), folder / INPUT_SETTINGS


def _data_config(settings: dict[str, Any], origin: Path, instruction: str | None) -> DataConfig:
    # The length limit of training was there to cut or to refuse rows; only a cut changes a vector.
    if settings.get("truncation", "none") == "none":
        settings["max_length"] = 2**31
    if instruction is not None:
        settings["system"] = instruction
    return build(DataConfig, settings, f"{origin}: ")


def _encode(template: Template, item: Input, number: int) -> TokenSequence:
    if isinstance(item, str) and (_FILE_NAME.fullmatch(item) or ("." in item and os.path.isfile(item))):
        # The same words each time, so that Python shows them once.
        warnings.warn(
            "embed: an input looks like a file's name, and it is the name that is embedded. Pass the file's texts or "
            "rows, or {'image': path} or {'video': path}; {'text': name} embeds a name without this warning",
            stacklevel=1,
        )
    try:
        return embedder_prompt(template, parse_side(Row(_as_row(item), Path())))
    except RowError as error:
        raise UserError(f"inputs[{number}]: {error}") from None


def _as_row(item: Input) -> dict[str, Any]:
    if isinstance(item, str | Image.Image):
        item = {"text" if isinstance(item, str) else "image": item}
    if isinstance(item, Mapping) and "messages" in item:
        return dict(item)
    if not isinstance(item, Mapping) or not item or not set(item) <= {"text", "image", "video"}:
        raise RowError(f"expected a text, a PIL image, or a mapping with messages or text, image, video; got {item!r}")
    item = {kind: os.fspath(value) if isinstance(value, os.PathLike) else value for kind, value in item.items()}
    media = {f"{kind}s": [value] for kind, value in item.items() if kind != "text"}
    if not isinstance(item.get("text", ""), str):
        raise RowError(f"text: expected a string, got {item['text']!r}")
    # In the mapping's order, as in sentence-transformers.
    content = "".join(value if kind == "text" else f"<{kind}>" for kind, value in item.items())
    return {"messages": [{"role": "user", "content": content}], **media}
