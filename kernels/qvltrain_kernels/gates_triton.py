"""The kernels of `gates.py`. They see a row for each head of each token, and take a tile of rows at a time."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from qvltrain_kernels.accumulate import summed_gradient
from qvltrain_kernels.dispatch import power_of_two

TILE = tl.constexpr(1024)
# Summing a weight's gradient across threads is slow, so a program takes several tiles and sums once.
BACKWARD_TILES = tl.constexpr(16)


@triton.jit
def _tile(number: tl.tensor, rows: int, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    """Its rows, its columns, and which exist."""
    row = number.to(tl.int64) * (TILE // BLOCK) + tl.arange(0, TILE // BLOCK)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    return row, column, (row < rows) & (column < WIDTH)


@triton.jit
def _load(pointer: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointer, mask, other=0.0).to(tl.float32)


@triton.jit
def _mean(x: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.sum(x, 1, keep_dims=True) / WIDTH


@triton.jit
def _store_terms(terms: tl.tensor, sums: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    # A row for each column of the weight, as PyTorch sums along rows several times faster.
    column = tl.arange(0, BLOCK).to(tl.int64)
    tl.store(terms + column * tl.num_programs(0) + tl.program_id(0), tl.sum(sums, 0), column < WIDTH)


@triton.jit(do_not_specialize=["rows"])
def _gate(
    xs: tl.tensor, gates: tl.tensor, weight: tl.tensor, outputs: tl.tensor, gate_stride: int, rows: int, eps: float,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, column, mask = _tile(tl.program_id(0), rows, WIDTH, BLOCK)
    x, gate = _load(xs + row * WIDTH + column, mask), _load(gates + row * gate_stride + column, mask)
    if weight is not None:
        x *= tl.rsqrt(_mean(x * x, WIDTH) + eps) * _load(weight + column, mask) * gate
    tl.store(outputs + row * WIDTH + column, x * tl.sigmoid(gate), mask)


@triton.jit(do_not_specialize=["rows"])
def _gate_backward(
    grads: tl.tensor, xs: tl.tensor, gates: tl.tensor, weight: tl.tensor,
    x_grads: tl.tensor, gate_grads: tl.tensor, terms: tl.tensor, gate_stride: int, rows: int, eps: float,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    sums = tl.zeros([TILE // BLOCK, BLOCK], tl.float32)
    for turn in range(BACKWARD_TILES):
        row, column, mask = _tile(tl.program_id(0) * BACKWARD_TILES + turn, rows, WIDTH, BLOCK)
        index = row * WIDTH + column
        grad, x = _load(grads + index, mask), _load(xs + index, mask)
        gate = _load(gates + row * gate_stride + column, mask)
        sigmoid = tl.sigmoid(gate)
        if weight is None:
            tl.store(gate_grads + index, grad * x * sigmoid * (1 - sigmoid), mask)
            tl.store(x_grads + index, grad * sigmoid, mask)
        else:
            gain, scale = _load(weight + column, mask), tl.rsqrt(_mean(x * x, WIDTH) + eps)
            x *= scale
            tl.store(gate_grads + index, grad * x * gain * sigmoid * (1 + gate * (1 - sigmoid)), mask)
            grad *= gate * sigmoid
            sums += grad * x
            grad *= gain
            tl.store(x_grads + index, (grad - x * _mean(grad * x, WIDTH)) * scale, mask)
    if terms is not None:
        _store_terms(terms, sums, WIDTH, BLOCK)


@triton.jit
def _load_partners(pointer: tl.tensor, column: tl.tensor, mask: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """For each channel that turns, the one that it turns with."""
    later = tl.load(pointer + HALF, mask & (column < HALF), other=0.0)
    earlier = tl.load(pointer - HALF, mask & (column >= HALF) & (column < 2 * HALF), other=0.0)
    return (later + earlier).to(tl.float32)


@triton.jit
def _load_angles(
    cos: tl.tensor, sin: tl.tensor, token: tl.tensor, column: tl.tensor, mask: tl.tensor, HALF: tl.constexpr
) -> tl.tuple:
    """The factors of each channel and of its partner."""
    index, turns = token * HALF + column % HALF, mask & (column < 2 * HALF)
    return tl.load(cos + index, turns, other=1.0), _load(sin + index, turns) * tl.where(column < HALF, -1.0, 1.0)


@triton.jit(do_not_specialize=["rows"])
def _rotate_partly(
    xs: tl.tensor, outputs: tl.tensor, cos: tl.tensor, sin: tl.tensor, weight: tl.tensor, rows: int, eps: float,
    HEADS: tl.constexpr, STRIDE: tl.constexpr, HALF: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, column, mask = _tile(tl.program_id(0), rows, WIDTH, BLOCK)
    xs, weight = xs + row * STRIDE + column, weight + column
    x, partner = _load(xs, mask), _load_partners(xs, column, mask, HALF)
    gain, partner_gain = 1 + _load(weight, mask), 1 + _load_partners(weight, column, mask, HALF)
    c, s = _load_angles(cos, sin, row // HEADS, column, mask, HALF)
    turned = x * gain * c + partner * partner_gain * s
    tl.store(outputs + row * WIDTH + column, turned * tl.rsqrt(_mean(x * x, WIDTH) + eps), mask)


@triton.jit(do_not_specialize=["rows"])
def _rotate_partly_backward(
    grads: tl.tensor, xs: tl.tensor, cos: tl.tensor, sin: tl.tensor, weight: tl.tensor, x_grads: tl.tensor,
    terms: tl.tensor, other_grads: tl.tensor, copies: tl.tensor, joined_stride: int, rows: int, eps: float,
    HEADS: tl.constexpr, STRIDE: tl.constexpr, HALF: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Also copies the gradient of the gates or of the values into the joined buffer."""
    sums = tl.zeros([TILE // BLOCK, BLOCK], tl.float32)
    for turn in range(BACKWARD_TILES):
        row, column, mask = _tile(tl.program_id(0) * BACKWARD_TILES + turn, rows, WIDTH, BLOCK)
        index, joined = row * WIDTH + column, row // HEADS * joined_stride + row % HEADS * STRIDE + column
        x, other = _load(xs + row * STRIDE + column, mask), tl.load(other_grads + index, mask)
        c, s = _load_angles(cos, sin, row // HEADS, column, mask, HALF)
        grad = _load(grads + index, mask) * c - _load_partners(grads + index, column, mask, HALF) * s
        scale = tl.rsqrt(_mean(x * x, WIDTH) + eps)
        x *= scale
        sums += grad * x
        grad *= 1 + _load(weight + column, mask)
        tl.store(x_grads + joined, (grad - x * _mean(grad * x, WIDTH)) * scale, mask)
        tl.store(copies + joined, other, mask)
    if terms is not None:
        _store_terms(terms, sums, WIDTH, BLOCK)


def _layout(x: Tensor, tiles_each: int = 1) -> tuple[int, int, int]:
    """The programs, the rows, and the columns of a tile."""
    rows, block = x.shape[0] * x.shape[1], power_of_two(x.shape[2])
    return math.ceil(rows / (TILE.value // block * tiles_each)), rows, block


class Gate(torch.autograd.Function):
    """Without a weight, x sigmoid(gate). With one, the norm of x times silu(gate)."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor, weight: Tensor | None, eps: float) -> Tensor:
        x, gate, (programs, rows, block) = x.contiguous(), gate.flatten(0, 1), _layout(x)
        gate, output = gate if gate.stride(1) == 1 else gate.contiguous(), torch.empty_like(x)
        _gate[(programs,)](x, gate, weight, output, gate.stride(0), rows, eps, x.shape[2], block)
        ctx.save_for_backward(x, gate)
        # The parameter itself, as in `linear.py`.
        ctx.weight, ctx.eps = weight, eps
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gate = ctx.saved_tensors
        (programs, rows, block), x_grad, gate_grad = _layout(x, BACKWARD_TILES.value), *map(torch.empty_like, (x, x))
        terms = x.new_empty(x.shape[2], programs, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        _gate_backward[(programs,)](
            grad.contiguous(), x, gate, ctx.weight, x_grad, gate_grad, terms, gate.stride(0), rows, ctx.eps,
            x.shape[2], block,
        )  # fmt: skip
        return x_grad, gate_grad, None if terms is None else summed_gradient(ctx.weight, terms, 1), None


class SplitAndRotate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, cos: Tensor, sin: Tensor, eps: float, with_gates: Tensor, key: Tensor, value: Tensor, *weights: Tensor
    ) -> tuple[Tensor, ...]:
        inputs, width = (with_gates.contiguous(), key.contiguous()), key.shape[2]
        outputs = [x.new_empty(*x.shape[:2], width) for x in inputs]
        for x, output, weight in zip(inputs, outputs, weights):
            programs, rows, block = _layout(output)
            _rotate_partly[(programs,)](
                x, output, cos, sin, weight, rows, eps, *x.shape[1:], cos.shape[1], width, block
            )
        ctx.save_for_backward(cos, sin, *inputs)
        ctx.weights, ctx.eps = weights, eps
        return outputs[0], inputs[0][..., width:], outputs[1], value

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin, *inputs = ctx.saved_tensors
        (tokens, heads, width), key_heads = grads[0].shape, grads[2].shape[1]
        joined = grads[0].new_empty(tokens, 2 * (heads + key_heads), width)
        with_gates, *key_and_value = joined.split([2 * heads, key_heads, key_heads], dim=1)
        with_gates = with_gates.view(tokens, heads, 2 * width)
        parts, weight_grads = (*with_gates.chunk(2, dim=2), *key_and_value), []
        for first, x, weight, needed in zip((0, 2), inputs, ctx.weights, ctx.needs_input_grad[6:]):
            programs, rows, block = _layout(grads[first], BACKWARD_TILES.value)
            terms = x.new_empty(width, programs, dtype=torch.float32) if needed else None
            _rotate_partly_backward[(programs,)](
                grads[first].contiguous(), x, cos, sin, weight, parts[first], terms,
                grads[first + 1].contiguous(), parts[first + 1], joined.stride(0), rows, ctx.eps,
                *x.shape[1:], cos.shape[1], width, block,
            )  # fmt: skip
            weight_grads.append(None if terms is None else summed_gradient(weight, terms, 1))
        return None, None, None, with_gates, *key_and_value, *weight_grads
