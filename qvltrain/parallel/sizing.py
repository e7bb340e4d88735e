"""What each way of sharding costs a rank in memory, and the choice that `auto` makes. Needs no GPU and no weights."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from qvltrain.config import Config
from qvltrain.config.schema import OptimConfig
from qvltrain.config.tasks import Teacher
from qvltrain.models.blueprint import Blueprint
from qvltrain.models.footprint import Footprint
from qvltrain.models.inputs import PassSize
from qvltrain.models.layers.block import Recompute
from qvltrain.models.network import part_of
from qvltrain.models.teacher import StudentFootprint, teacher_blueprint

# Of free device memory, for the estimate's error.
MARGIN_SHARE = 0.05
# For library workspaces, and for fragments, which grow with the memory that passes use: from least to most.
RESERVE_SHARE, RESERVE_BYTES = 0.05, (2**28, 1.5 * 2**30)
# Under `batch.micro_tokens: auto`, a layout needs room for passes of this many tokens on each GPU.
FAST_PASS_TOKENS = 8192
# Routing is uneven, so under expert parallelism a rank leaves room for the rows of so many more tokens in one layer.
UNEVEN_TOKENS = 16384
# An offloaded update has a chunk of this many weights' state in flight on each stream.
OFFLOAD_CHUNK, OFFLOAD_STREAMS = 2**23, 3
# Before torch 2.12, FSDP2 gathers each byte of a quantised weight as a number of the working dtype.
FSDP_WIDENS_BYTES = torch.__version__ < "2.12"
ROOT = ""


@dataclass(frozen=True)
class Layout:
    strategy: str  # never auto
    devices: int  # on all nodes
    shard_devices: int  # how many divide one copy of the sharded state; 1 under ddp
    offload: str = "none"
    expert: int = 1  # how many of the `shard_devices` divide a layer's experts, and never gather the others'
    # Whole on each rank from a step's first pass to its last, so that they travel once.
    keeps_weights: bool = False
    keeps_gradients: bool = False

    def keeping(self, what: str) -> "Layout":
        """As `parallel.keep` says, of what this strategy shards."""
        weights = what in ("weights", "all") and self.strategy in ("fsdp", "zero3")
        gradients = what in ("gradients", "all") and self.strategy != "ddp"
        return replace(self, keeps_weights=weights, keeps_gradients=gradients)

    @property
    def offloads_gradients(self) -> bool:
        return self.offload == "all" or (self.offload == "optimizer" and not self.keeps_gradients)

    @property
    def torch_compatible(self) -> bool:
        return self.strategy in ("ddp", "fsdp") and self.offload == "none" and self.expert == 1

    def __str__(self) -> str:
        groups = f" within groups of {self.shard_devices}" if 1 < self.shard_devices < self.devices else ""
        offloaded = {"none": "", "optimizer": ", optimiser on the host", "all": ", weights and optimiser on the host"}
        rest = f", experts over {self.expert}" * (self.expert > 1) + offloaded[self.offload]
        if kept := ["weights"] * self.keeps_weights + ["gradients"] * self.keeps_gradients:
            rest += f", keeping {' and '.join(kept)} through a step"
        return f"{self.strategy} on {self.devices} device{'s' * (self.devices > 1)}{groups}{rest}"


class StateMemory(NamedTuple):
    """One rank's bytes, without activations."""

    resident: int  # on the device from set-up on
    transient: int  # on the device beside the activations: gathered weights, gradients, buckets
    host: int  # offloaded
    between_passes: int = 0  # on the device too, but only before and after the activations

    @property
    def device(self) -> int:
        return self.resident + self.transient

    def above(self, activations: float) -> float:
        """How far the memory between passes lies above theirs."""
        return max(0.0, self.between_passes - activations)


