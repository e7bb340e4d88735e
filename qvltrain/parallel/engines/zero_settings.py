"""DeepSpeed's configuration: ours, with a user's JSON laid over it where the two do not conflict."""

import json
from pathlib import Path
from typing import Any

import torch

from qvltrain.config import Config
from qvltrain.config.parallel import ParallelConfig
from qvltrain.config.text_files import read_text
from qvltrain.errors import UserError, suggestion
from qvltrain.models.blueprint import Blueprint
from qvltrain.parallel.sizing import Layout, bucket_elements

# Sections that a file may hold only with "auto" values, and the keys that decide them.
OURS = {
    "train_batch_size": "batch.rows",
    "train_micro_batch_size_per_gpu": "batch.micro_tokens",
    "gradient_accumulation_steps": "batch.rows",
    "optimizer": "optim",
    "scheduler": "optim.schedule",
    "activation_checkpointing": "model.recompute",
    "sequence_parallel_size": "parallel.sequence",
}
# These change speed, memory or reports, and are passed on.
THEIRS = (
    *("zero_optimization", "communication_data_type", "data_types", "comms_logger", "flops_profiler"),
    *("steps_per_print", "wall_clock_breakdown", "memory_breakdown", "dump_state"),
)
# These must agree with the run.
SHARED = ("fp16", "bf16", "gradient_clipping", "zero_allow_untested_optimizer", "zero_force_ds_cpu_optimizer")
# Under zero_optimization; they change the update, or keep weights where checkpoints cannot reach them.
UNSUPPORTED = (
    *("zenflow", "reflow", "cpu_offload", "cpu_offload_param", "leaf_module", "memory_efficient_linear"),
    *("zero_quantized_weights", "zero_quantized_nontrainable_weights", "zero_quantized_gradients"),
    *("stage3_module_granularity_threshold", "module_granularity_threshold"),
)
OFFLOADED = {"none": (), "optimizer": ("offload_optimizer",), "all": ("offload_optimizer", "offload_param")}
# What DeepSpeed's examples put under fp16, and what the step loop's own scaling amounts to.
LOSS_SCALING = {"loss_scale": 0, "loss_scale_window": 1000, "initial_scale_power": 16, "min_loss_scale": 1}


def read_user_settings(parallel: ParallelConfig) -> dict[str, Any]:
    """The user's JSON without its "auto" values, refused if it asks for what cannot be."""
    if parallel.deepspeed is None:
        return {}
    try:
        settings = json.loads(read_text(Path(parallel.deepspeed).expanduser()))
    except UserError as error:
        raise UserError(f"parallel.deepspeed: {error}") from None
    except ValueError as error:
        raise UserError(f"parallel.deepspeed: {parallel.deepspeed} is not JSON: {error}") from None
    _require_mappings(settings, parallel)
    settings = _without_auto(settings)
    _drop_deferring_sections(settings)
    for key in settings:
        if key in OURS:
            raise _refusal(parallel, key, f'is decided by {OURS[key]}; remove it or write "auto"')
        if key not in THEIRS + SHARED:
            raise _refusal(parallel, key, f"is not supported.{suggestion(key, THEIRS + SHARED)}")
    zero = settings.get("zero_optimization", {})
    for key in UNSUPPORTED:
        if zero.get(key):
            raise _refusal(parallel, f"zero_optimization.{key}", "is not supported")
    if not zero.get("compute_grad_norm", True):
        raise _refusal(parallel, "zero_optimization.compute_grad_norm", "must stay on: every step logs the norm")
    for key in OFFLOADED["all"]:
        offload = zero.get(key, {})
        if offload.get("device", "none") not in ("none", "cpu") or offload.get("ratio", 1) != 1:
            raise _refusal(parallel, f"zero_optimization.{key}", "must offload all to the CPU, or nothing")
    return settings


def requested_zero(parallel: ParallelConfig) -> tuple[str, str]:
    """The strategy and the offload that the config and the user's JSON ask for between them."""
    if parallel.deepspeed is None:
        return parallel.strategy, parallel.offload
    zero = read_user_settings(parallel).get("zero_optimization", {})
    strategy = f"zero{zero['stage']}" if "stage" in zero else parallel.strategy
    if strategy not in ("zero1", "zero2", "zero3"):
        raise _refusal(
            parallel, "zero_optimization.stage", "must be 1, 2 or 3; without ZeRO, use parallel.strategy: ddp"
        )
    if parallel.strategy not in ("auto", strategy):
        raise _refusal(parallel, "zero_optimization.stage", f"conflicts with parallel.strategy: {parallel.strategy}")
    optimizer, weights = (zero.get(key, {}).get("device") for key in OFFLOADED["all"])
    offload = "all" if weights == "cpu" else "optimizer" if optimizer == "cpu" else parallel.offload
    if offload == "all" and strategy != "zero3":
        raise _refusal(parallel, "zero_optimization.stage", "must be 3 to offload the weights")
    kept = [key for key in OFFLOADED[offload] if zero.get(key, {}).get("device") == "none"]
    if kept or parallel.offload not in ("none", offload):
        reason = f"conflicts with parallel.offload: {parallel.offload}, or keeps the optimiser but not the weights"
        raise _refusal(parallel, "the offload", reason)
    return strategy, offload


