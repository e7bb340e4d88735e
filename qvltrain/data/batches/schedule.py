"""Which rows make each step, and how a step is divided over ranks and passes. Pure functions of their arguments."""

import bisect
import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from qvltrain.config.schema import BatchConfig
from qvltrain.errors import UserError

Item = TypeVar("Item")


@dataclass(frozen=True)
class PlannedStep:
    number: int  # from 1
    epoch: int  # from 0
    ends_epoch: bool
    rows: np.ndarray


class Schedule:
    """Knows nothing of ranks or `micro_tokens`, which is why they cannot change the result."""

    def __init__(self, row_tokens: np.ndarray, batch: BatchConfig, seed: int | None, drop_last: bool = False) -> None:
        """Without a seed the rows keep their order."""
        self.row_tokens, self.batch, self.seed, self.drop_last = row_tokens, batch, seed, drop_last
        self._steps_before = [0]
        self._current: tuple[int, np.ndarray, list[int]] | None = None

    def step(self, number: int) -> PlannedStep:
        epoch = self._epoch_of(number)
        order, cuts = self._epoch(epoch)
        within = number - self._steps_before[epoch]
        return PlannedStep(number, epoch, within == len(cuts) - 1, order[cuts[within - 1] : cuts[within]])

    def rows_met(self, steps: range) -> np.ndarray:
        """A mask of the rows in these steps, as far as they lie in their first two epochs."""
        met = np.zeros(len(self.row_tokens), bool)
        first = self._epoch_of(steps.start)
        for epoch in (first, first + 1):
            order, cuts = self._epoch(epoch)
            before = self._steps_before[epoch]
            start, stop = (cuts[np.clip(n - 1 - before, 0, len(cuts) - 1)] for n in (steps.start, steps.stop))
            met[order[start:stop]] = True
        return met

    def total_steps(self, max_steps: int, max_epochs: int) -> int:
        """Whichever limit comes first; -1 is none."""
        while len(self._steps_before) <= max_epochs and not 0 <= max_steps <= self._steps_before[-1]:
            self._count_next_epoch()
        by_epochs = self._steps_before[max_epochs] if 0 <= max_epochs < len(self._steps_before) else -1
        return min(limit for limit in (max_steps, by_epochs) if limit >= 0)

    def _epoch_of(self, number: int) -> int:
        while self._steps_before[-1] < number:
            self._count_next_epoch()
        return bisect.bisect_left(self._steps_before, number) - 1

    def _count_next_epoch(self) -> None:
        self._steps_before.append(self._steps_before[-1] + len(self._epoch(len(self._steps_before) - 1)[1]) - 1)

    def _epoch(self, epoch: int) -> tuple[np.ndarray, list[int]]:
        """The order of the rows, and where it is cut into steps."""
        if self._current is None or self._current[0] != epoch:
            count = len(self.row_tokens)
            # RandomState, because NumPy keeps its stream fixed across versions.
            order = (
                np.arange(count) if self.seed is None else np.random.RandomState([self.seed, epoch]).permutation(count)
            )
            self._current = epoch, order, self._cuts(order)
        return self._current[1:]

    def _cuts(self, order: np.ndarray) -> list[int]:
        if self.batch.rows is not None:
            cuts, short = [*range(0, len(order), self.batch.rows), len(order)], len(order) % self.batch.rows != 0
        else:
            assert self.batch.tokens is not None
            before, cuts = np.concatenate([[0], np.cumsum(self.row_tokens[order])]), [0]
            while cuts[-1] < len(order):
                fitting = int(np.searchsorted(before, before[cuts[-1]] + self.batch.tokens, side="right")) - 1
                cuts.append(max(fitting, cuts[-1] + 1))
            short = before[-1] - before[cuts[-2]] < self.batch.tokens
        if self.drop_last and short:
            cuts.pop()
        if len(cuts) < 2:
            raise UserError(f"data.drop_last: the {len(order)} rows do not fill one step; make batch smaller")
        return cuts


def balance(costs: Sequence[float], bins: int) -> list[list[int]]:
    """Item numbers per bin: the costliest item first, each to the bin with the least so far."""
    members: list[list[int]] = [[] for _ in range(bins)]
    loads = [(0.0, number) for number in range(bins)]
    for item in sorted(range(len(costs)), key=lambda item: -costs[item]):
        load, number = loads[0]
        members[number].append(item)
        heapq.heapreplace(loads, (load + costs[item], number))
    return members


def next_fit(items: Iterable[Item], length: Callable[[Item], int], capacity: int) -> Iterator[list[Item]]:
    """Packs in the items' order, so that they can be a stream. An item over the capacity has a pack to itself."""
    pack: list[Item] = []
    tokens = 0
    for item in items:
        size = length(item)
        if pack and tokens + size > capacity:
            yield pack
            pack, tokens = [], 0
        pack.append(item)
        tokens += size
    if pack:
        yield pack


def first_fit(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    """Item numbers per pack, the longest placed first. An item over the capacity has a pack to itself."""
    packs: list[list[int]] = []
    room: list[int] = []
    for item in sorted(range(len(lengths)), key=lambda item: -lengths[item]):
        number = next((number for number, free in enumerate(room) if free >= lengths[item]), len(packs))
        if number == len(packs):
            packs.append([])
            room.append(capacity)
        packs[number].append(item)
        room[number] -= lengths[item]
    return packs


def pack_ranks(lengths_by_rank: Sequence[Sequence[int]], capacity: int) -> list[list[list[int]]]:
    """Each rank's packs. All ranks get equally many, at least one; some may be empty."""
    tight = [first_fit(lengths, capacity) for lengths in lengths_by_rank]
    count = max(1, *map(len, tight))
    packs_by_rank = []
    for lengths, packs in zip(lengths_by_rank, tight):
        # Even packs leave no short, slow last pass, and need less memory.
        even = balance(lengths, count)
        fits = all(len(pack) == 1 or sum(lengths[item] for item in pack) <= capacity for pack in even)
        packs_by_rank.append(even if fits else packs + [[] for _ in range(count - len(packs))])
    return packs_by_rank
