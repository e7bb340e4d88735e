"""The experts' SwiGLU MLPs with their adapters, as one autograd node on the kernels of `grouped_triton.py`.

No copy of a token is made for its picks, and of all that is wide only gate and up are kept for backward.
"""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from qvltrain_kernels.grouped_gradient_triton import weight_gradient
from qvltrain_kernels.grouped_triton import LowRank, matmul, swiglu_matmul, swiglu_matmul_backward
from qvltrain_kernels.groups import Groups, Rows
from qvltrain_kernels.groups_triton import collect
from qvltrain_kernels.linear import Projection


def run_experts(
    x: Tensor, groups: Groups, weights: Tensor, gate_up: Projection, down: Projection,
    recompute_input: Callable[[], Tensor] | None = None,
) -> Tensor:  # fmt: skip
    """For each token, the sum of its experts' outputs, each times its entry of `weights` [tokens, k]."""
    x, weights = x.contiguous(), weights.contiguous()
    inputs = x, weights, *(tensor for one in (gate_up, down) for tensor in (one.weight, one.lora_a, one.lora_b))
    keeps = torch.is_grad_enabled() and any(one is not None and one.requires_grad for one in inputs)
    with torch.set_grad_enabled(False):
        tokens = Rows(x, of_tokens=True)
        first = _low_rank(tokens, groups, gate_up)
        activations, factors = swiglu_matmul(tokens, groups, gate_up.weight, first, weights, keeps)
        second = _low_rank(Rows(activations), groups, down)
    kept = factors, first and first[0], second and second[0], *groups
    # As in `linear.py`, the last matmul comes after the node has saved its inputs, where a replay stops.
    output = _Experts.apply(kept, gate_up, down, recompute_input, *inputs)
    del kept, factors
    with torch.set_grad_enabled(False):
        collect(matmul(Rows(activations), groups, down.weight, True, second), groups.places, output)
    return output


def _low_rank(rows: Rows, groups: Groups, projection: Projection, backward: bool = False) -> LowRank:
    """The rows through one of the adapter's matrices and its scale, and the matrix that is still to come."""
    if projection.lora_a is None or projection.lora_b is None:
        return None
    first, second = (projection.lora_b, projection.lora_a) if backward else (projection.lora_a, projection.lora_b)
    return matmul(rows, groups, first, not backward, alpha=projection.lora_scale), second


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, kept: tuple[Tensor | None, ...], gate_up: Projection, down: Projection,
        recompute_input: Callable[[], Tensor] | None, x: Tensor, weights: Tensor, *parameters: Any,
    ) -> Tensor:  # fmt: skip
        needs_x = any(ctx.needs_input_grad[6:8])  # The weight or the lora_a of `gate_up` is trained.
        ctx.projections, ctx.recompute_input = (gate_up, down), recompute_input if needs_x else None
        ctx.save_for_backward(x if needs_x and recompute_input is None else None, weights, *kept)
        return torch.empty_like(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weights, factors, first, second, *fields = ctx.saved_tensors
        ctx.maybe_clear_saved_tensors()  # So that `factors` is freed before the widest rows are made.
        (gate_up, down), groups, grads = ctx.projections, Groups(*fields), Rows(grad.contiguous(), of_tokens=True)
        needs_x, _, needs_w1, needs_a1, needs_b1, needs_w2, needs_a2, needs_b2 = ctx.needs_input_grad[4:]

        def gradient(needed: bool, weight: Tensor, left: Rows, right: Any, transposed: bool = False) -> Tensor | None:
            return weight_gradient(weight, groups, left, right, transposed) if needed else None

        back = _low_rank(grads, groups, down, backward=True)
        grad_factors, grad_weights, activations = swiglu_matmul_backward(
            grads, groups, down.weight, back, weights, factors, activates=needs_w2 or needs_a2
        )
        of_down = (
            gradient(needs_w2, down.weight, grads, activations),
            gradient(needs_a2, down.lora_a, Rows(cast(Tensor, activations)), back and back[0], transposed=True),
            gradient(needs_b2, down.lora_b, grads, second),
        )
        del activations, factors

        if ctx.recompute_input is not None:
            x, ctx.recompute_input = ctx.recompute_input().contiguous(), None
        tokens, grads = Rows(x, of_tokens=True), Rows(grad_factors)
        back = _low_rank(grads, groups, gate_up, backward=True)
        of_gate_up = (
            gradient(needs_w1, gate_up.weight, tokens, grad_factors, transposed=True),
            gradient(needs_a1, gate_up.lora_a, tokens, back and back[0], transposed=True),
            gradient(needs_b1, gate_up.lora_b, grads, first),
        )
        del x, tokens
        grad_x = groups.collect(matmul(grads, groups, gate_up.weight, False, back)) if needs_x else None
        return None, None, None, None, grad_x, grad_weights, *of_gate_up, *of_down