def zero_settings(config: Config, blueprint: Blueprint, layout: Layout, dtype: torch.dtype) -> dict[str, Any]:
    user = read_user_settings(config.parallel)
    _check_shared(user, config, dtype)
    stage, bucket = int(layout.strategy[-1]), bucket_elements(blueprint)
    zero: dict[str, Any] = {"stage": stage, "reduce_bucket_size": bucket, "overlap_comm": True}
    if stage == 3:
        zero |= {
            "stage3_prefetch_bucket_size": bucket,
            "stage3_max_live_parameters": blueprint.counts().total() if layout.keeps_weights else 4 * bucket,
            "stage3_max_reuse_distance": bucket,
            # Persistent weights are gathered one by one after the update, which spares kept ones nothing.
            "stage3_param_persistence_threshold": 0
            if layout.keeps_weights
            else 10 * blueprint.architecture.text.hidden,
            "sub_group_size": bucket,
            # True replaces torch.nn.functional.linear for the whole process.
            "memory_efficient_linear": False,
        }
    for key in OFFLOADED[layout.offload]:
        zero[key] = {"device": "cpu", "pin_memory": True}
    settings = {
        # The step loop sizes the passes and marks the last one.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": config.optim.clip or 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "bf16": {"enabled": dtype == torch.bfloat16, "check_grad_overflow": True},
        "fp16": {"enabled": dtype == torch.float16, "loss_scale": 1.0},
        "zero_optimization": zero,
        "timers": {"throughput": {"enabled": False}},
    }
    if stage > 1:
        # In stage 1 this would select another optimiser class, which cannot skip a step.
        settings["data_types"] = {"grad_accum_dtype": "fp32"}
    elif dtype == torch.bfloat16 and user.get("data_types", {}).get("grad_accum_dtype") == "fp32":
        raise _refusal(config.parallel, "data_types.grad_accum_dtype", "cannot be fp32 in stage 1; use stage 2")
    return _merged(settings, {key: value for key, value in user.items() if key in THEIRS})


def _check_shared(user: dict[str, Any], config: Config, dtype: torch.dtype) -> None:
    if user.get("gradient_clipping", config.optim.clip or 0) != (config.optim.clip or 0):
        raise _refusal(config.parallel, "gradient_clipping", f"conflicts with optim.clip: {config.optim.clip}")
    for section, its_dtype in (("fp16", torch.float16), ("bf16", torch.bfloat16)):
        agreed = {"enabled": dtype == its_dtype, **LOSS_SCALING}
        # Hysteresis spares skipped steps; here a step that overflows runs again instead.
        for key, value in user.get(section, {}).items():
            if key != "hysteresis" and value != agreed.get(key, False):
                raise _refusal(config.parallel, f"{section}.{key}", "is decided by trainer.precision; remove it")


def _require_mappings(settings: Any, parallel: ParallelConfig) -> None:
    if not isinstance(settings, dict):
        raise UserError(f"parallel.deepspeed: {parallel.deepspeed} must hold a JSON object")
    zero = settings.get("zero_optimization")
    sections = [
        (settings, key) for key in ("zero_optimization", "fp16", "bf16", "data_types", "optimizer", "scheduler")
    ]
    sections += [(zero, key) for key in OFFLOADED["all"] if isinstance(zero, dict)]
    for parent, key in sections:
        if not isinstance(parent.get(key), dict | None) and parent[key] != "auto":
            raise _refusal(parallel, key, "must be a JSON object")


def _drop_deferring_sections(settings: dict[str, Any]) -> None:
    """Transformers' examples name AdamW and a warm-up, and leave every number to the trainer."""
    for key, kinds in (
        ("optimizer", ("adamw", "adam")),
        ("scheduler", ("warmuplr", "warmupdecaylr", "warmupcosinelr")),
    ):
        if key in settings and not settings[key].get("params") and str(settings[key].get("type")).lower() in kinds:
            del settings[key]


def _without_auto(settings: dict[str, Any]) -> dict[str, Any]:
    given = {key: value for key, value in settings.items() if value not in ("auto", None)}
    return {key: _without_auto(value) if isinstance(value, dict) else value for key, value in given.items()}


def _merged(ours: dict[str, Any], theirs: dict[str, Any]) -> dict[str, Any]:
    return ours | {
        key: _merged(ours[key], value) if isinstance(value, dict) and key in ours else value
        for key, value in theirs.items()
    }


def _refusal(parallel: ParallelConfig, key: str, reason: str) -> UserError:
    return UserError(f"parallel.deepspeed: {key} in {parallel.deepspeed} {reason}")
