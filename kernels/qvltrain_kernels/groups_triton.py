"""Picks each token's experts, sorts the picks by expert, and sums each token's rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from qvltrain_kernels.dispatch import power_of_two

TOKENS_BLOCK, PICKS_BLOCK, COLLECT_BLOCK = 8, 128, 1024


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
def _count(
    picks: tl.tensor, counts: tl.tensor, count: int, EXPERTS: tl.constexpr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """[experts, blocks]: how often each block of picks names each expert."""
    pick, expert = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, COLUMNS)
    named = tl.load(picks + pick, pick < count, other=-1).to(tl.int32)
    own = tl.sum((expert[:, None] == named[None, :]).to(tl.int32), 1)
    tl.store(counts + expert * tl.num_programs(0) + tl.program_id(0), own, expert < EXPERTS)


@triton.jit(do_not_specialize=["count"])
def _place(
    picks: tl.tensor, sums: tl.tensor, order: tl.tensor, places: tl.tensor, ends: tl.tensor, count: int,
    EXPERTS: tl.constexpr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The running `sums` of the counts say where a block's rows of an expert end."""
    block, blocks = tl.program_id(0), tl.num_programs(0)
    pick = block * BLOCK + tl.arange(0, BLOCK)
    named = tl.load(picks + pick, pick < count, other=-1).to(tl.int32)
    from_here = tl.sum(((named[:, None] == named[None, :]) & (pick[:, None] <= pick[None, :])).to(tl.int32), 1)
    row = tl.load(sums + named * blocks + block, pick < count) - from_here
    tl.store(order + row, pick, pick < count)
    tl.store(places + pick, row, pick < count)
    if block == blocks - 1:
        expert = tl.arange(0, COLUMNS)
        tl.store(ends + expert, tl.load(sums + expert * blocks + block, expert < EXPERTS), expert < EXPERTS)


@triton.jit
def _cut(ends: tl.tensor, tiles: tl.tensor, first_tiles: tl.tensor, ROWS: tl.constexpr, EXPERTS: tl.constexpr) -> None:
    """Each expert's rows into tiles."""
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


def top(probabilities: Tensor, count: int) -> Tensor:
    tokens, experts = probabilities.shape
    picks = probabilities.new_empty(tokens, count, dtype=torch.int64)
    grid = (-(-tokens // TOKENS_BLOCK),)
    _top[grid](probabilities, picks, tokens, experts, count, TOKENS_BLOCK, power_of_two(experts))
    return picks


def sort(picks: Tensor, experts: int, tile_rows: int) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The fields of `Groups`, by a counting sort."""
    count = picks.numel()
    shapes = (count,), picks.shape, (experts,), (count // tile_rows + min(experts, count), 3), (experts + 1,)
    order, places, ends, tiles, first_tiles = (picks.new_empty(shape, dtype=torch.int32) for shape in shapes)
    blocks, columns = max(1, -(-count // PICKS_BLOCK)), power_of_two(experts)
    counts = ends.new_empty(experts * blocks)
    _count[(blocks,)](picks, counts, count, experts, columns, PICKS_BLOCK)
    _place[(blocks,)](picks, counts.cumsum_(0), order, places, ends, count, experts, columns, PICKS_BLOCK)
    _cut[(experts,)](ends, tiles, first_tiles, tile_rows, columns, num_warps=1)
    return order, places, ends, tiles, first_tiles


def collect(rows: Tensor, places: Tensor, output: Tensor) -> Tensor:
    (tokens, picks), width = places.shape, rows.shape[1]
    _collect[tokens, -(-width // COLLECT_BLOCK)](rows, places, output, width, picks, COLLECT_BLOCK)
    return output
