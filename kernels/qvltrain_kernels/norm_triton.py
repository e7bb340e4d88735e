"""RMS norm and layer norm, with the residual addition before them. A norm with a bias is a layer norm."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from qvltrain_kernels.accumulate import summed_gradient
from qvltrain_kernels.dispatch import multiprocessors, power_of_two

# Columns for each warp, and those that one multiprocessor holds at a time in backward; timed on an H200.
FORWARD_WARP_COLUMNS, BACKWARD_WARP_COLUMNS, RESIDENT_COLUMNS = 512, 256, 8192


@triton.jit
def _norm_forward(
    xs: tl.tensor, updates: tl.tensor, weight: tl.tensor, bias: tl.tensor, totals: tl.tensor, outputs: tl.tensor,
    statistics: tl.tensor, eps: float, OFFSET: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    index, mask = token * WIDTH + column, column < WIDTH
    x = tl.load(xs + index, mask, other=0.0)
    if updates is not None:
        # Rounded first, so that the norm of the stored sum, recomputed in backward, has the same bits.
        x = (x.to(tl.float32) + tl.load(updates + index, mask, other=0.0).to(tl.float32)).to(x.dtype)
        tl.store(totals + index, x, mask)
    x = x.to(tl.float32)
    if bias is not None:
        mean = tl.sum(x) / WIDTH
        tl.store(statistics + 2 * token + 1, mean)
        x = tl.where(mask, x - mean, 0.0)
    scale = tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
    tl.store(statistics + 2 * token, scale)
    output = x * scale * (OFFSET + tl.load(weight + column, mask).to(tl.float32))
    if bias is not None:
        output += tl.load(bias + column, mask).to(tl.float32)
    tl.store(outputs + index, output, mask)


@triton.jit(do_not_specialize=["tokens"])
def _norm_backward(
    grads: tl.tensor, total_grads: tl.tensor, xs: tl.tensor, weight: tl.tensor, statistics: tl.tensor,
    x_grads: tl.tensor, partial_sums: tl.tensor, tokens: int,
    CENTRED: tl.constexpr, OFFSET: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes every n-th token, and writes its share of the weight's and the bias's gradient once."""
    column = tl.arange(0, BLOCK)
    mask = column < WIDTH
    gain = OFFSET + tl.load(weight + column, mask, other=0.0).to(tl.float32)
    weight_sum, bias_sum = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for token in range(tl.program_id(0), tokens, tl.num_programs(0)):
        index = tl.cast(token, tl.int64) * WIDTH + column
        grad, x = tl.load(grads + index, mask, other=0.0), tl.load(xs + index, mask, other=0.0)
        passed = 0.0 if total_grads is None else tl.load(total_grads + index, mask)
        grad, x, scale = grad.to(tl.float32), x.to(tl.float32), tl.load(statistics + 2 * token)
        if CENTRED:
            x -= tl.load(statistics + 2 * token + 1)
        x *= scale
        weight_sum, bias_sum = weight_sum + grad * x, bias_sum + grad
        grad *= gain
        x_grad = grad - x * (tl.sum(grad * x) / WIDTH)
        if CENTRED:
            x_grad -= tl.sum(grad) / WIDTH
        tl.store(x_grads + index, x_grad * scale + passed, mask)
    if partial_sums is not None:
        partial = partial_sums + tl.program_id(0) * WIDTH + column
        tl.store(partial, weight_sum, mask)
        if CENTRED:
            tl.store(partial + tl.num_programs(0) * WIDTH, bias_sum, mask)


def _warps(block: int, columns_each: int) -> int:
    return min(16, max(1, block // columns_each))


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, update: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float, offset: float
    ) -> tuple[Tensor | None, Tensor]:
        (tokens, width), output = x.shape, torch.empty_like(x)
        total = None if update is None else torch.empty_like(x)
        statistics, block = x.new_empty(tokens, 2, dtype=torch.float32), power_of_two(width)
        _norm_forward[(tokens,)](
            x, update, weight, bias, total, output, statistics, eps, offset, width, block,
            num_warps=_warps(block, FORWARD_WARP_COLUMNS),
        )  # fmt: skip
        ctx.save_for_backward(x if total is None else total, statistics)
        ctx.set_materialize_grads(False)
        # The parameters themselves, as in `linear.py`.
        ctx.parameters, ctx.offset, ctx.block = (weight, bias), offset, block
        return total, output

    @staticmethod
    def backward(ctx: Any, total_grad: Tensor | None, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        (x, statistics), (weight, bias) = ctx.saved_tensors, ctx.parameters
        (tokens, width), needed, x_grad = x.shape, ctx.needs_input_grad, torch.empty_like(x)
        programs = min(tokens, multiprocessors(x.device) * min(16, max(1, RESIDENT_COLUMNS // ctx.block)))
        partials: Any = x.new_empty(2, programs, width, dtype=torch.float32) if any(needed[2:]) else None
        _norm_backward[(programs,)](
            torch.zeros_like(x) if grad is None else grad.contiguous(),
            None if total_grad is None else total_grad.contiguous(),
            x, weight, statistics, x_grad, partials, tokens, bias is not None, ctx.offset, width, ctx.block,
            num_warps=_warps(ctx.block, BACKWARD_WARP_COLUMNS),
        )  # fmt: skip
        weight_grad = summed_gradient(weight, partials[0]) if needed[2] else None
        bias_grad = summed_gradient(bias, partials[1]) if needed[3] else None
        return x_grad, x_grad if needed[1] else None, weight_grad, bias_grad, None, None


def add_layer_norm(x: Tensor, update: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    return _Norm.apply(x.contiguous(), update.contiguous(), weight, bias, eps, 0.0)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    return _Norm.apply(x.contiguous(), None, weight, bias, eps, 0.0)[1]


def add_rms_norm(x: Tensor, update: Tensor, weight: Tensor, eps: float, offset: float = 0.0) -> tuple[Tensor, Tensor]:
    return _Norm.apply(x.contiguous(), update.contiguous(), weight, None, eps, offset)


def rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float = 0.0) -> Tensor:
    return _Norm.apply(x.contiguous(), None, weight, None, eps, offset)[1]