def state_memory(blueprint: Blueprint, optim: OptimConfig | None, element_size: int, layout: Layout) -> StateMemory:
    """Without `optim`, of a model that only runs forward."""
    sizes = _units(blueprint, blueprint.shapes, element_size)
    trained_sizes = _units(blueprint, blueprint.trained if optim else ())
    total, trained, share = sizes.total(), trained_sizes.total(), 1 / layout.shard_devices
    # From here on they are the sizes that a rank gathers.
    if layout.strategy == "fsdp" and FSDP_WIDENS_BYTES:
        sizes = _units(blueprint, blueprint.shapes, 1)
    sizes -= others_experts(blueprint, blueprint.shapes, layout)
    trained_sizes -= others_experts(blueprint, blueprint.trained if optim else (), layout)
    root, trained_root = sizes.pop(ROOT), trained_sizes.pop(ROOT, 0)
    block, trained_block = max(sizes.values()), max(trained_sizes.values(), default=0)
    bucket = bucket_elements(blueprint) * (trained > 0)
    working = element_size * total
    # Master weights and Adam's two moments. Gradients are counted apart.
    optimizer = trained * (12 if optim and optim.name != "sgd" else 4)
    shared_master = 4 * trained * (element_size == 4)
    on_host, gradients = layout.offload != "none", share * 4 * trained
    kept_weights = element_size * sizes.total() * (layout.keeps_weights and optim is not None)

    resident: float
    between_passes = 0
    if layout.strategy == "ddp":
        host: float = element_size * _units(blueprint, blueprint.host_weights()).total()
        resident, transient = working - host + optimizer - shared_master + 4 * trained, 0.0
    elif layout.strategy == "fsdp":
        state = share * (element_size * (total - trained) + optimizer)
        # A unit arrives in one buffer and is copied out; its gradient leaves through a float32 buffer.
        # The root arrives before the first block runs, and its gradient leaves after the last.
        resident, host = (0, state + gradients) if on_host else (state, 0)
        transient = element_size * (root + 2 * block) + max(element_size * block, kept_weights)
        transient += gradients * (not on_host)
        between_passes = max(element_size * root, (element_size + 4) * max(trained_root, 2 * trained_block))
    elif layout.strategy == "zero3":
        weights = share * working
        resident = weights * (layout.offload != "all") + share * (optimizer - shared_master) * (not on_host)
        resident += gradients * (not layout.offloads_gradients) + element_size * bucket
        host = weights * (layout.offload == "all") + share * optimizer * on_host
        host += 2 * gradients * layout.offloads_gradients
        gathered = element_size * (root + max(root, 4 * bucket_elements(blueprint)))
        # DeepSpeed computes with a shard that is whole and on the device where it lies.
        gathered += kept_weights * (layout.devices > 1 or layout.offload == "all")
        transient = gathered + element_size * 4 * trained_block + 4 * bucket
        between_passes = element_size * 2 * trained_root
    else:
        resident = working + share * optimizer * (not on_host)
        host = share * optimizer * on_host + gradients * layout.offloads_gradients
        whole_gradients = element_size * (trained if layout.strategy == "zero1" else 2 * trained_root)
        transient = whole_gradients + gradients + 3 * element_size * bucket
    transient += 4 * (trained_root + trained_sizes.total()) * layout.keeps_gradients
    transient += 16 * min(share * trained, OFFLOAD_STREAMS * OFFLOAD_CHUNK) * on_host
    transient += blueprint.dequantization_bytes(element_size)
    if layout.expert > 1:
        text = blueprint.architecture.text
        assert text.mixture is not None
        transient += element_size * UNEVEN_TOKENS * text.mixture.picks * 3 * (text.hidden + text.mixture.width)
    return StateMemory(int(resident), int(transient), int(host), between_passes)


def weight_bytes(blueprint: Blueprint, element_size: int) -> int:
    return element_size * _units(blueprint, blueprint.shapes, element_size).total()


