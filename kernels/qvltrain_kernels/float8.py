"""Linear maps with all three products in FP8, scaled per tensor by torchao. Weights and outputs stay 16-bit."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torchao.float8.float8_ops import addmm_float8_unwrapped
from torchao.float8.float8_utils import amax_to_scale, to_fp8_saturated

from qvltrain_kernels.accumulate import add_term_
from qvltrain_kernels.pointwise import compile_for_any_token_count


def _quantise_blocks(dtype: torch.dtype, axis: int, rows: bool, columns: bool, *blocks: Tensor) -> tuple[Any, ...]:
    parts = [block.flatten(0, 1) for block in blocks]
    scale = amax_to_scale(torch.stack([part.abs().amax(dim=1).amax() for part in parts]).amax(), dtype)
    cast = [to_fp8_saturated(part.float() * scale, dtype) for part in parts]
    transposed = torch.cat([part.t().contiguous() for part in cast], 1 - axis) if columns else None
    return torch.cat(cast, axis) if rows else None, transposed, scale


@functools.cache
def _quantiser(on_gpu: bool) -> Callable[..., tuple[Any, ...]]:
    return compile_for_any_token_count(_quantise_blocks) if on_gpu else _quantise_blocks


def _quantise(parts: Sequence[Tensor], dtype: torch.dtype, axis: int, rows: bool, columns: bool) -> tuple[Any, ...]:
    """The parts joined along an axis and cast: row-major and its transpose row-major, if asked for; and the scale."""
    # In blocks of 16 rows, so that the compiler knows the transpose's rows to be aligned for any token count.
    blocks = [part.unflatten(0, (-1, 16)) for part in parts]
    return _quantiser(parts[0].is_cuda)(dtype, axis, rows, columns, *blocks)


def project_float8(x: Tensor, weights: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """x @ weight' for each weight. Every dimension must be a multiple of 16."""
    return _Project.apply(x, *weights)


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        rows, columns, scale = _quantise([x], torch.float8_e4m3fn, 0, True, any(ctx.needs_input_grad[1:]))
        joined, _, weight_scale = _quantise(weights, torch.float8_e4m3fn, 0, True, False)
        ctx.weights, ctx.sizes = weights, [len(weight) for weight in weights]
        ctx.save_for_backward(columns, scale)
        return tuple(
            addmm_float8_unwrapped(rows, scale, weight.t(), weight_scale, x.dtype, use_fast_accum=True)
            for weight in joined.split(ctx.sizes)
        )

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x_columns, x_scale = ctx.saved_tensors
        dtype = grads[0].dtype
        rows, columns, scale = _quantise(grads, torch.float8_e5m2, 1, True, x_columns is not None)
        _, weight_columns, weight_scale = _quantise(ctx.weights, torch.float8_e4m3fn, 0, False, True)
        grad_x = addmm_float8_unwrapped(rows, scale, weight_columns.t(), weight_scale, dtype)
        if x_columns is None:
            return grad_x, *[None] * len(grads)
        products = addmm_float8_unwrapped(columns, scale, x_columns.t(), x_scale, dtype).split(ctx.sizes)
        if not hasattr(ctx.weights[0], "main_grad"):
            return grad_x, *products
        for weight, product in zip(ctx.weights, products):
            add_term_(weight, product)
        return grad_x, *[None] * len(grads)
