"""The gradients of the experts' matrices. One program sums all of an expert's rows for its tile, so results repeat."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from qvltrain_kernels.accumulate import begin_term
from qvltrain_kernels.dispatch import power_of_two
from qvltrain_kernels.grouped_triton import NARROW
from qvltrain_kernels.groups import Groups, Rows
from qvltrain_kernels.tiles_triton import pieces_of, ragged, read, takes_hopper_tiles

HEIGHT, PIECE = 128, 128


class Tiling(NamedTuple):
    columns: int
    step: int  # in rows
    warps: int
    stages: int  # of tiles in flight. A gather spends as many again on their tokens' numbers.


# Timed on an H100; and for other cards, which may have as little as 99 KiB of shared memory.
WIDE_TILING, NARROW_TILING, SMALL_TILING = Tiling(256, 64, 8, 4), Tiling(NARROW, 64, 4, 3), Tiling(128, 32, 4, 3)


@triton.jit(do_not_specialize=["keep"])
def _grouped_matmul_gradient(
    lefts: tl.tensor, rights: tl.tensor, gradient: tl.tensor, order: tl.tensor, ends: tl.tensor, keep: int,
    LEFT: tl.constexpr, RIGHT: tl.constexpr, PICKS: tl.constexpr, TRANSPOSED: tl.constexpr, ADDS: tl.constexpr,
    HEIGHT: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr, PIECE: tl.constexpr,
) -> None:  # fmt: skip
    """With PICKS, `lefts` are the tokens'."""
    ACROSS: tl.constexpr = (RIGHT + COLUMNS - 1) // COLUMNS
    expert, top, column = tl.program_id(1), tl.program_id(0) // ACROSS * HEIGHT, tl.program_id(0) % ACROSS * COLUMNS
    start, end = tl.load(ends + expert - 1, expert > 0, other=0), tl.load(ends + expert)
    down = top + tl.arange(0, HEIGHT)
    total = tl.zeros([HEIGHT, COLUMNS], tl.float32)
    for first in range(start, end, STEP):
        if PICKS:
            row = first + tl.arange(0, STEP)
            token = (tl.load(order + row, row < end, other=0) // PICKS).to(tl.int64)
            inside = (row < end)[:, None]
            if LEFT % HEIGHT:
                inside &= down[None, :] < LEFT
            left = tl.load(lefts + token[:, None] * LEFT + down[None, :], inside, other=0.0)
        else:
            left = read(lefts, first, end, top, LEFT, LEFT, STEP, HEIGHT)
        total = tl.dot(left.T, read(rights, first, end, column, RIGHT, RIGHT, STEP, COLUMNS), total)

    gradient += expert.to(tl.int64) * (LEFT * RIGHT)
    pieces = pieces_of(total, PIECE)
    for part in tl.static_range(COLUMNS // PIECE):
        term, across = pieces[part], column + part * PIECE + tl.arange(0, PIECE)[None, :]
        places = gradient + (across * LEFT + down[:, None] if TRANSPOSED else down[:, None] * RIGHT + across)
        exists = (down[:, None] < LEFT) & (across < RIGHT)
        if ADDS:
            term += tl.load(places, exists & (keep != 0), other=0.0)
        tl.store(places, term, exists)


def weight_gradient(weight: Tensor, groups: Groups, left: Rows, right: Tensor, transposed: bool) -> Tensor | None:
    """Each expert's left' right, or that transposed. With a `main_grad` it is added there, and autograd gets None."""
    main_grad, height, width = getattr(weight, "main_grad", None), left.values.shape[1], right.shape[1]
    gradient = right.new_empty(weight.shape) if main_grad is None else main_grad
    tiling = (NARROW_TILING if width <= NARROW else WIDE_TILING) if takes_hopper_tiles(right.device) else SMALL_TILING
    columns, lefts, rights = min(tiling.columns, max(16, power_of_two(width))), left.values, right
    if width > NARROW:
        lefts = lefts if left.of_tokens else ragged(lefts, tiling.step, HEIGHT)
        rights = ragged(right, tiling.step, columns)
    _grouped_matmul_gradient[-(-height // HEIGHT) * -(-width // columns), len(groups.ends)](
        lefts, rights, gradient, groups.order, groups.ends, int(main_grad is not None and not begin_term(weight)),
        height, width, groups.places.shape[1] * left.of_tokens, transposed, main_grad is not None,
        HEIGHT, columns, tiling.step, min(PIECE, columns),
        num_warps=tiling.warps, num_stages=tiling.stages + (tiling.stages - 1) * left.of_tokens,
    )  # fmt: skip
    return gradient if main_grad is None else None
