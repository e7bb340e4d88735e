"""How long a step takes on H100s. docs/memory.md says which rates were measured, and which are assumed."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from qvltrain.config import Config
from qvltrain.data.batches.packs import stream_tokens
from qvltrain.models.blueprint import Blueprint
from qvltrain.models.flops import FlopCounter
from qvltrain.models.footprint import Levels, RecomputePlan
from qvltrain.models.inputs import PassSize
from qvltrain.models.layers.block import Recompute
from qvltrain.models.layers.linear import Adaptable, most_bf16_tokens
from qvltrain.models.teacher import teacher_blueprint
from qvltrain.parallel.sizing import (
    Layout,
    others_experts,
    regathered_share,
    teacher_layout,
    weight_bytes,
)

# Useful FLOP/s over a whole pass, and a pass's fixed cost in seconds per block.
PASS_FLOPS, BLOCK_SECONDS = 505e12, 4e-4
# The host's seconds for launching a block's kernels, below which no pass goes: plain, and what LoRA and FP8 add.
LAUNCH_SECONDS, LORA_LAUNCH_SECONDS, FLOAT8_LAUNCH_SECONDS = 2.5e-3, 1.8e-3, 0.55e-3
# The share of a matmul's time that FP8 saves, after its casts.
FLOAT8_SAVING = 0.28
# For each weight: unpacking it from NF4 once, and updating it.
UNPACK_SECONDS, UPDATE_SECONDS = 1.5e-12, 34 / 3.0e12
# In bytes/s per GPU: its own memory, NVLink, and one 400 Gbit/s link for each GPU.
ON_DEVICE, WITHIN_NODE, ACROSS_NODES = 3.0e12, 300e9, 150e9
# PCIe in one direction, and in each while both are busy.
TO_HOST, BOTH_WAYS = 54e9, 45e9
# The CPU's seconds for each weight whose gradient is offloaded: FSDP2 adds each further pass's gradient there, and
# ZeRO's stages 1 and 2 scale, clear and cast there once a step.
HOST_SUM_SECONDS, HOST_STEP_SECONDS = 2.5e-9, 3.6e-10
# The bytes that a library moves within the GPU: to gather a byte of weights, and to reduce one weight's gradient.
GATHER_COPIES, REDUCE_COPIES = 3, {"fsdp": 18, "zero1": 24, "zero2": 24, "zero3": 24}
# How much of the traffic in weights and gradients between GPUs hides behind computation.
OVERLAP = 0.7
# Time added at each level, as a share of a block's forward pass.
REPLAY = dict(zip(Recompute, (0.0, 0.07, 0.55, 0.8, 0.85, 0.87), strict=True))
TRAFFIC = ("weights and gradients", "sequence parallel", "expert parallel")


@dataclass(frozen=True)
class Cluster:
    gpus: int
    per_node: int
    memory_bytes: float  # of one card
    on_cpus: bool = False  # Then `gpus` counts processes, and the rates in this file do not hold.


class Pass(NamedTuple):
    sequences: np.ndarray  # of SEQUENCE
    size: PassSize
    plan: RecomputePlan


@dataclass(frozen=True)
class StepTime:
    seconds: float
    traffic: dict[str, float]  # bytes that each GPU sends to others
    traffic_seconds: float
    offload_seconds: float  # of copying to and from the host, the update included


class _TeacherCost:
    """What a teacher adds to each pass."""

    def __init__(self, blueprint: Blueprint, element: int, layout: Layout) -> None:
        self.flop_counter, self.blocks = FlopCounter(blueprint), len(blueprint.skeleton.blocks())
        self.unpacking = UNPACK_SECONDS * sum(math.prod(blueprint.shapes[name]) for name in blueprint.quantized)
        weights = weight_bytes(blueprint, element)
        self.gathered = weights * (1 - 1 / layout.shard_devices)
        self.from_host = weights / layout.shard_devices * (layout.offload == "all")

    def seconds(self, sizes: np.ndarray, sequence: int) -> float:
        # Nothing of it trains, so the counter adds a backward pass for the head alone.
        flops = self.flop_counter.flops(sizes["tokens"], sizes["labels"] / 2, sizes["patches"], sizes["patch_pairs"])
        on_gpu = flops.sum() / sequence / PASS_FLOPS + self.unpacking
        return max(on_gpu, LAUNCH_SECONDS / 3 * self.blocks) + self.from_host / TO_HOST


class StepTimer:
    def __init__(self, config: Config, blueprint: Blueprint, element: int, layout: Layout, cluster: Cluster) -> None:
        self.config, self.element, self.layout, self.cluster = config, element, layout, cluster
        self.flop_counter, self.sequence = FlopCounter(blueprint), config.parallel.sequence
        self.trained = blueprint.counts(trained_only=True).total()
        self.regathered = regathered_share(blueprint, element)
        self.weight_bytes = weight_bytes(blueprint, element)
        self.text = blueprint.architecture.text
        self.others, self.others_trained = (
            others_experts(blueprint, names, layout).total() for names in (blueprint.shapes, blueprint.trained)
        )
        self.mixers, lora = blueprint.skeleton.language.mixers(), blueprint.adapter is not None
        self.forward_share = 1 / 2 if lora else 1 / 3
        layers = [layer for layer in blueprint.skeleton.language.modules() if isinstance(layer, Adaptable)]
        weights = sum(layer.weight.numel() for layer in layers)
        in_float8 = sum(layer.weight.numel() for layer in layers if layer.float8)
        self.saved_per_token = FLOAT8_SAVING * self.flop_counter.per_token * in_float8 / weights
        self.unpacking = UNPACK_SECONDS * weights * bool(blueprint.quantized)
        self.launching = LAUNCH_SECONDS + LORA_LAUNCH_SECONDS * lora + FLOAT8_LAUNCH_SECONDS * config.model.fp8
        teacher = config.needs.teacher
        self.teacher = teacher and _TeacherCost(
            teacher_blueprint(teacher, blueprint), element, teacher_layout(teacher, layout)
        )

    def step(self, ranks: list[list[Pass]]) -> StepTime:
        """From each data-parallel rank's passes."""
        layout, cluster, passes = self.layout, self.cluster, len(ranks[0])
        compute = max(sum(self._pass(one, one is rank[-1]) for one in rank) for rank in ranks)
        exchanged = sum(self._sequence_traffic(one) for rank in ranks for one in rank) / cluster.gpus
        routed = sum(self._expert_traffic(one) for rank in ranks for one in rank) / cluster.gpus
        gathered = passes * self.teacher.gathered if self.teacher else 0.0
        traffic = dict(zip(TRAFFIC, (self._sharding_traffic(passes) + gathered, exchanged, routed)))
        spans = layout.shard_devices if 1 < layout.shard_devices < cluster.gpus else cluster.gpus
        sharding, *waited_for = (
            sent / (WITHIN_NODE if span <= cluster.per_node else ACROSS_NODES)
            for sent, span in zip(traffic.values(), (spans, self.sequence, layout.expert))
        )
        exchanges = sum(waited_for)
        exposed = max((1 - OVERLAP) * sharding, sharding - compute) + exchanges
        offload = self._offload(passes)
        update = offload or self.trained / layout.shard_devices * UPDATE_SECONDS
        return StepTime(compute + self._copies(passes) + update + exposed, traffic, sharding + exchanges, offload)

    def _pass(self, one: Pass, last: bool) -> float:
        (sizes, _, plan), needs = one, self.config.needs
        language = self.flop_counter.flops(sizes["tokens"], sizes["labels"], 0, 0).sum()
        # Only attention sees a shared prefix more than once.
        language -= self.flop_counter.per_token * sizes["shared_tokens"].sum()
        language -= self.saved_per_token * stream_tokens(sizes) * (one.size.tokens > most_bf16_tokens(self.text.hidden))
        pictures = (sizes[key] - sizes[f"shared_{key}"] for key in ("patches", "patch_pairs"))
        vision = self.flop_counter.flops(0, 0, *pictures).sum()
        # The gradient cache, a reference model and a balance loss each run forward once more.
        again = (needs.gradient_cache and not last) + needs.reference + bool(self.config.model.router_loss)
        again += needs.extra_forwards
        forwards = again + _replayed(plan.language)
        stretch = 1 + self.forward_share * forwards
        flops = language * stretch + vision * (1 + self.forward_share * (again + _replayed(plan.vision)))
        on_gpu = flops / self.sequence / PASS_FLOPS + len(plan.language) * BLOCK_SECONDS
        on_host = self.launching * (len(plan.language) + len(plan.vision)) * stretch
        # A soft maximum: where the two are close, each waits for the other in places.
        seconds = ((on_gpu + self.unpacking * (2 + forwards)) ** 4 + on_host**4) ** 0.25
        return float(seconds + (self.teacher.seconds(sizes, self.sequence) if self.teacher else 0.0))

    def _gathers(self, passes: int, regathered: float) -> float:
        """How often a step gathers weights, of which backward passes need this share."""
        if self.layout.strategy not in ("fsdp", "zero3"):
            return 0
        return 1 if self.layout.keeps_weights else passes * (1 + regathered)

    def _reductions(self, passes: int) -> int:
        return 1 if self.layout.keeps_gradients or self.layout.strategy == "zero1" else passes

    def _others_bytes(self, passes: int) -> float:
        """A rank gathers its own stretch of the experts alone."""
        return self._gathers(passes, regathered=1) * self.element * self.others

    def _copies(self, passes: int) -> float:
        """Into the libraries' messages and out of them."""
        if self.layout.strategy == "ddp":
            return 0.0
        gathered = self._gathers(passes, self.regathered) * self.weight_bytes - self._others_bytes(passes)
        reduced = self._reductions(passes) * (self.trained - self.others_trained)
        return (GATHER_COPIES * gathered + REDUCE_COPIES[self.layout.strategy] * reduced) / ON_DEVICE

    def _offload(self, passes: int) -> float:
        """The state streams through the GPU once. Offloaded weights and gradients cross at every trip."""
        layout, element, trained = self.layout, self.element, self.trained
        if layout.offload == "none":
            return 0.0
        # FSDP2's shards of trained weights are the float32 masters.
        stored = self.weight_bytes + (4 - element) * trained * (layout.strategy == "fsdp")
        gathers, reductions = self._gathers(passes, self.regathered), self._reductions(passes)
        seconds = trained * (4 if self.config.optim.name == "sgd" else 12) / BOTH_WAYS
        if layout.offloads_gradients:
            # Each reduction fetches the sum so far and returns it. Then it comes up for its norm, and for the update.
            seconds += 4 * trained * (2 * reductions + 2) / TO_HOST
            on_cpu = {"fsdp": (reductions - 1) * HOST_SUM_SECONDS, "zero3": 0.0}
            seconds += trained * on_cpu.get(layout.strategy, HOST_STEP_SECONDS)
        if layout.offload == "all":
            seconds += gathers * stored / TO_HOST
        return seconds / layout.shard_devices

    def _sharding_traffic(self, passes: int) -> float:
        layout, element, weights, trained = self.layout, self.element, self.weight_bytes, self.trained
        shards, replicas = layout.shard_devices, layout.devices // layout.shard_devices
        gathers, reductions = self._gathers(passes, self.regathered), self._reductions(passes)
        within = {
            "ddp": 0.0,
            "fsdp": gathers * weights + reductions * 4 * trained,
            "zero1": (2 * reductions + 1) * element * trained,
            "zero2": (2 * reductions + 1) * element * trained,
            "zero3": gathers * weights + reductions * element * trained,
        }[layout.strategy]
        spared = self._others_bytes(passes) + reductions * 4 * self.others_trained
        return within * (1 - 1 / shards) - spared + 2 * 4 * trained / shards * (1 - 1 / replicas)

    def _sequence_traffic(self, one: Pass) -> float:
        """Of the whole group, forward and backward."""
        if self.sequence == 1:
            return 0.0
        layers = zip(self.mixers, one.plan.language)
        elements = sum((2 + (level >= Recompute.FULL)) * mixer.exchanged(self.sequence) for mixer, level in layers)
        return elements * self.element * (1 - 1 / self.sequence) * stream_tokens(one.sequences)

    def _expert_traffic(self, one: Pass) -> float:
        """Each pick's row goes there and back in each direction. The routing is taken to be even."""
        if (mixture := self.text.mixture) is None:
            return 0.0
        trips = sum(4 + 2 * (one.plan.language[layer] >= Recompute.MLP) for layer in mixture.layers)
        rows = trips * mixture.picks * stream_tokens(one.sequences) * (1 - 1 / self.layout.expert)
        return rows * self.text.hidden * self.element


@functools.cache
def _replayed(levels: Levels) -> float:
    return sum(REPLAY[level] for level in levels) / max(1, len(levels))
