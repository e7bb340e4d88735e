"""Matmuls of rows that are sorted by expert, each with its expert's matrix.

A kernel can read its rows straight from the tokens, add an adapter's product as one more step of its sum, and apply
SwiGLU or its derivative before it writes. Operands go through the tensor copy engine where the card has one and they
are aligned for it, and else through pointers.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor, load_ragged, store_ragged
from triton.tools.tensor_descriptor import TensorDescriptor

from qvltrain_kernels.accumulate import begin_term
from qvltrain_kernels.dispatch import power_of_two
from qvltrain_kernels.groups import TILE_ROWS, Groups
from qvltrain_kernels.nf4 import Weight, stretches

ROWS = tl.constexpr(TILE_ROWS)
COLLECT_BLOCK = 1024
# Up to this width an operand is an adapter's, and a kernel's time goes into reading the other.
NARROW = 64


class Tiling(NamedTuple):
    columns: int  # of the result, in one program
    step: int  # along the sum
    warps: int
    stages: int
    programs: int = 1  # on each multiprocessor
    flatten: bool = False
    copy_in: bool = True
    copy_out: bool = True
    registers: int | None = None
    height: int = 128
    prefetch: bool = False
    piece: int = 64
    late: bool = False
    no_licm: bool = False
    copy_read: bool = False
    warm: bool = False


TILINGS = {
    "plain": Tiling(256, 64, 8, 3, copy_out=False),
    "swiglu": Tiling(256, 64, 8, 3, copy_out=False),
    "swiglu backward": Tiling(128, 64, 8, 4, copy_out=False),
    "narrow": Tiling(NARROW, 64, 4, 4, 16, copy_in=False, copy_out=False),
    "gradient": Tiling(256, 64, 8, 3, prefetch=True),
    "narrow gradient": Tiling(NARROW, 64, 4, 4, copy_in=False, prefetch=True),
}

# For the other cards, which may have as little as 99 KiB of shared memory.
SMALL_TILING = Tiling(128, 32, 4, 3, 2, prefetch=True, no_licm=True, piece=32)


class Rows(NamedTuple):
    """A matrix with a row for each pick, in the experts' order; or for each token, from which a kernel gathers."""

    values: Tensor
    of_tokens: bool = False


# An adapter's share of a product: [rows, rank], and what `weight` would be for those rows.
LowRank = tuple[Tensor, Tensor] | None


