"""Attention within each segment of a flat token stream. Tensors are [tokens, heads, head_dim]."""

import itertools
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass
class Segments:
    """Consecutive runs of tokens that attend only within themselves. Lengths stay on the host."""

    lengths: list[int]
    tables: dict[tuple, Tensor] = field(default_factory=dict, repr=False, compare=False)

    @property
    def longest(self) -> int:
        return max(self.lengths)

    def followed_by(self, length: int) -> "Segments":
        """With one more segment, which sees no other."""
        return Segments([*self.lengths, length])

    def offsets(self, device: torch.device) -> Tensor:
        """int32 [segments + 1]"""
        return self._table(device)

    def blocks(self, device: torch.device, size: int, work: str) -> Tensor:
        """int32 [blocks, 4]: segment start, length, offset within it, and 0 but for `Branches`; in the order of work.

        A block's work is what lies "before" it in its segment, "after" it, or "all" of the segment. The cheapest
        blocks come last. Blocks of queries stay with their segment, so that they find its keys in the GPU's cache.
        For a "scan", the last column holds the segment's number.
        """
        return self._table(device, size, work)

    def host_table(self, size: int | None = None, work: str = "all") -> Tensor:
        """The blocks of this size; without one, the offsets."""
        starts = list(itertools.accumulate(self.lengths, initial=0))
        if size is None:
            return torch.tensor(starts, dtype=torch.int32)
        places = zip(starts, self.lengths, itertools.count() if work == "scan" else itertools.repeat(0))
        blocks = [(start, n, offset, number) for start, n, number in places for offset in range(0, n, size)]
        cost = (lambda b: b[1] - b[2]) if work == "after" else (lambda b: (b[1], b[0], b[2]))
        return torch.tensor(sorted(blocks, key=cost, reverse=True), dtype=torch.int32)

    def _table(self, device: torch.device, *kind: Any) -> Tensor:
        if (device, *kind) not in self.tables:
            self.tables[device, *kind] = self.host_table(*kind).to(device, non_blocking=True)
        return self.tables[device, *kind]


def attention_reference(query: Tensor, key: Tensor, value: Tensor, segments: Segments, causal: bool) -> Tensor:
    """PyTorch's SDPA on each run of equally long segments. It runs anywhere and builds no mask."""
    repeats = query.shape[1] // key.shape[1]
    if repeats > 1 and query.is_cuda:
        # The memory-efficient kernel, the only fused one on old cards and in float32, takes no grouped heads.
        key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
    runs = [(length, len(list(run))) for length, run in itertools.groupby(segments.lengths)]
    sizes = [length * count for length, count in runs]
    outputs = []
    for (length, count), *parts in zip(runs, query.split(sizes), key.split(sizes), value.split(sizes)):
        q, k, v = (part.unflatten(0, (count, length)).transpose(1, 2) for part in parts)
        output = F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=q.shape[1] != k.shape[1])
        outputs.append(output.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs)
