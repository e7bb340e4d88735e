"""From the `parallel` section and the devices at hand to a layout, and from that to an engine."""

import contextlib
import importlib.util
import math
import os
import sys
from dataclasses import replace

import torch

from qvltrain.config import Config
from qvltrain.errors import UserError
from qvltrain.models.blueprint import Blueprint
from qvltrain.parallel.engines.engine import Engine
from qvltrain.parallel.engines.replicated import ReplicatedEngine
from qvltrain.parallel.engines.zero_settings import requested_zero, zero_settings
from qvltrain.parallel.mesh import Mesh
from qvltrain.parallel.sizing import Layout, candidates, choose_layout


def possible_layouts(config: Config, blueprint: Blueprint, devices: int, per_node: int) -> list[Layout]:
    """What the config leaves open on so many devices. Refuses what does not fit them or the model."""
    parallel, heads = config.parallel, math.gcd(*(mixer.heads for mixer in blueprint.skeleton.language.mixers()))
    for key, size in (("sequence", parallel.sequence), ("shard_devices", parallel.shard_devices)):
        if size is not None and devices % size:
            raise UserError(f"parallel.{key}: {size} does not divide the number of devices, {devices}")
    if heads % parallel.sequence:
        raise UserError(f"parallel.sequence: {parallel.sequence} does not divide the model's {heads} query heads")
    layouts = candidates(*requested_zero(parallel), parallel.shard_devices, devices, per_node)
    layouts = _dividing_experts(config, blueprint, layouts, per_node)
    if parallel.keep != "auto":
        layouts = [layout.keeping(parallel.keep) for layout in layouts]
    if layouts[0].strategy.startswith("zero"):
        blueprint.refuse_if_quantized(
            f"ZeRO (parallel.strategy: {layouts[0].strategy})",
            "use ddp or fsdp, without parallel.deepspeed and parallel.offload: optimizer",
        )
    if config.optim.name == "muon":
        require_torch_compatible(layouts[0], "optim.name: muon")
    return layouts


def _dividing_experts(config: Config, blueprint: Blueprint, layouts: list[Layout], per_node: int) -> list[Layout]:
    parallel, mixture = config.parallel, blueprint.architecture.text.mixture
    if parallel.expert == 1:
        if mixture is None or parallel.strategy != "auto" or blueprint.quantized or config.optim.name == "muon":
            return layouts
        # Within a node, a pass's rows are far fewer bytes than the experts' weights and gradients.
        return [
            replace(layout, expert=math.gcd(mixture.experts, layout.shard_devices, per_node))
            if layout.strategy == "fsdp"
            else layout
            for layout in layouts
        ]
    if mixture is None:
        raise UserError("parallel.expert: this model is no mixture of experts")
    blueprint.refuse_if_quantized("parallel.expert", "set parallel.expert=1, with which fsdp gathers them in 4 bits")
    devices = layouts[-1].shard_devices
    for what, count in (
        (f"model's {mixture.experts} experts", mixture.experts),
        (f"{devices} sharding devices", devices),
    ):
        if count % parallel.expert:
            raise UserError(f"parallel.expert: {parallel.expert} does not divide the {what}")
    return [replace(layout, expert=parallel.expert) for layout in layouts if not layout.shard_devices % parallel.expert]


def require_torch_compatible(layout: Layout, what: str) -> None:
    """Refuse `what`, which needs each weight and its gradient as a tensor of its own shape, on the device."""
    if layout.expert > 1:
        raise UserError(f"{what} does not work with parallel.expert; set parallel.strategy=fsdp and parallel.expert=1")
    if not layout.torch_compatible:
        offload = f" with parallel.offload: {layout.offload}" * (layout.offload != "none")
        raise UserError(
            f"{what} does not work under parallel.strategy: {layout.strategy}{offload}; "
            "use ddp, or fsdp without offload"
        )


def plan_layout(
    config: Config, blueprint: Blueprint, devices: int, per_node: int, element_size: int, device_bytes: float
) -> tuple[Layout, str]:
    """The layout of a run, and the reason for it where there was a choice."""
    options = possible_layouts(config, blueprint, devices, per_node)
    return choose_layout(config, blueprint, options, element_size, device_bytes)


def idle_keep(keep: str, layout: Layout) -> str | None:
    """A warning where `parallel.keep` changes nothing. What `auto` picks depends on the cards, so this is no error."""
    if keep != "auto" and layout.strategy == "ddp":
        return f"parallel.keep: {keep} has no effect under ddp, which shards nothing; set parallel.strategy to shard"
    if keep == "weights" and not layout.keeps_weights:
        return f"parallel.keep: weights has no effect under {layout.strategy}, whose weights are always whole"
    return None


def require_packages(layout: Layout) -> None:
    if layout.strategy.startswith("zero") and importlib.util.find_spec("deepspeed") is None:
        raise UserError(f"parallel.strategy: {layout.strategy} needs DeepSpeed: pip install 'qvltrain[deepspeed]'")


def device_bytes(device: torch.device, per_node: int) -> float:
    if device.type != "cuda":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / per_node
    return torch.cuda.get_device_properties(device).total_memory * torch.cuda.get_per_process_memory_fraction(device)


def engine_for(
    layout: Layout, config: Config, blueprint: Blueprint, mesh: Mesh, device: torch.device, dtype: torch.dtype
) -> Engine:
    """The sharding libraries take seconds to import, so each waits until it is needed."""
    if layout.strategy == "ddp":
        return ReplicatedEngine(mesh, device, dtype)
    if layout.strategy == "fsdp":
        from qvltrain.parallel.engines.fsdp import FSDPEngine

        return FSDPEngine(mesh, device, dtype, layout)
    # DeepSpeed binds its log to standard output on import, and that stream is for results.
    with contextlib.redirect_stdout(sys.stderr):
        from qvltrain.parallel.engines.zero import ZeroEngine
        from qvltrain.parallel.engines.zero3 import Zero3Engine

    kind = Zero3Engine if layout.strategy == "zero3" else ZeroEngine
    return kind(mesh, device, dtype, layout, zero_settings(config, blueprint, layout, dtype))
