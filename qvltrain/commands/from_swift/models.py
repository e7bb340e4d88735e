"""Which kind of model a job trains, and what ms-swift's flags mean for it."""

import os
import re
from pathlib import Path
from typing import Any, Literal, NamedTuple

from qvltrain.commands.from_swift.draft import Draft
from qvltrain.commands.from_swift.job import Job
from qvltrain.config.json_files import read_json


class SwiftModel(NamedTuple):
    """The defaults are Qwen3-VL's."""

    names: str  # a regular expression for its checkpoints' and ms-swift's names, in lower case and with _ for . and -
    mixture: bool = False
    # What PEFT takes gate_proj, up_proj and down_proj for.
    mlp_targets: Literal["linear layers", "experts", "nothing"] = "linear layers"
    templates: tuple[str, ...] = (
        *("qwen3_vl", "qwen3_vl_emb", "qwen3_vl_reranker", "qwen3", "qwen2_5_vl", "qwen2_5", "qwen", "chatml"),
    )
    agent_template: str = "hermes"
    pixels_per_token: int = 32 * 32
    norm_bbox: str = "norm1000"
    tower_layers: tuple[str, ...] = ("qkv", "proj", "linear_fc1", "linear_fc2")


MOE = r".*(moe|_a\d+b)"
QWEN3_5 = SwiftModel(r"qwen3_[568](?!\d*b)", templates=("qwen3_5",), agent_template="qwen3_5")
# By model_type. The first whose names match counts.
MODELS = {
    "qwen3_5_moe": QWEN3_5._replace(names=QWEN3_5.names + MOE, mixture=True),
    "qwen3_5": QWEN3_5,
    "qwen3_vl_moe": SwiftModel(f"qwen3_vl{MOE}", mixture=True, mlp_targets="nothing"),
    "qwen3_vl": SwiftModel("qwen3_vl"),
    "qwen3_moe": SwiftModel(f"qwen3{MOE}", mixture=True, mlp_targets="experts"),
    "qwen3": SwiftModel("qwen3"),
    "qwen2_5_vl": SwiftModel(
        "qwen2_5_vl",
        pixels_per_token=28 * 28,
        norm_bbox="none",
        tower_layers=("qkv", "proj", "gate_proj", "up_proj", "down_proj"),
    ),
    "qwen2": SwiftModel(f"qwen2(?!{MOE})|qwq"),
    "llama": SwiftModel("smollm2"),
}
# Other architectures under Qwen's name.
OTHER_QWENS = r"qwen\w*(omni|audio|asr|tts|next|_prm|_rm_)|qwen2_vl"
# Of quantised checkpoints, only bitsandbytes' and FP8 ones load.
QUANT_METHODS = (None, "bitsandbytes", "fp8")
OTHER_QUANTS = r"_(gptq|awq|gguf|mlx|nvfp4|w\da\d+|(?<!bnb_)int4|int8|8bit)(?![a-z])"
# A relative path such as models/sft has the form of a hub id too.
HUB_ID = r"(?!(models?|\w*outputs?|runs?|checkpoints?|ckpts?|saves|weights)/)\w[\w.-]*/(?!checkpoint-)[\w.-]+"


def model_of(job: Job) -> SwiftModel:
    return MODELS.get(model_type(job) or "", MODELS["qwen3_vl"])


def model_config(job: Job, flag: str = "model") -> dict[str, Any] | None:
    """Its config.json, if the model's folder is here. The language model's keys are at the top too."""
    path = Path(job.get(flag)) / "config.json"
    if not os.path.isfile(path):
        return None
    config = read_json(path)
    return (text if isinstance(text := config.get("text_config"), dict) else {}) | config


def model_type(job: Job, flag: str = "model") -> str | None:
    """By the model's folder if it is here, or else by the names that the job has for the model."""
    if (config := model_config(job, flag)) is not None:
        return str(config.get("model_type"))
    names = _folded(" ".join(job.get(name, default="") for name in (f"{flag}_type", flag, "template")))
    if re.search(OTHER_QWENS, names):
        return None
    return next((kind for kind, model in MODELS.items() if re.search(model.names, names)), None)


def check_loadable(draft: Draft, flag: str) -> None:
    job, name, kinds = draft.job, draft.job.get(flag), ", ".join(MODELS)
    config, kind = model_config(job, flag), model_type(job, flag)
    if config is not None:
        settings = config.get("quantization_config")
        if kind not in MODELS:
            draft.refuse(flag, f"its model_type, {kind}, is none of {kinds}")
        elif isinstance(settings, dict) and (method := settings.get("quant_method")) not in QUANT_METHODS:
            draft.refuse(flag, f"weights quantised with {method} do not load; name the 16-bit model")
        return
    on_hub = re.fullmatch(HUB_ID, name) and not os.path.isdir(name.partition("/")[0])
    # Other architectures are named after their language model, as llava-onevision-qwen2 is.
    said = job.get(f"{flag}_type", default=Path(name).name if on_hub else None)
    unknown = said is not None and not any(re.match(model.names, _folded(said)) for model in MODELS.values())
    if unknown or re.search(OTHER_QWENS, _folded(f"{name} {said}")):
        draft.refuse(flag, f"by its name, its model_type is none of {kinds}")
    elif re.search(OTHER_QUANTS, _folded(name)):
        draft.refuse(flag, "by its name, it is quantised in a form that does not load; name the 16-bit model")
    elif flag == "model" and re.search(r"qwen3_8_", _folded(name)):
        draft.refuse(flag, "Qwen3.8 trains only on its own template; remove data.template")
    elif kind is None:
        job.remarks.append(f"{job.show(flag)}: it is not here, and loads only if its model_type is one of {kinds}.")


def _folded(name: str) -> str:
    return re.sub("[-.]", "_", name.lower())
