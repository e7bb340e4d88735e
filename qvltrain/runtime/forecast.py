"""What a job will take, with each `auto` resolved. `fit`, `validate`, `plan` and `check` all choose by this."""

from dataclasses import dataclass

import numpy as np

from qvltrain.config import Config
from qvltrain.data.batches.collate import Collator
from qvltrain.data.batches.packs import (
    EXPANSION,
    consecutive_shares,
    group_numbers,
    in_stream,
    pack_shares,
    stream_tokens,
    useful_flops,
)
from qvltrain.data.batches.schedule import balance
from qvltrain.models.blueprint import Blueprint
from qvltrain.models.footprint import RecomputePlan
from qvltrain.models.inputs import PassSize
from qvltrain.models.layers.block import Recompute
from qvltrain.parallel.layout import plan_layout
from qvltrain.parallel.sizing import Layout, activation_budget, run_footprint, run_memory, state_memory, with_teacher
from qvltrain.runtime.job import Job
from qvltrain.runtime.memory import CUDA_CONTEXT_BYTES, PASS_TOKENS
from qvltrain.runtime.timing import Cluster, Pass, StepTime, StepTimer

# A smaller pass must promise to be this much faster.
NEAR_TIE = 1.02
# What comes and goes in a step has never measured less than this share of its estimate.
LEAST_SHARE = 0.9


@dataclass(frozen=True)
class Forecast:
    layout: Layout
    reason: str  # for the layout, where there was a choice
    sequence: int
    micro_tokens: int
    recompute: RecomputePlan  # of the largest pass
    largest_pass: PassSize
    fits: bool  # with the allocator's margin
    memory: dict[str, float]  # bytes on each GPU, by part
    host_bytes: float
    tokens: float  # in a step
    passes: float
    times: list[StepTime]  # of each surveyed step
    packs_are_tiled: bool  # Some pass of several sequences has to be, which a smaller one could avoid.

    @property
    def peak_bytes(self) -> float:
        return sum(self.memory.values())

    @property
    def resident_bytes(self) -> float:
        return self.memory["weights and optimiser"]

    @property
    def least_bytes(self) -> float:
        """A card with less is sure to run out."""
        return self.resident_bytes + LEAST_SHARE * (self.peak_bytes - self.resident_bytes)

    @property
    def step_seconds(self) -> float:
        return _mean([time.seconds for time in self.times])


def forecast(config: Config, blueprint: Blueprint, job: Job, cluster: Cluster, element_size: int) -> Forecast:
    layout, reason = plan_layout(config, blueprint, cluster.gpus, cluster.per_node, element_size, cluster.memory_bytes)

    def under(layout: Layout) -> Forecast:
        return _best_passes(_Forecaster(config, blueprint, job, cluster, element_size, layout, reason))

    plain = under(layout)
    # The forecast knows neither a CPU's memory and speed, nor what memory a rollout engine holds.
    uncertain = cluster.on_cpus or config.needs.generation
    if config.parallel.keep != "auto" or not (plain.fits and job.training) or uncertain:
        return plain
    keeping = dict.fromkeys(map(layout.keeping, ("weights", "gradients", "all")))
    options = [plain, *(under(other) for other in keeping if other != layout)]
    return min((option for option in options if option.fits), key=lambda option: option.step_seconds)


def _best_passes(forecaster: "_Forecaster") -> Forecast:
    config = forecaster.config
    if config.batch.micro_tokens != "auto":
        return forecaster.with_passes_of(config.batch.micro_tokens)
    options: list[Forecast] = []
    for tokens in PASS_TOKENS:
        options.append(newest := forecaster.with_passes_of(tokens * config.parallel.sequence))
        # Smaller passes can only gain by recomputing less.
        recomputes = config.model.recompute == "auto" and newest.recompute != forecaster.footprint.ladder[0]
        if newest.fits and not recomputes:
            break
    least = min(option.peak_bytes for option in options)
    options = [one for one in options if one.fits] or [one for one in options if one.peak_bytes <= NEAR_TIE * least]
    options = [one for one in options if not one.packs_are_tiled] or options
    fastest = min(option.step_seconds for option in options)
    return next(option for option in options if option.step_seconds <= NEAR_TIE * fastest)


