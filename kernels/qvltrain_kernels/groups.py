"""Picks, which are pairs of a token and an expert, and the moves between the tokens' order and the experts'.

Nothing here adds with atomics, so results repeat, and nothing waits for the device.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from qvltrain_kernels.dispatch import triton_runs_on

# A program of the matmul kernels takes so many rows of one expert.
TILE_ROWS = 128


def top_experts(probabilities: Tensor, count: int) -> Tensor:
    """Each token's likeliest, in falling order."""
    if probabilities.dtype != torch.float32 or not triton_runs_on(probabilities.device):
        return probabilities.topk(count).indices
    from qvltrain_kernels import groups_triton

    return groups_triton.top(probabilities.contiguous(), count)


class Rows(NamedTuple):
    """A matrix with a row for each pick, in the experts' order; or for each token, from which a kernel gathers."""

    values: Tensor
    of_tokens: bool = False


class Groups(NamedTuple):
    """Rows, one for each pick, sorted by expert."""

    order: Tensor  # The pick in each row. Token t has picks t k to t k + k - 1.
    places: Tensor  # [tokens, k]: the row of each pick
    ends: Tensor  # where each expert's rows end
    # Only where Triton runs:
    tiles: Tensor | None = None  # [at least the tiles, 3]: the expert, the first row, and where the expert's rows end
    first_tiles: Tensor | None = None  # of each expert, and then the number of tiles

    @classmethod
    def of(cls, picks: Tensor, experts: int) -> "Groups":
        """From each token's experts, [tokens, k]."""
        if triton_runs_on(picks.device):
            from qvltrain_kernels import groups_triton

            return cls(*groups_triton.sort(picks.contiguous(), experts, TILE_ROWS))
        ordered, order = picks.flatten().sort(stable=True)
        places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
        ends = torch.searchsorted(ordered, torch.arange(experts, device=order.device), right=True, out_int32=True)
        return cls(order, places.view(picks.shape), ends)

    def sizes(self) -> Tensor:
        return self.ends.diff(prepend=self.ends.new_zeros(1))

    def spread(self, x: Tensor) -> Tensor:
        """A copy of a token's row for each of its picks."""
        return _Move.apply(x, self, True)

    def collect(self, rows: Tensor) -> Tensor:
        """For each token, the sum of its picks' rows."""
        return _Move.apply(rows, self, False)


class _Move(torch.autograd.Function):
    """Each direction is the other's backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, groups: Groups, spreading: bool) -> Tensor:
        ctx.save_for_backward(*groups)
        ctx.spreading = spreading
        if spreading:
            return x.index_select(0, groups.order // groups.places.shape[1])
        if x.element_size() == 2 and triton_runs_on(x.device):
            from qvltrain_kernels import groups_triton

            return groups_triton.collect(x.contiguous(), groups.places, x.new_empty(len(groups.places), x.shape[1]))
        return x.index_select(0, groups.places.flatten()).unflatten(0, groups.places.shape).sum(1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Move.apply(grad, Groups(*ctx.saved_tensors), not ctx.spreading), None, None
