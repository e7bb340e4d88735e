"""The layout of a stream that holds shared prefixes once, for causal attention."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from qvltrain_kernels.attention import Segments


@dataclass
class Branches(Segments):
    """A forest of segments, in depth-first order. A segment also attends to all tokens of its ancestors."""

    parents: list[int | None] = field(default_factory=list)

    @classmethod
    def of(cls, lengths: Sequence[int], shared: Sequence[int]) -> "Branches":
        """For sequences that each leave out their first `shared` tokens, which the one before has too."""
        starts = list(itertools.accumulate((length - prefix for length, prefix in zip(lengths, shared)), initial=0))
        prefix_ends = {}  # in the stream, by the sequence's start; 0 without a prefix
        for number, prefix in enumerate(shared):
            owner = number
            while prefix and shared[owner] >= prefix:
                owner -= 1
            prefix_ends[starts[number]] = prefix and starts[owner] + prefix - shared[owner]
        spans = list(itertools.pairwise(sorted({*starts, *prefix_ends.values()})))
        by_end = {end: number for number, (_, end) in enumerate(spans)}
        parents = [by_end.get(prefix_ends.get(start, start)) for start, _ in spans]
        return cls([end - start for start, end in spans], parents=parents)

    def followed_by(self, length: int) -> "Branches":
        return Branches([*self.lengths, length], parents=[*self.parents, None])

    def host_table(self, size: int | None = None, work: str = "all") -> Tensor:
        """Its last column holds links.

        For work "before" a block, a link is one more than a row of the segment's parent, or 0 for a root. For work
        "after" it, a link counts the tokens of the segment's descendants, which follow it in the stream.
        """
        assert size is not None and work != "all", "only causal attention over blocks can follow branches"
        above, below = self._relatives()
        blocks = [(number, offset) for number, n in enumerate(self.lengths) for offset in range(0, n, size)]
        if work == "before":
            roots = list(itertools.accumulate((0 if above[n] else n for n in range(len(above))), max))
            trees = [(self.lengths[root] + below[root], root) for root in roots]
            blocks.sort(key=lambda block: (trees[block[0]], above[block[0]] + block[1]), reverse=True)
            rows = {number: row for row, (number, _) in enumerate(blocks, 1)}
            links = [0 if parent is None else rows[parent] for parent in self.parents]
        else:
            blocks.sort(key=lambda block: self.lengths[block[0]] - block[1] + below[block[0]], reverse=True)
            links = below
        starts = list(itertools.accumulate(self.lengths, initial=0))
        return torch.tensor([(starts[n], self.lengths[n], offset, links[n]) for n, offset in blocks], dtype=torch.int32)

    def _relatives(self) -> tuple[list[int], list[int]]:
        """For each segment, the tokens of its ancestors and those of its descendants."""
        above, below = [0] * len(self.lengths), [0] * len(self.lengths)
        children = [(number, parent) for number, parent in enumerate(self.parents) if parent is not None]
        for number, parent in children:
            above[number] = above[parent] + self.lengths[parent]
        for number, parent in reversed(children):
            below[parent] += below[number] + self.lengths[number]
        return above, below