class _Forecaster:
    def __init__(
        self, config: Config, blueprint: Blueprint, job: Job, cluster: Cluster, element: int, layout: Layout, why: str
    ) -> None:
        self.config, self.job, self.sequence = config, job, config.parallel.sequence
        self.layout, self.reason = layout, why
        if job.training:
            self.state = run_memory(config, blueprint, element, self.layout)
        else:
            weights = state_memory(blueprint, None, element, self.layout)
            self.state = with_teacher(weights, config, blueprint, element, self.layout)
        self.budget = activation_budget(cluster.memory_bytes - CUDA_CONTEXT_BYTES - self.state.device)
        self.footprint = run_footprint(config, blueprint, element, self.layout.expert)
        self.timer = StepTimer(config, blueprint, element, self.layout, cluster)
        self.width = Collator(None, sequence_size=self.sequence).slice_width
        self.shares = [self._shares(step, cluster.gpus // self.sequence) for step in job.steps]

    def with_passes_of(self, micro_tokens: int) -> Forecast:
        steps = [self._passes(step, shares, micro_tokens) for step, shares in zip(self.job.steps, self.shares)]
        every = [one for step in steps for rank in step for one in rank]
        every += self._passes(self.job.extremes, [np.arange(len(self.job.extremes))], 0)[0]
        largest = self.footprint.largest(one.size for one in every)
        plan, activations = self._plan(largest), max(map(self._peak, every))
        between_passes, state = self.state.above(activations), self.state
        memory = {
            "weights and optimiser": state.resident,
            "gathered and in flight": state.transient + between_passes,
            "activations": activations,
        }
        return Forecast(
            self.layout, self.reason, self.sequence, micro_tokens, plan, largest,
            activations + between_passes <= self.budget, memory, state.host + self.footprint.host_bytes(largest, plan),
            _mean([step["tokens"].sum() for step in self.job.steps]), _mean([len(step[0]) for step in steps]),
            list(map(self.timer.step, steps)),
            any(len(one.sequences) > 1 and max(one.plan.language) >= Recompute.TILED for one in every),
        )  # fmt: skip

    def _shares(self, step: np.ndarray, ranks: int) -> list[np.ndarray]:
        if self.job.sampled_groups:
            return consecutive_shares(step, self.timer.flop_counter, ranks)
        group = group_numbers(step)
        members = np.split(np.arange(len(step)), np.flatnonzero(np.diff(group)) + 1)
        costs = np.bincount(group, useful_flops(step, self.timer.flop_counter)).tolist()
        return [np.array([n for item in share for n in members[item]], np.int64) for share in balance(costs, ranks)]

    def _passes(self, step: np.ndarray, shares: list[np.ndarray], micro_tokens: int) -> list[list[Pass]]:
        ranks = []
        for share, packs in zip(shares, pack_shares(step, shares, micro_tokens)):
            # Short completions fill a pass with more copies of their prompts.
            most = min(EXPANSION * micro_tokens, int(step["tokens"][share].sum())) * self.job.sampled_groups
            ranks.append([self._pass(in_stream(step, pack), most) for pack in packs])
        return ranks

    def _pass(self, sequences: np.ndarray, least_expanded: int) -> Pass:
        """The patches as if they divided evenly over a sequence-parallel group."""
        tokens, whole = stream_tokens(sequences), int(sequences["tokens"].sum())
        width, patches = self.width(tokens), int(sequences["patches"].sum() - sequences["shared_patches"].sum())
        expanded = max(least_expanded, (whole - tokens + width * self.sequence) * (whole > tokens))
        size = PassSize(width, patches // self.sequence, expanded // self.sequence)
        return Pass(sequences, size, self._plan(size))

    def _plan(self, size: PassSize) -> RecomputePlan:
        return self.footprint.choose(self.config.model.recompute if self.job.training else "none", size, self.budget)

    def _peak(self, one: Pass) -> float:
        if not self.job.training:
            return self.footprint.forward_peak(one.size)
        return self.footprint.peak(one.size, one.plan, int(one.sequences["labels"].sum()))


def _mean(values: list[float]) -> float:
    return float(np.mean(values)) if values else 0.0
