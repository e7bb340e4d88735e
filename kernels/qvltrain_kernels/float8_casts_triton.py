"""`float8_casts.py` in one launch for each function, as small passes wait for the host."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from qvltrain_kernels import float8_casts
from qvltrain_kernels.dispatch import power_of_two
from qvltrain_kernels.float8_casts import FLOAT8, TOKEN_MULTIPLE, Operands, Quantised, Transposed
from qvltrain_kernels.swiglu_triton import swiglu_gradients, swiglu_of

LARGEST_VALUE, SMALLEST_SCALE = tl.constexpr(float8_casts.LARGEST_VALUE), tl.constexpr(float8_casts.SMALLEST_SCALE)
EXPONENT_BITS, MANTISSA_BITS = tl.constexpr(0x7F800000), tl.constexpr(0x007FFFFF)
# So much of a row stays in registers while its scale is found. The rest is read again, from the cache.
MOST_COLUMNS, WARP_COLUMNS = 8192, 512
TILE_ROWS, TILE_COLUMNS, TILE_WARPS = 128, 128, 8


@triton.jit
def _scale_for(magnitudes: tl.tensor) -> tl.tensor:
    """A NaN needs no care: it stays one in FP8. An infinity becomes one, as it makes the scale infinite."""
    exact = tl.maximum(tl.max(magnitudes) * (1 / LARGEST_VALUE), SMALLEST_SCALE)
    return ((exact.to(tl.int32, bitcast=True) + MANTISSA_BITS) & EXPONENT_BITS).to(tl.float32, bitcast=True)


@triton.jit
def _raise_peak(peak: tl.tensor, seen: tl.tensor, scale: tl.tensor) -> None:
    """`seen` is any earlier value of the peak. It spares nearly every row the atomic."""
    tl.atomic_max(peak.to(tl.pointer_type(tl.int32)), scale.to(tl.int32, bitcast=True), scale > seen, sem="relaxed")


@triton.jit
def _read(row: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr, GATED: tl.constexpr) -> tl.tensor:
    values = tl.load(row + column, column < WIDTH, other=0.0).to(tl.float32)
    if GATED:
        values = swiglu_of(values, tl.load(row + WIDTH + column, column < WIDTH, other=0.0).to(tl.float32))
    return values


@triton.jit
def _cast_row(
    matrix: tl.tensor, values: tl.tensor, scales: tl.tensor, row: tl.tensor,
    WIDTH: tl.constexpr, GATED: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    matrix += row * (2 * WIDTH if GATED else WIDTH)
    column = tl.arange(0, BLOCK)
    first = _read(matrix, column, WIDTH, GATED)
    magnitudes = tl.abs(first)
    for start in tl.static_range(BLOCK, WIDTH, BLOCK):
        magnitudes = tl.maximum(magnitudes, tl.abs(_read(matrix, start + column, WIDTH, GATED)))
    scale = _scale_for(magnitudes)
    tl.store(scales + row, scale)
    for start in tl.static_range(0, WIDTH, BLOCK):
        part = first if start == 0 else _read(matrix, start + column, WIDTH, GATED)
        tl.store(values + row * WIDTH + start + column, part * (1 / scale), start + column < WIDTH)
    return scale


@triton.jit
def _read_gradients(grad: tl.tensor, gate_up: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    gate, up = _read(gate_up, column, WIDTH, False), _read(gate_up + WIDTH, column, WIDTH, False)
    return swiglu_gradients(_read(grad, column, WIDTH, False), gate, up)


@triton.jit
def _cast_swiglu_gradients(
    grad: tl.tensor, gate_up: tl.tensor, values: tl.tensor, scales: tl.tensor, row: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    grad, gate_up, values = grad + row * WIDTH, gate_up + row * (2 * WIDTH), values + row * (2 * WIDTH)
    column = tl.arange(0, BLOCK)
    first = _read_gradients(grad, gate_up, column, WIDTH)
    magnitudes = tl.maximum(tl.abs(first[0]), tl.abs(first[1]))
    for start in tl.static_range(BLOCK, WIDTH, BLOCK):
        of_gate, of_up = _read_gradients(grad, gate_up, start + column, WIDTH)
        magnitudes = tl.maximum(magnitudes, tl.maximum(tl.abs(of_gate), tl.abs(of_up)))
    scale = _scale_for(magnitudes)
    tl.store(scales + row, scale)
    for start in tl.static_range(0, WIDTH, BLOCK):
        of_gate, of_up = first if start == 0 else _read_gradients(grad, gate_up, start + column, WIDTH)
        tl.store(values + start + column, of_gate * (1 / scale), start + column < WIDTH)
        tl.store(values + WIDTH + start + column, of_up * (1 / scale), start + column < WIDTH)
    return scale


@triton.jit(do_not_specialize=["tokens"])
def _float8_operands(
    x: tl.tensor, x_values: tl.tensor, x_scales: tl.tensor, weight: tl.tensor, weight_values: tl.tensor,
    weight_scales: tl.tensor, peaks: tl.tensor, tokens: int,
    WIDTH: tl.constexpr, GATED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    if row < tokens:
        _cast_row(x, x_values, x_scales, row, WIDTH, GATED, BLOCK)
    else:
        seen = tl.load(peaks + 1)
        scale = _cast_row(weight, weight_values, weight_scales, row - tokens, WIDTH, False, BLOCK)
        _raise_peak(peaks + 1, seen, scale)


@triton.jit
def _float8_gradient(
    grad: tl.tensor, gate_up: tl.tensor, values: tl.tensor, scales: tl.tensor, x_scales: tl.tensor, peaks: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    if x_scales is not None:
        seen, x_scale = tl.load(peaks), tl.load(x_scales + row)
    if gate_up is None:
        scale = _cast_row(grad, values, scales, row, WIDTH, False, BLOCK)
    else:
        scale = _cast_swiglu_gradients(grad, gate_up, values, scales, row, WIDTH, BLOCK)
    if x_scales is not None:
        _raise_peak(peaks, seen, scale * x_scale)


@triton.jit
def _read_tokens(
    matrix: tl.tensor, scales: tl.tuple, token: tl.tensor, column: tl.tensor, tokens: int, WIDTH: tl.constexpr
) -> tl.tensor:
    values = tl.load(matrix + token * WIDTH + column, (token < tokens) & (column < WIDTH), other=0.0)
    if scales is not None:
        x_scales, grad_scales, peak = scales
        token = tl.minimum(token, tokens - 1)
        values = values.to(tl.float32) * (tl.load(x_scales + token) * tl.load(grad_scales + token) / tl.load(peak))
    return values


@triton.jit
def _transpose_tokens(
    matrix: tl.tensor, transposed: tl.tensor, scales: tl.tuple, tile: tl.tensor, tokens: int, padded_tokens: int,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Two tokens' bytes travel as one element, as the hardware transposes only 16-bit tiles."""
    pair = (tile // tl.cdiv(WIDTH, COLUMNS) * (ROWS // 2) + tl.arange(0, ROWS // 2)).to(tl.int64)[:, None]
    column = (tile % tl.cdiv(WIDTH, COLUMNS) * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)[None, :]
    even = _read_tokens(matrix, scales, 2 * pair, column, tokens, WIDTH)
    odd = _read_tokens(matrix, scales, 2 * pair + 1, column, tokens, WIDTH)
    # Joined before the cast: CUDA 12.8's assembler loses bytes if the two that one instruction casts then part.
    low, high = tl.join(even, odd).to(tl.float8e4nv).to(tl.uint8, bitcast=True).to(tl.uint16).split()
    # So written, the compiler knows that each row is aligned.
    stride = padded_tokens // 16 * 8
    tl.store(transposed.to(tl.pointer_type(tl.uint16)) + column * stride + pair, low | high << 8, column < WIDTH)


@triton.jit(do_not_specialize=["tokens"])
def _float8_transpose(
    weight: tl.tensor, weight_t: tl.tensor, weight_scales: tl.tensor, x: tl.tensor, x_scales: tl.tensor,
    x_t: tl.tensor, grad: tl.tensor, grad_scales: tl.tensor, grad_t: tl.tensor, peaks: tl.tensor, tokens: int,
    padded_tokens: int, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """The weight's tiles come first, then those of x, then the gradient's."""
    tile, across = tl.program_id(0), tl.cdiv(INPUTS, COLUMNS)
    weight_tiles, x_tiles = tl.cdiv(OUTPUTS, ROWS) * across, padded_tokens // ROWS * across
    if tile < weight_tiles:
        row = (tile // across * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        column = (tile % across * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)[None, :]
        inside, peak = (row < OUTPUTS) & (column < INPUTS), tl.load(peaks + 1)
        values = tl.load(weight + row * INPUTS + column, inside).to(tl.float32) * (1 / peak)
        tl.store(weight_t + column * OUTPUTS + row, values, inside)
        tl.store(weight_scales + column, peak, (tile < across) & (column < INPUTS))
    elif x_t is not None:
        tile -= weight_tiles
        if tile < x_tiles:
            scales = x_scales, grad_scales, peaks
            _transpose_tokens(x, x_t, scales, tile, tokens, padded_tokens, INPUTS, ROWS, COLUMNS)
        elif grad_t is not None:
            _transpose_tokens(grad, grad_t, None, tile - x_tiles, tokens, padded_tokens, OUTPUTS, ROWS, COLUMNS)


def _empty(like: Tensor, rows: int, width: int) -> Quantised:
    return Quantised(like.new_empty((rows, width), dtype=FLOAT8), like.new_empty((rows, 1), dtype=torch.float32))


def _block_and_warps(width: int) -> tuple[int, int]:
    block = min(MOST_COLUMNS, power_of_two(width))
    return block, max(1, block // WARP_COLUMNS)


def _tiles(rows: int, columns: int) -> int:
    return math.ceil(rows / TILE_ROWS) * math.ceil(columns / TILE_COLUMNS)


def cast_operands(x: Tensor, weight: Tensor, gated: bool) -> Operands:
    tokens, (outputs, width) = x.shape[0], weight.shape
    inputs, weights = _empty(x, tokens, width), _empty(x, outputs, width)
    peaks, (block, warps) = x.new_zeros(2, dtype=torch.float32), _block_and_warps(width)
    _float8_operands[(tokens + outputs,)](
        x.contiguous(), *inputs, weight.contiguous(), *weights, peaks, tokens, width, gated, block, num_warps=warps
    )
    return Operands(inputs, weights, peaks)


def cast_gradient(grad: Tensor, gate_up: Tensor | None, x_scales: Tensor | None, peaks: Tensor) -> Quantised:
    tokens, width = grad.shape
    quantised, (block, warps) = _empty(grad, tokens, width if gate_up is None else 2 * width), _block_and_warps(width)
    _float8_gradient[(tokens,)](grad.contiguous(), gate_up, *quantised, x_scales, peaks, width, block, num_warps=warps)
    return quantised


def transpose(weight: Tensor, x: Quantised | None, grad: Quantised, peaks: Tensor, grad_too: bool) -> Transposed:
    (outputs, inputs), tokens = weight.shape, grad.values.shape[0]
    padded, tiles = tokens + -tokens % TOKEN_MULTIPLE, _tiles(outputs, inputs)
    weight_t, x_t, grad_t = _empty(peaks, inputs, outputs), None, None
    if x is not None:
        x_t, tiles = x.values.new_empty((inputs, padded)), tiles + _tiles(padded, inputs)
        if grad_too:
            grad_t, tiles = grad.values.new_empty((outputs, padded)), tiles + _tiles(padded, outputs)
    _float8_transpose[(tiles,)](
        weight.contiguous(), *weight_t, *(x or (None, None)), x_t, *grad, grad_t, peaks, tokens, padded, outputs,
        inputs, TILE_ROWS, TILE_COLUMNS, num_warps=TILE_WARPS,
    )  # fmt: skip
    return Transposed(weight_t, x_t, grad_t)
