"""Linear maps with all three products in FP8, scaled per tensor by torchao. Weights and outputs stay 16-bit."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torchao.float8.float8_ops import addmm_float8_unwrapped
from torchao.float8.float8_utils import amax_to_scale, to_fp8_saturated

from qvltrain_kernels.pointwise import compile_for_any_token_count


def quantise(dtype: torch.dtype, axis: int, *parts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The parts joined along an axis and cast: row-major, its transpose row-major, and the scale."""
    scale = amax_to_scale(torch.stack([part.abs().amax(dim=1).amax() for part in parts]).amax(), dtype)
    rows = torch.cat([to_fp8_saturated(part.float() * scale, dtype) for part in parts], axis)
    return rows, rows.t().contiguous(), scale


@functools.cache
def _quantiser(on_gpu: bool) -> Callable[..., tuple[Tensor, Tensor, Tensor]]:
    return compile_for_any_token_count(quantise) if on_gpu else quantise


def project_float8(x: Tensor, weights: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """x @ weight' for each weight. Every dimension must be a multiple of 16."""
    return _Project.apply(x, *weights)


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        cast = _quantiser(x.is_cuda)
        rows, columns, scale = cast(torch.float8_e4m3fn, 0, x)
        joined, _, weight_scale = cast(torch.float8_e4m3fn, 0, *weights)
        ctx.weights, ctx.sizes = weights, [len(weight) for weight in weights]
        ctx.save_for_backward(columns if any(ctx.needs_input_grad[1:]) else None, scale)
        return tuple(
            addmm_float8_unwrapped(rows, scale, weight.t(), weight_scale, x.dtype, use_fast_accum=True)
            for weight in joined.split(ctx.sizes)
        )

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x_columns, x_scale = ctx.saved_tensors
        cast, dtype = _quantiser(x_scale.is_cuda), grads[0].dtype
        rows, columns, scale = cast(torch.float8_e5m2, 1, *grads)
        _, weight_columns, weight_scale = cast(torch.float8_e4m3fn, 0, *ctx.weights)
        grad_x = addmm_float8_unwrapped(rows, scale, weight_columns.t(), weight_scale, dtype)
        if x_columns is None:
            return grad_x, *[None] * len(grads)
        return grad_x, *addmm_float8_unwrapped(columns, scale, x_columns.t(), x_scale, dtype).split(ctx.sizes)
