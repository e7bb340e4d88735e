"""Matmuls of rows that are sorted by expert, each with its expert's matrix.

The kernel can read its rows straight from the tokens, add an adapter's product as further steps of its sum, and apply
SwiGLU or its derivative before it writes. A fixed number of programs share the tiles that `Groups` lists on the device.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from qvltrain_kernels.dispatch import multiprocessors, power_of_two
from qvltrain_kernels.groups import TILE_ROWS, Groups, Rows
from qvltrain_kernels.nf4 import Weight, stretches
from qvltrain_kernels.swiglu_triton import swiglu_gradients, swiglu_of
from qvltrain_kernels.tiles_triton import pieces_of, ragged, read, takes_hopper_tiles, tiled, write

# Up to this width a result is an adapter's, and a kernel's time goes into reading the rows.
NARROW = 64

# An adapter's share of a product: [rows, rank], and the matrices for those, laid out as the weight is.
LowRank = tuple[Tensor, Tensor] | None


class Tiling(NamedTuple):
    columns: int  # of the product, in one tile
    piece: int  # of those, written at a time
    step: int  # along the sum
    warps: int
    stages: int
    programs: int  # on each multiprocessor


# Timed on an H100; and for other cards, which may have as little as 99 KiB of shared memory.
WIDE_TILING, NARROW_TILING = Tiling(256, 64, 64, 8, 4, 1), Tiling(NARROW, NARROW, 64, 4, 4, 16)
SMALL_TILING = Tiling(128, 32, 32, 4, 3, 2)


@triton.jit
def _rows_tile(
    rows: tl.tensor, first: int, sources: tl.tensor, at: int, INPUTS: tl.constexpr, STEP: tl.constexpr
) -> tl.tensor:
    """The copy engine takes the rows from `first` on; pointers take the `sources`."""
    if isinstance(rows, tl.tensor):
        inputs = at + tl.arange(0, STEP)[None, :]
        places = rows + sources.to(tl.int64)[:, None] * INPUTS + inputs
        tile = tl.load(places, inputs < INPUTS, other=0.0) if INPUTS % STEP else tl.load(places)
    else:
        tile = rows.load([first, at])
    return tile


@triton.jit
def _matrix_tile(
    matrices: tl.tensor, number: tl.tensor, at: int, column: int, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    TRANSPOSED: tl.constexpr, PARTS: tl.constexpr, STEP: tl.constexpr, COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[STEP, COLUMNS]. With two PARTS, its left half is of the gate and its right half of the other factor."""
    if isinstance(matrices, tl.tensor):
        inputs, columns = at + tl.arange(0, STEP)[:, None], tl.arange(0, COLUMNS)[None, :]
        outputs = column + columns % (COLUMNS // PARTS)
        inside = tl.full([1, 1], True, tl.int1)
        if INPUTS % STEP:
            inside &= inputs < INPUTS
        if OUTPUTS * PARTS % COLUMNS:
            inside &= outputs < OUTPUTS
        outputs += columns // (COLUMNS // PARTS) * OUTPUTS
        matrix = matrices + number.to(tl.int64) * (INPUTS * OUTPUTS * PARTS)
        places = matrix + (outputs * INPUTS + inputs if TRANSPOSED else inputs * OUTPUTS + outputs)
        tile = tl.load(places, inside, other=0.0)
    elif TRANSPOSED:
        tile = matrices.load([number * PARTS, column, at]).reshape(COLUMNS, STEP).T
    else:
        tile = matrices.load([number, at, column]).reshape(STEP, COLUMNS)
    return tile


@triton.jit
def _swiglu_backward(
    grad: tl.tensor, scale: tl.tensor, tensors: tl.tuple, first: int, end: int, column: int, WIDTH: tl.constexpr
) -> tl.tensor:
    """Writes the factors' gradients and perhaps the activations, and gives these columns' share of the scale's."""
    gates, ups, grad_gates, grad_ups, activations = tensors
    gate = read(gates, first, end, column, WIDTH, 2 * WIDTH, grad.shape[0], grad.shape[1]).to(tl.float32)
    up = read(ups, first, end, column, WIDTH, 2 * WIDTH, grad.shape[0], grad.shape[1]).to(tl.float32)
    activated = swiglu_of(gate, up)
    of_gate, of_up = swiglu_gradients(grad * scale, gate, up)
    write(grad_gates, first, end, column, of_gate, WIDTH, 2 * WIDTH)
    write(grad_ups, first, end, column, of_up, WIDTH, 2 * WIDTH)
    if activations is not None:
        write(activations, first, end, column, activated * scale, WIDTH, WIDTH)
    return tl.sum(grad * activated, 1)


@triton.jit(do_not_specialize=["first_expert", "end_expert"])
def _grouped_matmul(
    rows: tl.tensor, weight: tl.tensor, low_rank: tl.tensor, adapter: tl.tensor, output: tl.tensor,
    gates: tl.tensor, ups: tl.tensor, grad_gates: tl.tensor, grad_ups: tl.tensor,
    scales: tl.tensor, grad_scales: tl.tensor, alpha: float,
    order: tl.tensor, tiles: tl.tensor, first_tiles: tl.tensor, first_expert: int, end_expert: int,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, RANK: tl.constexpr, PICKS: tl.constexpr,
    TRANSPOSED: tl.constexpr, PARTS: tl.constexpr, SCALED: tl.constexpr, OVERLAPS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, PIECE: tl.constexpr, STEP: tl.constexpr, RANK_STEP: tl.constexpr,
) -> None:  # fmt: skip
    """`weight` starts at `first_expert`. With PICKS, `rows` are the tokens'. Two PARTS are gate and up, for SwiGLU.

    If it OVERLAPS, a tile's first loads run beside the last one's writes.
    """
    SPAN: tl.constexpr = COLUMNS // PARTS
    ACROSS: tl.constexpr = (OUTPUTS + SPAN - 1) // SPAN
    start = tl.load(first_tiles + first_expert) * ACROSS + tl.program_id(0)
    stop = tl.load(first_tiles + end_expert) * ACROSS
    # Addresses that are hoisted out of this loop would spill.
    for number in tl.range(start, stop, tl.num_programs(0), flatten=OVERLAPS, disable_licm=not OVERLAPS):
        tile, column = tiles + 3 * (number // ACROSS), number % ACROSS * SPAN
        expert, first, end = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
        # Rows past the end are computed from any values, and never written.
        row = tl.minimum(first + tl.arange(0, ROWS), end - 1)
        sources = tl.load(order + row) // PICKS if PICKS else row

        if RANK:
            # Loaded before the sum, which hides the wait.
            narrow = read(low_rank, first, end, 0, RANK, RANK, ROWS, RANK_STEP)
            wide = _matrix_tile(adapter, expert, 0, column, RANK, OUTPUTS, TRANSPOSED, PARTS, RANK_STEP, COLUMNS)

        total, held = tl.zeros([ROWS, COLUMNS], tl.float32), expert - first_expert
        for at in range(0, INPUTS, STEP):
            left = _rows_tile(rows, first, sources, at, INPUTS, STEP)
            right = _matrix_tile(weight, held, at, column, INPUTS, OUTPUTS, TRANSPOSED, PARTS, STEP, COLUMNS)
            total = tl.dot(left, right, total)
        if RANK:
            total = tl.dot(narrow, wide, total)
        if RANK > RANK_STEP:
            # The compiler must not know this bound: unrolled, the loop reads outside shared memory under Triton 3.6.
            for rank in tl.range(RANK_STEP, tl.minimum(RANK, end_expert * RANK), RANK_STEP, num_stages=1):
                further = read(low_rank, first, end, rank, RANK, RANK, ROWS, RANK_STEP)
                matrix = _matrix_tile(
                    adapter, expert, rank, column, RANK, OUTPUTS, TRANSPOSED, PARTS, RANK_STEP, COLUMNS
                )
                total = tl.dot(further, matrix, total)

        if SCALED:
            total *= alpha
        if scales is not None:
            pick = tl.load(order + row)
            scale, share = tl.load(scales + pick).to(tl.float32)[:, None], tl.zeros([ROWS], tl.float32)
        pieces = pieces_of(total, PIECE)
        for part in tl.static_range(SPAN // PIECE):
            piece, place = pieces[part], column + part * PIECE
            if PARTS == 2:
                up = pieces[part + SPAN // PIECE]
                if gates is not None:
                    write(gates, first, end, place, piece, OUTPUTS, 2 * OUTPUTS)
                    write(ups, first, end, place, up, OUTPUTS, 2 * OUTPUTS)
                write(output, first, end, place, swiglu_of(piece, up) * scale, OUTPUTS, OUTPUTS)
            elif grad_scales is not None:
                tensors = gates, ups, grad_gates, grad_ups, output
                share += _swiglu_backward(piece, scale, tensors, first, end, place, OUTPUTS)
            else:
                write(output, first, end, place, piece, OUTPUTS, OUTPUTS)
        if grad_scales is not None:
            tl.store(grad_scales + pick * ACROSS + number % ACROSS, share, first + tl.arange(0, ROWS) < end)


def matmul(
    rows: Rows, groups: Groups, weight: Weight, transposed: bool, low_rank: LowRank = None, alpha: float = 1.0
) -> Tensor:
    """Each row times its expert's matrix of `weight`, or times that matrix transposed; then times `alpha`."""
    output = rows.values.new_empty(len(groups.order), weight.shape[1 if transposed else 2])
    _launch(rows, groups, weight, transposed, low_rank, _tiling(output.shape[1], output.device), output, alpha=alpha)
    return output


def swiglu_matmul(
    rows: Rows, groups: Groups, weight: Weight, low_rank: LowRank, scales: Tensor, keeps: bool
) -> tuple[Tensor, Tensor | None]:
    """The activations, each times its pick's scale. If it `keeps` them, also gate and up, side by side."""
    activations = rows.values.new_empty(len(groups.order), weight.shape[1] // 2)
    factors = activations.new_empty(len(activations), weight.shape[1]) if keeps else None
    tiling = WIDE_TILING if takes_hopper_tiles(scales.device) else SMALL_TILING
    _launch(rows, groups, weight, True, low_rank, tiling, activations, factors, scales=scales, parts=2)
    return activations, factors


def swiglu_matmul_backward(
    grad: Rows, groups: Groups, weight: Weight, low_rank: LowRank, scales: Tensor, factors: Tensor, activates: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Back through the matmul with `weight` and then SwiGLU.

    Gives the gradients of `factors` and `scales`, and if it `activates`, the scaled activations again.
    """
    width, grad_factors = weight.shape[2], torch.empty_like(factors)
    activations, tiling = factors.new_empty(len(factors), width) if activates else None, _tiling(width, factors.device)
    shares = factors.new_empty(*scales.shape, -(-width // tiling.columns), dtype=torch.float32)
    _launch(grad, groups, weight, False, low_rank, tiling, activations, factors, grad_factors, scales, shares)
    return grad_factors, shares.sum(2).to(scales.dtype), activations


def _tiling(outputs: int, device: torch.device) -> Tiling:
    tiling = (NARROW_TILING if outputs <= NARROW else WIDE_TILING) if takes_hopper_tiles(device) else SMALL_TILING
    columns = min(tiling.columns, max(16, power_of_two(outputs)))
    return tiling._replace(columns=columns, piece=min(tiling.piece, columns))


def _launch(
    rows: Rows, groups: Groups, weight: Weight, transposed: bool, low_rank: LowRank, tiling: Tiling,
    output: Tensor | None, factors: Tensor | None = None, grad_factors: Tensor | None = None,
    scales: Tensor | None = None, grad_scales: Tensor | None = None, alpha: float = 1.0, parts: int = 1,
) -> None:  # fmt: skip
    if not len(groups.order):
        return
    inputs, outputs = rows.values.shape[1], weight.shape[1 if transposed else 2] // parts
    rank = 0 if low_rank is None else low_rank[0].shape[1]
    # Describing a tensor to the copy engine takes the host longer than it would save a narrow matmul.
    copies = tiling.columns > NARROW and takes_hopper_tiles(rows.values.device)

    source = tiled(rows.values, TILE_ROWS, tiling.step) if copies and not rows.of_tokens else rows.values
    # A second `tl.dot` would make an overlapping loop wait after every step, and SwiGLU needs too many registers.
    overlaps = copies and inputs > 2 * tiling.step and low_rank is None and scales is None
    written = [output, *_gate_and_up(factors), *_gate_and_up(grad_factors)]
    if overlaps:
        written = [None if one is None else ragged(one, TILE_ROWS, tiling.piece) for one in written]
    tile = (parts, tiling.columns // parts, tiling.step) if transposed else (1, tiling.step, tiling.columns)
    for first, matrices in stretches(weight):
        held = matrices.view(-1, outputs, inputs) if transposed else matrices
        _grouped_matmul[(multiprocessors(matrices.device) * tiling.programs,)](
            source, tiled(held, *tile) if copies else held, *(low_rank or (None, None)), *written,
            scales, grad_scales, float(alpha),
            groups.order, groups.tiles, groups.first_tiles, first, first + len(matrices),
            inputs, outputs, rank, groups.places.shape[1] * rows.of_tokens, transposed, parts, alpha != 1, overlaps,
            TILE_ROWS, tiling.columns, tiling.piece, tiling.step, 16 if rank <= 16 else 32,
            num_warps=tiling.warps, num_stages=tiling.stages,
        )  # fmt: skip
        del held, matrices


def _gate_and_up(factors: Tensor | None) -> tuple[Tensor | None, ...]:
    return (None, None) if factors is None else factors.chunk(2, dim=1)
