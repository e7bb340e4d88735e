"""The activation memory of one training pass, and the least recomputation that fits a budget."""

import bisect
import functools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from qvltrain.models.block_bytes import ForwardBytes, Working, kept_by_level
from qvltrain.models.blueprint import Blueprint
from qvltrain.models.inputs import PassSize
from qvltrain.models.layers.block import Block, Recompute, blocks_of
from qvltrain.models.layers.sublayer import Backward
from qvltrain_kernels.cross_entropy import chunk_tokens

Levels = tuple[Recompute, ...]


@dataclass(frozen=True)
class RecomputePlan:
    """One level for each block. A tower that has no backward pass has no entries."""

    language: Levels
    vision: Levels

    def __str__(self) -> str:
        def tower(levels: Levels) -> str:
            counts = Counter(level.name.lower() for level in levels)
            if len(counts) == 1:
                return next(iter(counts))
            return ", ".join(f"{name} in {count} of {len(levels)} blocks" for name, count in counts.items())

        return f"language {tower(self.language)}; vision {tower(self.vision) or 'has no backward pass'}"


class _Stack:
    """A tower's blocks, of which those before the first gradient keep nothing."""

    def __init__(self, blocks: list[Block], hidden: int, backwards: list[Backward | None]) -> None:
        self.blocks = [
            backward and (kept_by_level(block, hidden, backward), Working.backward(block, hidden, backward))
            for block, backward in zip(blocks, backwards)
        ]
        self._known: dict[Levels, tuple[float, float, dict[tuple[Working, bool], float]]] = {}

    def kept(self, levels: Levels) -> float:
        return self._summary(levels)[0]

    def on_host(self, levels: Levels) -> float:
        return self._summary(levels)[1]

    def peak(self, levels: Levels, tokens: int, expanded: int = 0) -> float:
        peaks = self._summary(levels)[2].items()
        return max((tokens * below + one.peak(tokens, tiled, expanded) for (one, tiled), below in peaks), default=0)

    def _summary(self, levels: Levels) -> tuple[float, float, dict[tuple[Working, bool], float]]:
        """Kept on the device; on the host; and for each way that a block works, the most that is kept below it."""
        if levels not in self._known:
            kept, on_host, below = 0.0, 0.0, {}
            for (kept_at, working), level in ((block, level) for block, level in zip(self.blocks, levels) if block):
                below[working, level >= Recompute.TILED] = kept
                if level == Recompute.OFFLOAD:
                    # One of the inputs is always on the device, or on its way.
                    kept += working.stream * (not on_host)
                    on_host += working.stream
                kept += kept_at[level]
            self._known[levels] = kept, on_host, below
        return self._known[levels]