@triton.jit
def _places(
    matrix: tl.tensor, first: int, end: int, column: int, WIDTH: tl.constexpr, STRIDE: tl.constexpr,
    HEIGHT: tl.constexpr, COLUMNS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    row, columns = tl.arange(0, HEIGHT)[:, None], tl.arange(0, COLUMNS)[None, :]
    corner = matrix + tl.cast(first, tl.int64) * STRIDE + column
    return corner + (row * STRIDE + columns), (row < end - first) & (columns < WIDTH - column)


@triton.jit
def _read(
    source: tl.core.base_value, first: int, end: int, column: int, WIDTH: tl.constexpr, STRIDE: tl.constexpr,
    HEIGHT: tl.constexpr, COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """With zeros from row `end` on."""
    if isinstance(source, tl.tensor):
        places, inside = _places(source, first, end, column, WIDTH, STRIDE, HEIGHT, COLUMNS)
        values = tl.load(places, inside, other=0.0)
    else:
        values = load_ragged(source, first, end - first, [0, column])
    return values


@triton.jit
def _write(
    target: tl.core.base_value,
    first: int,
    end: int,
    column: int,
    values: tl.tensor,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
) -> None:
    if isinstance(target, tl.tensor):
        places, inside = _places(target, first, end, column, WIDTH, STRIDE, values.shape[0], values.shape[1])
        tl.store(places, values, inside)
    else:
        store_ragged(target, first, end - first, [0, column], values.to(target.dtype))


@triton.jit
def _matrix_tile(
    matrix: tl.tensor, first: int, column: int, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    TRANSPOSED: tl.constexpr, PAIRED: tl.constexpr, STEP: tl.constexpr, COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[STEP, COLUMNS]. Paired, its left half is of the gate and its right half of the other factor."""
    inputs, columns = first + tl.arange(0, STEP)[:, None], tl.arange(0, COLUMNS)[None, :]
    outputs = column + (columns % (COLUMNS // 2) if PAIRED else columns)
    inside = tl.full([1, 1], True, tl.int1)
    if INPUTS % STEP:
        inside &= inputs < INPUTS
    if OUTPUTS * (1 + PAIRED) % COLUMNS:
        inside &= outputs < OUTPUTS
    if PAIRED:
        outputs += columns // (COLUMNS // 2) * OUTPUTS
    return tl.load(
        matrix + (outputs * INPUTS + inputs if TRANSPOSED else inputs * OUTPUTS + outputs), inside, other=0.0
    )


@triton.jit
def _pieces(tile: tl.tensor, COLUMNS: tl.constexpr) -> tl.tuple:
    """From left to right. A piece at a time needs fewer registers, and less shared memory on its way out."""
    if tile.shape[1] <= COLUMNS:
        pieces = (tile,)
    else:
        left, right = tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()
        pieces = _pieces(left, COLUMNS) + _pieces(right, COLUMNS)
    return pieces


@triton.jit
def _swiglu_backward(
    grad: tl.tensor, scale: tl.tensor, tensors: tl.tuple, first: int, end: int, column: int, WIDTH: tl.constexpr
) -> tl.tensor:
    """Writes the factors' gradients and perhaps the activation, and gives these columns' share of the scale's."""
    gates, ups, grad_gates, grad_ups, activations = tensors
    gate = _read(gates, first, end, column, WIDTH, 2 * WIDTH, ROWS, grad.shape[1]).to(tl.float32)
    up = _read(ups, first, end, column, WIDTH, 2 * WIDTH, ROWS, grad.shape[1]).to(tl.float32)
    sigmoid = _sigmoid(gate)
    silu, scaled = gate * sigmoid, grad * scale
    _write(grad_gates, first, end, column, scaled * up * (sigmoid + silu * (1 - sigmoid)), WIDTH, 2 * WIDTH)
    _write(grad_ups, first, end, column, scaled * silu, WIDTH, 2 * WIDTH)
    if activations is not None:
        _write(activations, first, end, column, silu * up * scale, WIDTH, WIDTH)
    return tl.sum(grad * (silu * up), 1)


@triton.jit
def _prefetch(pointers: tl.tensor) -> None:
    """Into the L2 cache."""
    tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [pointers], tl.int32, is_pure=False, pack=1)


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    return tl.fdiv(1.0, 1 + tl.exp2(x * -1.4426950408889634))


@triton.jit(do_not_specialize=["first_expert", "end_expert"])
def _matmul(
    rows: tl.core.base_value, weight: tl.core.base_value, low_rank: tl.tensor, adapter: tl.tensor, output: tl.core.base_value,
    gates: tl.core.base_value, ups: tl.core.base_value, grad_gates: tl.core.base_value, grad_ups: tl.core.base_value, scales: tl.tensor, grad_scales: tl.tensor,
    order: tl.tensor, tiles: tl.tensor, first_tiles: tl.tensor, first_expert: int, end_expert: int, alpha: float,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, RANK: tl.constexpr, PICKS: tl.constexpr, TRANSPOSED: tl.constexpr,
    KIND: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr, RANK_STEP: tl.constexpr, FLATTEN: tl.constexpr,
    PIECE: tl.constexpr, LATE: tl.constexpr, NO_LICM: tl.constexpr, WARM: tl.constexpr,
) -> None:  # fmt: skip
    """`weight` starts at `first_expert`. With PICKS, `rows` are the tokens'."""
    PAIRED: tl.constexpr = KIND == "swiglu"
    SPAN: tl.constexpr = COLUMNS // 2 if PAIRED else COLUMNS
    ACROSS: tl.constexpr = (OUTPUTS + SPAN - 1) // SPAN
    start, stop = tl.load(first_tiles + first_expert) * ACROSS, tl.load(first_tiles + end_expert) * ACROSS
    for number in tl.range(start + tl.program_id(0), stop, tl.num_programs(0), flatten=FLATTEN, disable_licm=NO_LICM):
        tile, column = tiles + 3 * (number // ACROSS), number % ACROSS * SPAN
        expert, first, end = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
        held = expert - first_expert
        # Rows past the end are computed from any values, and never written.
        row = tl.minimum(first + tl.arange(0, ROWS), end - 1)
        source = (tl.load(order + row) // PICKS if PICKS else row).to(tl.int64)
        if WARM:
            lines = tl.minimum(column + 64 * tl.arange(0, COLUMNS // 64), OUTPUTS - 1)
            lines = row.to(tl.int64)[:, None] * (2 * OUTPUTS) + lines[None, :]
            _prefetch(gates + lines)
            _prefetch(ups + lines)
        if RANK and not LATE:
            narrow = _read(low_rank, first, end, 0, RANK, RANK, ROWS, RANK_STEP)
            own = adapter + expert * (RANK * OUTPUTS * (1 + PAIRED))
            widening = _matrix_tile(own, 0, column, RANK, OUTPUTS, TRANSPOSED, PAIRED, RANK_STEP, COLUMNS)

        total = tl.zeros([ROWS, COLUMNS], tl.float32)
        for at in range(0, INPUTS, STEP):
            if isinstance(rows, tl.tensor):
                inputs = at + tl.arange(0, STEP)[None, :]
                if INPUTS % STEP:
                    left = tl.load(rows + source[:, None] * INPUTS + inputs, inputs < INPUTS, other=0.0)
                else:
                    left = tl.load(rows + source[:, None] * INPUTS + inputs)
            else:
                left = rows.load([first, at])
            if isinstance(weight, tl.tensor):
                matrix = weight + held.to(tl.int64) * (INPUTS * OUTPUTS * (1 + PAIRED))
                right = _matrix_tile(matrix, at, column, INPUTS, OUTPUTS, TRANSPOSED, PAIRED, STEP, COLUMNS)
            elif TRANSPOSED:
                right = weight.load([held * (1 + PAIRED), column, at]).reshape(COLUMNS, STEP).T
            else:
                right = weight.load([held, at, column]).reshape(STEP, COLUMNS)
            total = tl.dot(left, right, total)
        if RANK and LATE:
            narrow = _read(low_rank, first, end, 0, RANK, RANK, ROWS, RANK_STEP)
            own = adapter + expert * (RANK * OUTPUTS * (1 + PAIRED))
            widening = _matrix_tile(own, 0, column, RANK, OUTPUTS, TRANSPOSED, PAIRED, RANK_STEP, COLUMNS)
        if RANK:
            total = tl.dot(narrow, widening, total)

        if KIND == "narrow":
            total *= alpha
        if scales is not None:
            pick = tl.load(order + row)
            scale, share = tl.load(scales + pick).to(tl.float32)[:, None], tl.zeros([ROWS], tl.float32)
        pieces = _pieces(total, PIECE)
        for part in tl.static_range(SPAN // PIECE):
            piece, place = pieces[part], column + part * PIECE
            if KIND == "swiglu":
                up = pieces[part + SPAN // PIECE]
                if gates is not None:
                    _write(gates, first, end, place, piece, OUTPUTS, 2 * OUTPUTS)
                    _write(ups, first, end, place, up, OUTPUTS, 2 * OUTPUTS)
                _write(output, first, end, place, piece * _sigmoid(piece) * up * scale, OUTPUTS, OUTPUTS)
            elif KIND == "swiglu backward":
                tensors = gates, ups, grad_gates, grad_ups, output
                share += _swiglu_backward(piece, scale, tensors, first, end, place, OUTPUTS)
            else:
                _write(output, first, end, place, piece, OUTPUTS, OUTPUTS)
        if grad_scales is not None:
            tl.store(grad_scales + pick * ACROSS + number % ACROSS, share, first + tl.arange(0, ROWS) < end)


@triton.jit(do_not_specialize=["keep"])
def _gradient(
    lefts: tl.core.base_value, rights: tl.core.base_value, gradient: tl.tensor, order: tl.tensor, ends: tl.tensor, keep: int,
    LEFT: tl.constexpr, RIGHT: tl.constexpr, PICKS: tl.constexpr, TRANSPOSED: tl.constexpr, ADDS: tl.constexpr,
    HEIGHT: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr, PREFETCH: tl.constexpr,
) -> None:  # fmt: skip
    """A tile of one expert's lefts' rights. With PICKS, `lefts` are the tokens'."""
    ACROSS: tl.constexpr = (RIGHT + COLUMNS - 1) // COLUMNS
    expert, top, column = tl.program_id(1), tl.program_id(0) // ACROSS * HEIGHT, tl.program_id(0) % ACROSS * COLUMNS
    start, end = tl.load(ends + expert - 1, expert > 0, other=0), tl.load(ends + expert)
    down = top + tl.arange(0, HEIGHT)
    total = tl.zeros([HEIGHT, COLUMNS], tl.float32)
    if PICKS and PREFETCH:
        pick = tl.load(order + start + tl.arange(0, STEP), start + tl.arange(0, STEP) < end, other=0)
    for first in range(start, end, STEP):
        if PICKS:
            row = first + tl.arange(0, STEP)
            if not PREFETCH:
                pick = tl.load(order + row, row < end, other=0)
            inside = (row < end)[:, None]
            if LEFT % HEIGHT:
                inside &= down[None, :] < LEFT
            left = tl.load(lefts + (pick // PICKS).to(tl.int64)[:, None] * LEFT + down[None, :], inside, other=0.0)
            if PREFETCH:
                pick = tl.load(order + row + STEP, row + STEP < end, other=0)
        else:
            left = _read(lefts, first, end, top, LEFT, LEFT, STEP, HEIGHT)
        total = tl.dot(left.T, _read(rights, first, end, column, RIGHT, RIGHT, STEP, COLUMNS), total)
    gradient += expert.to(tl.int64) * (LEFT * RIGHT)
    pieces = _pieces(total, 128)
    for part in tl.static_range(len(pieces)):
        _add(gradient, pieces[part], top, column + 128 * part, keep, LEFT, RIGHT, TRANSPOSED, ADDS)


@triton.jit
def _add(
    matrix: tl.tensor, term: tl.tensor, top: int, column: int, keep: int,
    LEFT: tl.constexpr, RIGHT: tl.constexpr, TRANSPOSED: tl.constexpr, ADDS: tl.constexpr,
) -> None:  # fmt: skip
    down, across = top + tl.arange(0, term.shape[0])[:, None], column + tl.arange(0, term.shape[1])[None, :]
    matrix += across * LEFT + down if TRANSPOSED else down * RIGHT + across
    inside = (down < LEFT) & (across < RIGHT)
    if ADDS:
        term += tl.load(matrix, inside & (keep != 0), other=0.0)
    tl.store(matrix, term, inside)


@triton.jit
def _collect(
    rows: tl.tensor, places: tl.tensor, output: tl.tensor, WIDTH: tl.constexpr, PICKS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for pick in tl.static_range(PICKS):
        row = tl.load(places + token * PICKS + pick).to(tl.int64)
        total += tl.load(rows + row * WIDTH + column, column < WIDTH).to(tl.float32)
    tl.store(output + token * WIDTH + column, total, column < WIDTH)


def collect(rows: Tensor, groups: Groups, output: Tensor) -> Tensor:
    (tokens, picks), width = groups.places.shape, rows.shape[1]
    _collect[tokens, -(-width // COLLECT_BLOCK)](rows, groups.places, output, width, picks, COLLECT_BLOCK)
    return output


def matmul(rows: Rows, groups: Groups, weight: Weight, transposed: bool, low_rank: LowRank = None) -> Tensor:
    """Each row times its expert's matrix of `weight`, or times that matrix transposed."""
    output = rows.values.new_empty(len(groups.order), weight.shape[1 if transposed else 2])
    _launch("plain", rows, groups, weight, transposed, low_rank, output)
    return output


def narrow_matmul(rows: Rows, groups: Groups, weight: Tensor, transposed: bool, alpha: float) -> Tensor:
    """The same down to an adapter's rank, times `alpha`."""
    output = rows.values.new_empty(len(groups.order), weight.shape[1 if transposed else 2])
    _launch("narrow", rows, groups, weight, transposed, None, output, alpha=alpha)
    return output


def swiglu_matmul(
    rows: Rows, groups: Groups, weight: Weight, low_rank: LowRank, scales: Tensor, keeps: bool
) -> tuple[Tensor, Tensor | None]:
    """The activations, each times its pick's scale. If it `keeps` them, also gate and up, side by side."""
    activations = rows.values.new_empty(len(groups.order), weight.shape[1] // 2)
    factors = activations.new_empty(len(activations), weight.shape[1]) if keeps else None
    _launch("swiglu", rows, groups, weight, True, low_rank, activations, factors, scales=scales)
    return activations, factors


def swiglu_matmul_backward(
    grad: Rows, groups: Groups, weight: Weight, low_rank: LowRank, scales: Tensor, factors: Tensor, activates: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Back through the matmul with `weight` and then SwiGLU.

    Gives the gradients of `factors` and `scales`, and if it `activates`, the scaled activations again.
    """
    width, grad_factors = weight.shape[2], torch.empty_like(factors)
    activations = factors.new_empty(len(factors), width) if activates else None
    shares = factors.new_empty(*scales.shape, -(-width // _tiling("swiglu backward", factors).columns), dtype=torch.float32)
    _launch(
        "swiglu backward", grad, groups, weight, False, low_rank, activations, factors, grad_factors, scales, shares
    )
    return grad_factors, shares.sum(2).to(scales.dtype), activations


def weight_gradient(weight: Tensor, groups: Groups, left: Rows, right: Tensor, transposed: bool) -> Tensor | None:
    """Each expert's left' right, or that transposed. With a `main_grad` it is added there, and autograd gets None."""
    main_grad, heights, widths = getattr(weight, "main_grad", None), left.values.shape[1], right.shape[1]
    gradient = right.new_empty(weight.shape) if main_grad is None else main_grad
    tiling = _tiling("narrow gradient" if widths <= NARROW else "gradient", right)
    columns = min(tiling.columns, max(16, power_of_two(widths)))
    lefts = left.values if left.of_tokens or not tiling.copy_in else _ragged(left.values, tiling.step, tiling.height)
    _gradient[-(-heights // tiling.height) * -(-widths // columns), len(groups.ends)](
        lefts, _ragged(right, tiling.step, columns) if tiling.copy_in else right, gradient, groups.order, groups.ends,
        int(main_grad is not None and not begin_term(weight)), heights, widths, groups.places.shape[1] * left.of_tokens,
        transposed, main_grad is not None, tiling.height, columns, tiling.step, tiling.prefetch,
        num_warps=tiling.warps, num_stages=tiling.stages, maxnreg=tiling.registers,
    )  # fmt: skip
    return gradient if main_grad is None else None


def _launch(
    kind: str, rows: Rows, groups: Groups, weight: Weight, transposed: bool, low_rank: LowRank, output: Tensor | None,
    factors: Tensor | None = None, grad_factors: Tensor | None = None,
    scales: Tensor | None = None, grad_scales: Tensor | None = None, alpha: float = 1.0,
) -> None:  # fmt: skip
    if not len(groups.order):
        return
    tiling, paired, inputs = _tiling(kind, rows.values), kind == "swiglu", rows.values.shape[1]
    outputs = weight.shape[1 if transposed else 2] // (1 + paired)
    columns = min(tiling.columns, max(16, power_of_two(outputs))) if kind == "narrow" else tiling.columns
    written = [output, *_gate_and_up(factors), *_gate_and_up(grad_factors)]
    piece = min(tiling.piece, columns // (1 + paired))
    copied = [tiling.copy_out, *[tiling.copy_out if paired else tiling.copy_read] * 2, *[tiling.copy_out] * 2]
    written = [
        _ragged(one, TILE_ROWS, piece) if copy and one is not None else one for one, copy in zip(written, copied)
    ]
    source = rows.values if rows.of_tokens or not tiling.copy_in else _tiled(rows.values, TILE_ROWS, tiling.step)
    narrow, adapter = low_rank or (None, None)
    rank = 0 if narrow is None else narrow.shape[1]
    block = (1 + paired, columns // (1 + paired), tiling.step) if transposed else (1, tiling.step, columns)
    for first, matrices in stretches(weight):
        held = matrices.view(-1, outputs, inputs) if paired else matrices
        _matmul[(_multiprocessors(matrices.device) * tiling.programs,)](
            source, _tiled(held, *block) if tiling.copy_in else held, narrow, adapter, *written, scales, grad_scales,
            groups.order, groups.tiles, groups.first_tiles, first, first + len(matrices), alpha,
            inputs, outputs, rank, groups.places.shape[1] * rows.of_tokens, transposed,
            kind, columns, tiling.step, max(16, power_of_two(rank)), tiling.flatten,
            piece, tiling.late or tiling.flatten, tiling.no_licm, tiling.warm,
            num_warps=tiling.warps, num_stages=tiling.stages, maxnreg=tiling.registers,
        )  # fmt: skip
        del held, matrices


def _tiling(kind: str, operand: Tensor) -> Tiling:
    return TILINGS[kind] if _is_hopper(operand.device) else SMALL_TILING


def _gate_and_up(factors: Tensor | None) -> tuple[Tensor | None, ...]:
    return (None, None) if factors is None else factors.chunk(2, dim=1)


def _tiled(tensor: Tensor, *block: int) -> Tensor | TensorDescriptor:
    return TensorDescriptor.from_tensor(tensor, list(block)) if _suits_copy_engine(tensor) else tensor


def _ragged(tensor: Tensor, *block: int) -> Tensor | TensorDescriptor:
    return create_ragged_descriptor(tensor, block) if _suits_copy_engine(tensor) else tensor


def _suits_copy_engine(tensor: Tensor) -> bool:
    """ZeRO packs its weights without gaps, so they may start anywhere."""
    aligned = tensor.data_ptr() % 16 == tensor.shape[-1] * tensor.element_size() % 16 == 0
    return aligned and tensor.numel() > 0 and _is_hopper(tensor.device)


@functools.cache
def _is_hopper(device: torch.device) -> bool:
    return device.type != "cuda" or torch.cuda.get_device_capability(device)[0] == 9


@functools.cache
def _multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1
