"""Picks each token's experts, and sorts the picks by expert."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from qvltrain_kernels.dispatch import power_of_two

TOKENS_BLOCK, PICKS_BLOCK = 8, 8192


@triton.jit(do_not_specialize=["tokens"])
def _top(
    scores: tl.tensor, picks: tl.tensor, tokens: int,
    EXPERTS: tl.constexpr, PICKS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    token, expert = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, COLUMNS)[None, :]
    inside = (token < tokens)[:, None] & (expert < EXPERTS)
    # The bits of a probability order as it does. As integers, even NaNs give distinct experts that exist.
    bits = tl.load(scores + token[:, None] * EXPERTS + expert, inside).to(tl.int32, bitcast=True) & 0x7FFFFFFF
    bits = tl.where(inside, bits, -1)
    for number in tl.static_range(PICKS):
        best = tl.min(tl.where(bits == tl.max(bits, 1)[:, None], expert, COLUMNS), 1)
        tl.store(picks + token * PICKS + number, best, token < tokens)
        bits = tl.where(expert == best[:, None], -1, bits)


@triton.jit(do_not_specialize=["count"])
def _sort(
    picks: tl.tensor, order: tl.tensor, places: tl.tensor, ends: tl.tensor, count: int, BLOCK: tl.constexpr
) -> None:
    """Each expert counts the picks of those before it, and then lines up its own."""
    expert, earlier = tl.program_id(0), tl.zeros([BLOCK], tl.int32)
    for first in range(0, count, BLOCK):
        pick = first + tl.arange(0, BLOCK)
        earlier += (tl.load(picks + pick, pick < count, other=expert) < expert).to(tl.int32)
    end = tl.sum(earlier)
    for first in range(0, count, BLOCK):
        pick = first + tl.arange(0, BLOCK)
        own = tl.load(picks + pick, pick < count, other=-1) == expert
        row = end + tl.cumsum(own.to(tl.int32), 0) - 1
        tl.store(order + row, pick, own)
        tl.store(places + pick, row, own)
        end += tl.sum(own.to(tl.int32))
    tl.store(ends + expert, end)


@triton.jit
def _cut(ends: tl.tensor, tiles: tl.tensor, first_tiles: tl.tensor, ROWS: tl.constexpr, EXPERTS: tl.constexpr) -> None:
    expert, other = tl.program_id(0), tl.arange(0, EXPERTS)
    starts = tl.load(ends + other - 1, (other > 0) & (other < expert), other=0)
    tile = tl.sum(tl.cdiv(tl.load(ends + other, other < expert, other=0) - starts, ROWS))
    if expert == 0:
        tl.store(first_tiles, 0)
    end = tl.load(ends + expert)
    for first in range(tl.load(ends + expert - 1, expert > 0, other=0), end, ROWS):
        tl.store(tiles + 3 * tile, expert)
        tl.store(tiles + 3 * tile + 1, first)
        tl.store(tiles + 3 * tile + 2, end)
        tile += 1
    tl.store(first_tiles + expert + 1, tile)


def top(probabilities: Tensor, count: int) -> Tensor:
    tokens, experts = probabilities.shape
    picks = probabilities.new_empty(tokens, count, dtype=torch.int64)
    grid = (-(-tokens // TOKENS_BLOCK),)
    _top[grid](probabilities, picks, tokens, experts, count, TOKENS_BLOCK, power_of_two(experts))
    return picks


def sort(picks: Tensor, experts: int, tile_rows: int) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The fields of `Groups`."""
    count = picks.numel()
    shapes = (count,), picks.shape, (experts,), (count // tile_rows + min(experts, count), 3), (experts + 1,)
    order, places, ends, tiles, first_tiles = (picks.new_empty(shape, dtype=torch.int32) for shape in shapes)
    _sort[(experts,)](picks, order, places, ends, count, PICKS_BLOCK, num_warps=16)
    _cut[(experts,)](ends, tiles, first_tiles, tile_rows, power_of_two(experts), num_warps=1)
    return order, places, ends, tiles, first_tiles
