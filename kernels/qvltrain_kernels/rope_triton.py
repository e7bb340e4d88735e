"""Chunked RoPE. A program takes a fixed tile of tokens and heads, so a larger input only means more programs."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from qvltrain_kernels.accumulate import summed_gradient
from qvltrain_kernels.dispatch import power_of_two

TILE_TOKENS = tl.constexpr(1)
TILE_HEADS = tl.constexpr(8)
BACKWARD_TILES, BACKWARD_STAGES = tl.constexpr(16), tl.constexpr(1)
WARPS = 1


@triton.jit
def _tile(
    token_tile: tl.tensor, tokens: int, HEADS: tl.constexpr, HALF: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tuple:
    """This program's token numbers, offsets within a token, columns and mask, each broadcastable to the tile."""
    # int64, so that offsets past 2^31 elements do not wrap.
    token = token_tile.to(tl.int64) * TILE_TOKENS + tl.arange(0, TILE_TOKENS)[:, None, None]
    head = tl.program_id(0) % tl.cdiv(HEADS, TILE_HEADS) * TILE_HEADS + tl.arange(0, TILE_HEADS)[None, :, None]
    column = tl.arange(0, COLUMNS)[None, None, :]
    return token, head * (2 * HALF) + column, column, (token < tokens) & (head < HEADS) & (column < HALF)


@triton.jit
def _load_halves(pointer: tl.tensor, mask: tl.tensor, HALF: tl.constexpr) -> tl.tuple:
    return tl.load(pointer, mask, other=0.0).to(tl.float32), tl.load(pointer + HALF, mask, other=0.0).to(tl.float32)


@triton.jit
def _load_angles(
    cos: tl.tensor, sin: tl.tensor, token: tl.tensor, column: tl.tensor, tokens: int, HALF: tl.constexpr
) -> tl.tuple:
    offset, mask = token * HALF + column, (token < tokens) & (column < HALF)
    return tl.load(cos + offset, mask, other=0.0), tl.load(sin + offset, mask, other=0.0)