def others_experts(blueprint: Blueprint, names: Iterable[str], layout: Layout) -> Counter[str]:
    """For each block, the elements that expert parallelism leaves on other ranks."""
    sizes = _units(blueprint, (name for name in names if ".mlp.experts." in name))
    return Counter({unit: size - size // layout.expert for unit, size in sizes.items()})


def regathered_share(blueprint: Blueprint, element_size: int) -> float:
    """Of the weights' bytes, what a backward pass gathers again: the blocks, but for those of a frozen tower."""
    sizes = _units(blueprint, blueprint.shapes, element_size)
    tower_trains = any(part_of(name) == "vision" for name in blueprint.trained)
    blocks = (size for unit, size in sizes.items() if unit != ROOT and (tower_trains or part_of(unit) != "vision"))
    return sum(blocks) / sizes.total()


def bucket_elements(blueprint: Blueprint) -> int:
    """The size of DeepSpeed's messages: one decoder block."""
    return _units(blueprint, blueprint.shapes)["language.layers.0"]


def run_memory(config: Config, blueprint: Blueprint, element_size: int, layout: Layout) -> StateMemory:
    """Of the trained model and, where the task has one, its reference model or its teacher."""
    memory = state_memory(blueprint, config.optim, element_size, layout)
    if not config.needs.reference:
        return with_teacher(memory, config, blueprint, element_size, layout)
    if blueprint.adapter is not None:
        # At most these have a frozen copy, which is whole on every rank.
        copied = blueprint.whole if config.model.adapter is None else blueprint.changed
        return memory._replace(resident=memory.resident + element_size * _units(blueprint, copied).total())
    reference = state_memory(blueprint, None, element_size, layout)
    # The reference runs before the policy's passes, and gathers no more than they do.
    return memory._replace(resident=memory.resident + reference.resident, host=memory.host + reference.host)


def teacher_layout(teacher: Teacher, layout: Layout) -> Layout:
    """Beside a student of this layout. A teacher has no optimiser, so FSDP2 shards it under ZeRO too."""
    student_sharded = layout.strategy in ("fsdp", "zero3")
    sharded = student_sharded if teacher.sharded == "auto" else teacher.sharded
    offload = "all" if layout.offload == "all" else "none"
    if not sharded or (layout.devices, offload) == (1, "none"):
        return Layout("ddp", layout.devices, 1)
    return Layout("fsdp", layout.devices, layout.shard_devices if student_sharded else layout.devices, offload)


def with_teacher(
    memory: StateMemory, config: Config, student: Blueprint, element_size: int, layout: Layout
) -> StateMemory:
    """The student's memory and, where the task has one, its teacher's."""
    if (teacher := config.needs.teacher) is None:
        return memory
    blueprint, layout = teacher_blueprint(teacher, student), teacher_layout(teacher, layout)
    own = state_memory(blueprint, None, element_size, layout)
    # Its root stays gathered, for the head. Its blocks are gathered before each of the student's passes.
    root = element_size * _units(blueprint, blueprint.shapes, element_size)[ROOT] * (layout.strategy == "fsdp")
    return memory._replace(
        resident=memory.resident + own.resident + root,
        host=memory.host + own.host,
        between_passes=max(memory.between_passes, own.transient - root),
    )


def run_footprint(config: Config, blueprint: Blueprint, element_size: int, expert: int = 1) -> Footprint:
    split = config.parallel.sequence, expert > 1
    if (teacher := config.needs.teacher) is not None:
        return StudentFootprint(blueprint, teacher_blueprint(teacher, blueprint), element_size, *split)
    return Footprint(blueprint, element_size, config.needs.head == "logits", *split)


def activation_budget(free_bytes: float) -> float:
    least, most = RESERVE_BYTES
    return (1 - MARGIN_SHARE) * free_bytes - min(least + RESERVE_SHARE * free_bytes, most)


def largest_pass(config: Config, blueprint: Blueprint) -> PassSize:
    """As far as the config tells, taking half of the tokens to be pictures."""
    setting, sequence = config.batch.micro_tokens, config.parallel.sequence
    tokens = max(FAST_PASS_TOKENS * sequence if setting == "auto" else setting, config.data.max_length) // sequence
    vision = blueprint.architecture.vision
    return PassSize(tokens, 0 if vision is None else tokens // 2 * vision.merge**2)


def candidates(strategy: str, offload: str, shard_devices: int | None, devices: int, per_node: int) -> list[Layout]:
    """The layouts that the settings leave open, the one that communicates least first."""
    if strategy == "ddp":
        return [Layout("ddp", devices, 1)]
    if strategy != "auto":
        return [Layout(strategy, devices, shard_devices or devices, offload)]
    if offload == "optimizer":
        return [Layout(stage, devices, devices, offload) for stage in ("zero2", "zero3")]
    if shard_devices is not None:
        return [Layout("fsdp", devices, shard_devices, offload)]
    sizes = sorted({size for size in (per_node, devices) if size > 1 or offload == "all"})
    sharded = [Layout("fsdp", devices, size, offload) for size in sizes]
    return sharded if offload == "all" else [Layout("ddp", devices, 1), *sharded]


def choose_layout(
    config: Config, blueprint: Blueprint, options: list[Layout], element_size: int, device_bytes: float
) -> tuple[Layout, str]:
    """The first of `options` with room for a pass that recomputes no matmul, or else the roomiest; and why."""
    if len(options) == 1:
        return options[0], ""
    footprint = run_footprint(config, blueprint, element_size)
    activations = footprint.peak(largest_pass(config, blueprint), footprint.uniform(Recompute.CHEAP))
    states = {layout: run_memory(config, blueprint, element_size, layout) for layout in options}
    needs = {layout: state.device + state.above(activations) for layout, state in states.items()}
    fitting = [layout for layout in options if activations <= activation_budget(device_bytes - needs[layout])]
    choice = fitting[0] if fitting else min(options, key=needs.__getitem__)

    def gib(size: float) -> str:
        return f"{size / 2**30:.1f}"

    why = f"state {gib(needs[choice])} GiB and activations {gib(activations)} GiB, of {gib(device_bytes)} GiB a device"
    if choice != options[0]:
        why += f"; {options[0].strategy} would hold {gib(needs[options[0]])} GiB of state"
    return choice, why if fitting else f"{why}; this leaves the most room, and the rest must come from recomputation"


def _units(blueprint: Blueprint, names: Iterable[str], element_size: int | None = None) -> Counter[str]:
    """Elements by unit of sharding: each block, and the root with all the rest.

    With `element_size`, a quantised weight counts as the elements of that size which its bytes would fill.
    """
    sizes: Counter[str] = Counter()
    for name in names:
        in_block = name.startswith(("language.layers.", "visual.blocks."))
        size = math.prod(blueprint.shapes[name])
        if element_size is not None and name in blueprint.quantized:
            size = blueprint.quantized[name].nbytes // element_size
        sizes[".".join(name.split(".")[:3]) if in_block else ROOT] += size
    return sizes
