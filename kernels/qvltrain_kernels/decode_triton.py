"""Decode attention that reads each cached key once, at the memory's bandwidth.

Neighbouring sequences form a team, whose query heads for one key head are the rows of a tile. A program belongs to one
sequence and key head. It attends to that sequence's own tokens; and for all of the team that have the same prompt, to
its share of that prompt. A second kernel merges the shares. Few sequences get several programs each.
"""

import triton
import triton.language as tl
from torch import Tensor, float32

from qvltrain_kernels.decode import DecodeLayout, KVCache, Rotation
from qvltrain_kernels.dispatch import multiprocessors, power_of_two
from qvltrain_kernels.early_launch import await_inputs, launch_next, launch_options
from qvltrain_kernels.rope_triton import dense_heads

TILE_ROWS = 16  # the fewest that tensor cores take
# With tiles of keys this small, a multiprocessor holds so many programs at once.
KEY_TILE_BYTES, RESIDENT_PROGRAMS = 8192, 4
MAX_SPLITS = 8


@triton.jit
def _rotated(
    heads: tl.tensor, sequence: tl.tensor, exists: tl.tensor, cos: tl.tensor, sin: tl.tensor, norm: tl.tensor,
    eps: float, DIM: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Load a head from each of a column of pointers. With angles, do to it what `rope` does."""
    column = tl.arange(0, WIDTH)[None, :]
    mask = exists & (column < DIM)
    x = tl.load(heads + column, mask, other=0.0)
    if cos is not None:
        opposite, angle = (column + DIM // 2) % DIM, sequence * (DIM // 2) + column % (DIM // 2)
        own, partner = x.to(tl.float32), tl.load(heads + opposite, mask, other=0.0).to(tl.float32)
        c, s = tl.load(cos + angle, mask, other=0.0), tl.load(sin + angle, mask, other=0.0)
        if norm is not None:
            gain, partner_gain = tl.load(norm + column, column < DIM, other=0.0), tl.load(norm + opposite)
            scale = tl.rsqrt(tl.sum(own * own, axis=1, keep_dims=True) / DIM + eps)
            own, partner = own * scale * gain, partner * scale * partner_gain
        x = (own * c + tl.where(column < DIM // 2, -partner, partner) * s).to(x.dtype)
    return x


@triton.jit
def _share(tokens: tl.tensor, number: tl.tensor, shares: tl.tensor) -> tl.tuple:
    """Where one of so many equal shares of the tokens starts, and how many it has."""
    first = tokens * number // shares
    return first, tokens * (number + 1) // shares - first


@triton.jit(do_not_specialize=["sequences", "places"])
def _decode(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, query_stride: int, key_stride: int, value_stride: int,
    cos: tl.tensor, sin: tl.tensor, query_norm: tl.tensor, key_norm: tl.tensor, eps: float,
    prompt_keys: tl.tensor, prompt_values: tl.tensor, own_keys: tl.tensor, own_values: tl.tensor,
    starts: tl.tensor, lengths: tl.tensor, newest: tl.tensor, partials: tl.tensor, log_sums: tl.tensor,
    sequences: int, places: int, KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, TEAM: tl.constexpr, SPLITS: tl.constexpr,
    DIM: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    head, sequence, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    member, query_head = sequence // TEAM * TEAM + row // GROUP, head * GROUP + row % GROUP
    exists = (row < TEAM * GROUP) & (member < sequences)
    own = (sequence * KEY_HEADS + head).to(tl.int64) * places * DIM
    await_inputs(EARLY)

    start, length, place = tl.load(starts + sequence), tl.load(lengths + sequence), tl.load(newest + sequence)
    shares = exists & (tl.load(starts + member, exists) == start) & (tl.load(lengths + member, exists) == length)
    query_heads = queries + member * query_stride + query_head * DIM
    query = _rotated(query_heads, member, exists, cos, sin, query_norm, eps, DIM, WIDTH)
    key = _rotated(keys + sequence * key_stride + head * DIM, sequence, True, cos, sin, key_norm, eps, DIM, WIDTH)
    value = tl.load(values + sequence * value_stride + head * DIM + column, column < DIM)
    # The last split is the one that reads them back.
    writes = (column < DIM) & (split == SPLITS - 1)
    tl.store(own_keys + own + place * DIM + column, key, writes)
    tl.store(own_values + own + place * DIM + column, value, writes)
    tl.debug_barrier()

    sharers, before = tl.sum(shares.to(tl.int32)) // GROUP, tl.sum((shares & (member < sequence)).to(tl.int32)) // GROUP
    prompt_first, prompt_count = _share(length, before * SPLITS + split, sharers * SPLITS)
    own_first, own_count = _share(place.to(tl.int32) + 1, split, SPLITS)
    prompt, own = ((start + prompt_first).to(tl.int64) * KEY_HEADS + head) * DIM, own + own_first * DIM
    prompt_blocks = tl.cdiv(prompt_count, BLOCK)

    output, total = tl.zeros([ROWS, WIDTH], tl.float32), tl.zeros([ROWS, BLOCK], tl.float32)
    largest = tl.full([ROWS, 1], -1e30, tl.float32)  # Finite, for rows that see no token.
    # One loop over both caches, so that the pipeline of loads fills only once.
    for block in range(prompt_blocks + tl.cdiv(own_count, BLOCK)):
        in_prompt = block < prompt_blocks
        token = tl.where(in_prompt, block, block - prompt_blocks) * BLOCK + tl.arange(0, BLOCK)
        cached = token < tl.where(in_prompt, prompt_count, own_count)
        offset = token[:, None] * tl.where(in_prompt, KEY_HEADS, 1) * DIM + column
        mask = cached[:, None] & (column < DIM)
        key_tile = tl.load(tl.where(in_prompt, prompt_keys + prompt, own_keys + own) + offset, mask, other=0.0)
        value_tile = tl.load(tl.where(in_prompt, prompt_values + prompt, own_values + own) + offset, mask, other=0.0)
        scores = tl.dot(query, tl.trans(key_tile), input_precision="ieee") * DIM**-0.5
        scores = tl.where(cached[None, :] & (in_prompt | (member == sequence)), scores, float("-inf"))
        new_largest = tl.maximum(largest, tl.max(scores, axis=1, keep_dims=True))
        weights, fade = tl.exp(scores - new_largest), tl.exp(largest - new_largest)
        output = tl.dot(weights.to(value_tile.dtype), value_tile, output * fade, input_precision="ieee")
        largest, total = new_largest, total * fade + weights
    launch_next(EARLY)

    # A row's largest weight is 1, unless it has none.
    total = tl.maximum(tl.sum(total, axis=1, keep_dims=True), 0.5)
    part = ((member * (KEY_HEADS * GROUP) + query_head) * TEAM + sequence % TEAM) * SPLITS + split
    tl.store(partials + part * DIM + column, output / total, shares & (column < DIM))
    tl.store(log_sums + part, tl.where(shares, largest + tl.log(total), float("-inf")), exists)


@triton.jit(do_not_specialize=["sequences"])
def _decode_merge(
    partials: tl.tensor, log_sums: tl.tensor, outputs: tl.tensor, sequences: int,
    TEAM: tl.constexpr, SPLITS: tl.constexpr, DIM: tl.constexpr, PARTS: tl.constexpr, WIDTH: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:  # fmt: skip
    launch_next(EARLY)
    sequence, part, column = tl.program_id(1), tl.arange(0, PARTS), tl.arange(0, WIDTH)
    head = sequence * tl.num_programs(0) + tl.program_id(0)
    exists = part < tl.minimum(TEAM, sequences - sequence // TEAM * TEAM) * SPLITS
    part += head * (TEAM * SPLITS)
    await_inputs(EARLY)
    log_sum = tl.load(log_sums + part, exists, other=float("-inf"))
    weights = tl.exp(log_sum - tl.max(log_sum))
    partial = tl.load(partials + part[:, None] * DIM + column, (weights != 0)[:, None] & (column < DIM), other=0.0)
    output = tl.sum(partial * weights[:, None], axis=0) / tl.sum(weights)
    tl.store(outputs + head * DIM + column, output, column < DIM)


def _tiling(width: int, element_size: int) -> dict[str, int]:
    """Heads of over 128 need the registers of more warps. In float32 more stages would outgrow shared memory."""
    warps, stages = (4, 2) if element_size > 2 else (4, 4) if width > 128 else (2, 3)
    block = max(16, KEY_TILE_BYTES // (max(width, 128) * element_size))
    return {"BLOCK": block, "num_warps": warps, "num_stages": stages}


def decode_attention(
    query: Tensor, key: Tensor, value: Tensor, cache: KVCache, layout: DecodeLayout, rotation: Rotation | None
) -> Tensor:
    query, key, value = map(dense_heads, (query, key, value))
    (sequences, heads, dim), (key_heads, places) = query.shape, cache.own.shape[2:4]
    group, width, options = heads // key_heads, max(16, power_of_two(dim)), launch_options(query.device)
    team = max(1, TILE_ROWS // group)
    room = RESIDENT_PROGRAMS * multiprocessors(query.device) // (sequences * key_heads)
    splits = min(MAX_SPLITS, 1 << max(0, room.bit_length() - 1))
    partials = query.new_empty(sequences, heads, team * splits, dim, dtype=float32)
    log_sums, output = partials.new_empty(partials.shape[:3]), query.new_empty(query.shape)
    _decode[key_heads, sequences, splits](
        query, key, value, query.stride(0), key.stride(0), value.stride(0),
        *(rotation or (None, None, None, None, 0.0)), *cache.prompts, *cache.own, *layout, partials, log_sums,
        sequences, places, key_heads, group, team, splits, dim, max(TILE_ROWS, power_of_two(group)), width,
        **_tiling(width, query.element_size()), **options,
    )  # fmt: skip
    parts = power_of_two(team * splits)
    _decode_merge[heads, sequences](
        partials, log_sums, output, sequences, team, splits, dim, parts, width,
        num_warps=min(8, max(1, parts * width // 1024)), **options,
    )  # fmt: skip
    return output