@triton.jit
def _head_mean(values: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    return tl.sum(values, axis=2, keep_dims=True) / (2 * HALF)


@triton.jit(do_not_specialize=["tokens"])
def _rotate(
    x: tl.tensor, out: tl.tensor, cos: tl.tensor, sin: tl.tensor, weight: tl.tensor,
    x_stride: int, out_stride: int, tokens: int, eps: float,
    HEADS: tl.constexpr, HALF: tl.constexpr, COLUMNS: tl.constexpr, SIGN: tl.constexpr,
) -> None:  # fmt: skip
    token, inner, column, mask = _tile(tl.program_id(0) // tl.cdiv(HEADS, TILE_HEADS), tokens, HEADS, HALF, COLUMNS)
    first, second = _load_halves(x + token * x_stride + inner, mask, HALF)
    if weight is not None:
        first_weight, second_weight = _load_halves(weight + column, column < HALF, HALF)
        scale = tl.rsqrt(_head_mean(first * first + second * second, HALF) + eps)
        first, second = first * scale * first_weight, second * scale * second_weight
    if cos is not None:
        c, s = _load_angles(cos, sin, token, column, tokens, HALF)
        first, second = first * c - second * (SIGN * s), second * c + first * (SIGN * s)
    tl.store(out + token * out_stride + inner, first, mask)
    tl.store(out + token * out_stride + inner + HALF, second, mask)


@triton.jit(do_not_specialize=["tokens"])
def _rotate_normed_backward(
    grad: tl.tensor, x: tl.tensor, grad_x: tl.tensor, partial_weight_grads: tl.tensor,
    cos: tl.tensor, sin: tl.tensor, weight: tl.tensor, grad_stride: int, x_stride: int, out_stride: int,
    tokens: int, eps: float, HEADS: tl.constexpr, HALF: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    # Summing the weight's gradient across threads is slow, so a program takes several tiles and sums once.
    first_sum = tl.zeros([TILE_TOKENS, TILE_HEADS, COLUMNS], tl.float32)
    second_sum = tl.zeros_like(first_sum)
    for turn in tl.range(BACKWARD_TILES, num_stages=BACKWARD_STAGES):
        token_tile = tl.program_id(0) // tl.cdiv(HEADS, TILE_HEADS) * BACKWARD_TILES + turn
        token, inner, column, mask = _tile(token_tile, tokens, HEADS, HALF, COLUMNS)
        first_grad, second_grad = _load_halves(grad + token * grad_stride + inner, mask, HALF)
        first, second = _load_halves(x + token * x_stride + inner, mask, HALF)
        c, s = _load_angles(cos, sin, token, column, tokens, HALF)
        first_grad, second_grad = first_grad * c + second_grad * s, second_grad * c - first_grad * s

        scale = tl.rsqrt(_head_mean(first * first + second * second, HALF) + eps)
        first, second = first * scale, second * scale
        first_sum, second_sum = first_sum + first_grad * first, second_sum + second_grad * second
        first_weight, second_weight = _load_halves(weight + column, column < HALF, HALF)
        first_grad, second_grad = first_grad * first_weight, second_grad * second_weight
        along = _head_mean(first_grad * first + second_grad * second, HALF)
        out = grad_x + token * out_stride + inner
        tl.store(out, (first_grad - first * along) * scale, mask)
        tl.store(out + HALF, (second_grad - second * along) * scale, mask)
    if partial_weight_grads is not None:
        # A row for each column of the weight, as PyTorch sums along rows several times faster.
        flat, programs = tl.arange(0, COLUMNS), tl.num_programs(0).to(tl.int64)
        partial = partial_weight_grads + flat * programs + tl.program_id(0)
        tl.store(partial, tl.sum(tl.reshape(first_sum, [TILE_TOKENS * TILE_HEADS, COLUMNS]), 0), flat < HALF)
        partial += HALF * programs
        tl.store(partial, tl.sum(tl.reshape(second_sum, [TILE_TOKENS * TILE_HEADS, COLUMNS]), 0), flat < HALF)


def _programs(x: Tensor, tiles_each: int = 1) -> int:
    return math.ceil(x.shape[0] / (TILE_TOKENS.value * tiles_each)) * math.ceil(x.shape[1] / TILE_HEADS.value)


def dense_heads(x: Tensor) -> Tensor:
    """The kernels take any distance between tokens, but no gaps within one."""
    return x if x.stride()[1:] == (x.shape[2], 1) else x.contiguous()


def rotate(
    x: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    *,
    norm_weight: Tensor | None = None,
    eps: float = 0.0,
    inverse: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Without angles this is a strided copy."""
    x = dense_heads(x)
    tokens, heads, head_dim = x.shape
    out = x.new_empty(x.shape) if out is None else out
    _rotate[(_programs(x),)](
        x, out, cos, sin, norm_weight, x.stride(0), out.stride(0), tokens, eps,
        heads, head_dim // 2, power_of_two(head_dim // 2), -1.0 if inverse else 1.0, num_warps=WARPS,
    )  # fmt: skip
    return out


def rotate_backward(
    grad: Tensor,
    x: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    norm_weight: Tensor | None,
    eps: float,
    out: Tensor,
    weight_needs_grad: bool,
) -> Tensor | None:
    """Writes the gradient of x into `out`, and returns that of a trained norm. Without a norm, x is not needed."""
    if x is None or norm_weight is None:
        rotate(grad, cos, sin, inverse=True, out=out)
        return None
    grad, x = dense_heads(grad), dense_heads(x)
    tokens, heads, head_dim = x.shape
    programs = _programs(x, BACKWARD_TILES.value)
    partials = x.new_empty(head_dim, programs, dtype=torch.float32) if weight_needs_grad else None
    _rotate_normed_backward[(programs,)](
        grad, x, out, partials, cos, sin, norm_weight, grad.stride(0), x.stride(0), out.stride(0), tokens, eps,
        heads, head_dim // 2, power_of_two(head_dim // 2), num_warps=WARPS,
    )  # fmt: skip
    return None if partials is None else summed_gradient(norm_weight, partials, 1)
