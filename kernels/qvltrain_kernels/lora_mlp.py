"""A frozen SwiGLU MLP with an adapter on each of its three matmuls, as one autograd node.

An adapter's thin matmuls cost what it takes to read or write their wide side. Here those that face the activation run
inside SwiGLU's kernels, and the activation is not kept for backward.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qvltrain_kernels.accumulate import summed_gradient
from qvltrain_kernels.linear import Projection, input_gradient, weight_gradient
from qvltrain_kernels.nf4 import dense

# The kernels write a partial sum for each rank and each block of so many columns.
COLUMNS, LARGEST_RANK = 128, 32


def lora_mlp(x: Tensor, projections: Sequence[Any], recompute_input: Callable[[], Tensor] | None = None) -> Tensor:
    """`projections` are gate, up and down, with adapters of one rank and scale. The rest is as in `project`."""
    from qvltrain_kernels.lora_mlp_triton import Adapters, activate

    gate, up, down = projections
    adapters = Adapters(gate.lora_b, up.lora_b, down.lora_a, down.lora_scale)
    with torch.no_grad():
        inputs = (
            F.linear(x, dense(gate.weight)),
            F.linear(x, dense(up.weight)),
            F.linear(x, torch.cat([gate.lora_a, up.lora_a])),
        )
        activated, down_low = activate(*inputs, adapters)
    matrices = gate.lora_a, up.lora_a, down.lora_b, *adapters[:3]
    output = _LoraMLP.apply(x, (*inputs, down_low), projections, adapters, recompute_input, *matrices)
    # After the node has saved its inputs, where the replay of a surrounding checkpoint stops.
    with torch.no_grad():
        del inputs
        torch.addmm(output, down_low, down.lora_b.t(), beta=0, alpha=down.lora_scale, out=output)
        torch.addmm(output, activated, dense(down.weight).t(), out=output)
    return output


class _LoraMLP(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        kept: tuple[Tensor, ...],
        projections: Sequence[Projection],
        adapters: Any,
        recompute_input: Callable[[], Tensor] | None,
        *matrices: Tensor,
    ) -> Tensor:
        # The parameters themselves, as in `linear.py`.
        ctx.projections, ctx.adapters, ctx.recompute_input = projections, adapters, recompute_input
        ctx.save_for_backward(x if recompute_input is None else None, *kept)
        return torch.empty_like(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        from qvltrain_kernels.lora_mlp_triton import gradients

        x, gates, ups, lows, down_low = ctx.saved_tensors
        (gate, up, down), needed = ctx.projections, ctx.needs_input_grad[5:]
        down_low_grad = (grad @ down.lora_b).mul_(down.lora_scale)
        of_down_b = weight_gradient(down.lora_b, grad, down_low, down.lora_scale) if needed[2] else None
        joined, low_grad, terms = gradients(grad @ dense(down.weight), down_low_grad, gates, ups, lows, ctx.adapters)
        summed = [summed_gradient(m, t) if wanted else None for m, t, wanted in zip(ctx.adapters, terms, needed[3:])]
        if x is None:
            x, ctx.recompute_input = ctx.recompute_input(), None
        of_a, grad_x = (low_grad.t() @ x).chunk(2), None
        del x
        if ctx.needs_input_grad[0]:
            through_adapters = low_grad @ torch.cat([gate.lora_a, up.lora_a])
            grad_x = input_gradient(joined.chunk(2, dim=1), [gate.weight, up.weight], through_adapters)
        return grad_x, None, None, None, None, *of_a, of_down_b, *summed