class Footprint:
    """Counts what the fused GPU path keeps for backward, and its largest temporaries."""

    def __init__(
        self, blueprint: Blueprint, element_size: int, uses_logits: bool = True, sequence_size: int = 1,
        expert_parallel: bool = False,
    ) -> None:  # fmt: skip
        model, trained, adapter = blueprint.skeleton, blueprint.counts(trained_only=True), blueprint.adapter
        self.text, self.element_size, self.uses_logits = model.architecture.text, element_size, uses_logits
        self.forward = ForwardBytes(model, element_size)
        trains = {id(model.get_parameter(name)) for name in blueprint.trained}
        self.head_trains = id(model.head_weight) in trains
        self.embedding_trains = id(model.language.embed_tokens.weight) in trains
        # New tokens' rows are set into a copy of the head.
        self.head_copy = element_size * model.head_weight.numel() * hasattr(model.head_weight, "trained_rows")
        dropout = adapter is not None and adapter.dropout > 0

        def stack(blocks: list[Block], hidden: int, reached: bool, sequence_parallel: bool) -> _Stack:
            backwards: list[Backward | None] = []
            for block in blocks:
                own = any(id(value) in trains for value in block.parameters())
                reached |= own
                backward = Backward(own, adapter is not None, dropout and own, False, sequence_parallel, element_size)
                backwards.append(backward._replace(expert_parallel=expert_parallel) if reached else None)
            return _Stack(blocks, hidden, backwards)

        features_train = trained["vision"] + trained["aligner"] > 0
        below_blocks = features_train or any(id(value) in trains for value in model.language.embed_tokens.parameters())
        self.language = stack(blocks_of(model.language), self.text.hidden, below_blocks, sequence_size > 1)
        self.vision, self.outside_vision_blocks = _Stack([], 0, []), 0.0
        if model.visual is not None and (shape := model.architecture.vision) is not None and features_train:
            self.outside_vision_blocks = element_size * model.visual.kept_outside_blocks() + self.forward.features
            if trained["vision"]:
                self.vision = stack(blocks_of(model.visual), shape.hidden, False, False)

    def uniform(self, level: Recompute) -> RecomputePlan:
        return RecomputePlan((level,) * len(self.language.blocks), (level,) * len(self.vision.blocks))

    @functools.cached_property
    def ladder(self) -> list[RecomputePlan]:
        """Plans in order of cost. Early blocks go first: by their backward, the later ones have freed their memory."""
        plans = [self.uniform(Recompute.NONE)]
        towers = list(plans[0].language), list(plans[0].vision)
        for level in list(Recompute)[1:]:
            for levels in reversed(towers):
                for layer in range(len(levels)):
                    levels[layer] = level
                    plans.append(RecomputePlan(tuple(towers[0]), tuple(towers[1])))
        return plans

    def largest(self, sizes: Iterable[PassSize]) -> PassSize:
        return max(sizes, key=lambda size: self.peak(size, self.ladder[0]), default=PassSize(0, 0))

    def choose(self, setting: str, size: PassSize, budget: float) -> RecomputePlan:
        """As `model.recompute` says. With `auto`, the cheapest plan that fits, or else the most frugal."""
        if setting != "auto":
            return self.uniform(Recompute[setting.upper()])
        if self.peak(size, self.ladder[0]) <= budget:
            return self.ladder[0]
        rung = bisect.bisect_left(self.ladder, True, key=lambda plan: self.peak(size, plan) <= budget)
        return self.ladder[min(rung, len(self.ladder) - 1)]

    def peak(self, size: PassSize, plan: RecomputePlan, targets: int | None = None) -> float:
        """Bytes, beyond weights, gradients and optimiser state. By default every token may be a target."""
        tokens, patches, expanded = size
        at_head = tokens * self.language.kept(plan.language) + self._head(
            tokens, tokens if targets is None else targets
        )
        embedding = self.text.vocabulary * self.text.hidden * self.element_size * self.embedding_trains
        decoder = max(self.language.peak(plan.language, tokens, expanded), at_head, embedding)
        both = max(self.vision.peak(plan.vision, patches), patches * self.vision.kept(plan.vision) + decoder)
        backward = patches * (self.forward.pixels + self.outside_vision_blocks) + both
        return max(backward, self.forward.peak(size, plan.language[-1] >= Recompute.TILED))

    def forward_peak(self, size: PassSize) -> float:
        """The same of a pass without gradients."""
        return max(self.forward.peak(size), self._logits(size.tokens, False) + self.head_copy)

    def host_bytes(self, size: PassSize, plan: RecomputePlan) -> float:
        return size.tokens * self.language.on_host(plan.language) + size.patches * self.vision.on_host(plan.vision)

    def _head(self, tokens: int, targets: int) -> float:
        """The last block's output and its norm, with a gradient; the targets' states, with theirs; and the logits."""
        text, targets = self.text, min(tokens, targets)
        states = (3 * tokens + 2 * targets * self.uses_logits) * text.hidden * self.element_size
        gradient = 4 * text.vocabulary * text.hidden * (self.head_trains and self.uses_logits)
        return states + self._logits(targets, self.head_trains) + gradient + self.head_copy

    def _logits(self, targets: int, head_trains: bool) -> float:
        chunk = chunk_tokens(self.text.vocabulary, self.element_size, True, head_trains)
        return min(targets, chunk) * self.text.vocabulary * self.element_size * self.uses_logits
