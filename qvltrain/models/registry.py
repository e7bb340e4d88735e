"""The list of model families, and which of them a folder holds."""

from dataclasses import fields
from pathlib import Path
from typing import Any

from qvltrain.config.json_files import read_json
from qvltrain.config.paths import export_hint
from qvltrain.errors import UserError
from qvltrain.models.family import Architecture, ModelFamily
from qvltrain.models.llama.family import Llama
from qvltrain.models.quantized_files import read_quantization
from qvltrain.models.qwen2.family import Qwen2
from qvltrain.models.qwen2_5_vl.family import Qwen25VL
from qvltrain.models.qwen3.family import Qwen3
from qvltrain.models.qwen3_5.family import Qwen35
from qvltrain.models.qwen3_5.mixture import Qwen35MoE
from qvltrain.models.qwen3_moe.family import Qwen3MoE, Qwen3VLMoE
from qvltrain.models.qwen3_vl.family import Qwen3VL

# By config.json's model_type.
FAMILIES: dict[str, ModelFamily] = {
    "qwen3_vl": Qwen3VL(),
    "qwen3_vl_moe": Qwen3VLMoE(),
    "qwen3_5": Qwen35(),
    "qwen3_5_moe": Qwen35MoE(),
    "qwen3": Qwen3(),
    "qwen3_moe": Qwen3MoE(),
    "qwen2_5_vl": Qwen25VL(),
    "qwen2": Qwen2(),
    "llama": Llama(),
}


def read_architecture(folder: Path) -> Architecture:
    path = folder / "config.json"
    if not path.is_file():
        adapter = (folder / "adapter_config.json").exists()
        hint = "; this is an adapter, which belongs in model.adapter" if adapter else export_hint(folder)
        raise UserError(f"model.path: {folder} has no config.json{hint}")
    config = read_json(path)
    try:
        family = _family_of(config)
        text, vision = family.read_text_shape(config), family.read_vision_shape(config, folder)
        shapes: list[Any] = [shape for shape in (text, text.mixture, vision) if shape is not None]
        for shape in shapes:
            for field in fields(shape):
                size = getattr(shape, field.name)
                if field.type is int and not (isinstance(size, int) and size > 0):
                    raise UserError(f"expected a positive whole number for the dimension {field.name}, got {size!r}")
        return Architecture(family, text, vision, read_quantization(config))
    except (TypeError, AttributeError, IndexError, ZeroDivisionError) as error:
        raise UserError(f"model.path: {path} holds a value of the wrong kind: {error}") from None
    except KeyError as error:
        raise UserError(f"model.path: {path} lacks {error}") from None
    except UserError as error:
        raise UserError(f"model.path: {path}: {error}") from None


def _family_of(config: dict[str, Any]) -> ModelFamily:
    if (model_type := config["model_type"]) not in FAMILIES:
        raise UserError(f"model_type {model_type} is not supported; these are: {', '.join(FAMILIES)}")
    return FAMILIES[model_type]
