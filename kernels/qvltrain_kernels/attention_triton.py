"""Flash attention over packed segments, with grouped key heads.

Each program takes one block from a table that lists the costliest first, so short and long segments fill the GPU
evenly. A head of 72 is handled as 64 + 16 columns rather than padded to 128. Backward is two kernels and no atomics,
so it is deterministic. Per-token statistics lie in whole pages for each segment, so they load aligned and unmasked.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from qvltrain_kernels.attention import PAGE, Segments
from qvltrain_kernels.rope_triton import dense_heads

HEAD_SIZES = (32, 64, 72, 128)
PAGE_TOKENS = tl.constexpr(PAGE)
LOG2_E = tl.constexpr(1.4426950408889634)


class Tiling(NamedTuple):
    held: int  # tokens that a program keeps
    streamed: int  # tokens that it reads at a time; divides `held`
    warps: int
    stages: int


# For the forward kernel, the queries' gradient, and the keys' and values' gradients; by head size, timed on an H100.
# Forward must hold at least as many tokens as the last kernel streams, since it writes the statistics.
TILINGS = {
    64: (Tiling(128, 64, 8, 3), Tiling(128, 64, 8, 3), Tiling(64, 64, 4, 3)),
    72: (Tiling(128, 64, 4, 3), Tiling(128, 64, 8, 3), Tiling(64, 64, 4, 3)),
    128: (Tiling(64, 64, 4, 3), Tiling(128, 64, 8, 3), Tiling(64, 32, 4, 3)),
}


@triton.jit
def _block(blocks: tl.tensor, HEADS: tl.constexpr) -> tl.tuple:
    """The head, the segment's first token and length, the block's offset in it, and its statistics' start."""
    # Heads vary fastest, so that the table's order is the order of launch.
    entry = blocks + 4 * (tl.program_id(0) // HEADS)
    start, length, offset = tl.load(entry).to(tl.int64), tl.load(entry + 1), tl.multiple_of(tl.load(entry + 2), 16)
    return tl.program_id(0) % HEADS, start, length, offset, tl.load(entry + 3) * PAGE_TOKENS


@triton.jit
def _load(
    base: tl.tensor, stride: int, token: tl.tensor, length: int, DIM: tl.constexpr, EDGE: tl.constexpr
) -> tl.tuple:
    """A tile of one head as its main columns and the rest."""
    pointer, inside = base + token[:, None].to(tl.int64) * stride, (token < length)[:, None]
    column = tl.arange(0, DIM // 32 * 32)[None, :]
    main = tl.load(pointer + column, inside, other=0.0) if EDGE else tl.load(pointer + column)
    rest = main
    if DIM % 32:
        extra = DIM // 32 * 32 + tl.arange(0, 16)[None, :]
        rest = tl.load(pointer + extra, inside & (extra < DIM), other=0.0)
    return main, rest


@triton.jit
def _store(
    base: tl.tensor, stride: int, token: tl.tensor, length: int, tile: tl.tuple, scale: float, DIM: tl.constexpr
) -> None:
    pointer, inside = base + token[:, None].to(tl.int64) * stride, (token < length)[:, None]
    tl.store(pointer + tl.arange(0, DIM // 32 * 32)[None, :], tile[0] * scale, inside)
    if DIM % 32:
        column = DIM // 32 * 32 + tl.arange(0, 16)[None, :]
        tl.store(pointer + column, tile[1] * scale, inside & (column < DIM))


@triton.jit
def _zeros(ROWS: tl.constexpr, DIM: tl.constexpr) -> tl.tuple:
    return tl.zeros([ROWS, DIM // 32 * 32], tl.float32), tl.zeros([ROWS, 16], tl.float32)


@triton.jit
def _inner(left: tl.tuple, right: tl.tuple, DIM: tl.constexpr) -> tl.tensor:
    """left @ right' for two tiles."""
    product = tl.dot(left[0], tl.trans(right[0]))
    if DIM % 32:
        product = tl.dot(left[1], tl.trans(right[1]), product)
    return product


@triton.jit
def _accumulate(total: tl.tuple, weights: tl.tensor, tile: tl.tuple, DIM: tl.constexpr) -> tl.tuple:
    """total + weights @ tile"""
    weights = weights.to(tile[0].dtype)
    return tl.dot(weights, tile[0], total[0]), tl.dot(weights, tile[1], total[1]) if DIM % 32 else total[1]


@triton.jit
def _visible(query_token: tl.tensor, key_token: tl.tensor, length: int, CAUSAL: tl.constexpr) -> tl.tensor:
    return key_token <= query_token if CAUSAL else key_token < length


@triton.jit
def _key_ranges(offset: int, length: int, HELD: tl.constexpr, STREAMED: tl.constexpr, CAUSAL: tl.constexpr) -> tl.tuple:
    """For a block of queries: keys before the middle need no mask, those from there to the end do."""
    if CAUSAL:
        return 0, offset, tl.minimum(offset + HELD, length)
    else:
        return 0, length // STREAMED * STREAMED, length


@triton.jit
def _forward(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, outputs: tl.tensor, log_sums: tl.tensor, blocks: tl.tensor,
    query_stride: int, key_stride: int, value_stride: int, log_sum_stride: int,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, CAUSAL: tl.constexpr,
    HELD: tl.constexpr, STREAMED: tl.constexpr,
) -> None:  # fmt: skip
    head, start, length, offset, paged = _block(blocks, HEADS)
    keys += start * key_stride + head // GROUP * DIM
    values += start * value_stride + head // GROUP * DIM
    token = offset + tl.arange(0, HELD)
    query = _load(queries + start * query_stride + head * DIM, query_stride, token, length, DIM, True)
    scale: tl.constexpr = DIM**-0.5 * LOG2_E
    output, largest, total = _zeros(HELD, DIM), tl.full([HELD], float("-inf"), tl.float32), tl.zeros([HELD], tl.float32)
    bounds = _key_ranges(offset, length, HELD, STREAMED, CAUSAL)
    for edge in tl.static_range(2):
        for first in range(bounds[edge], bounds[edge + 1], STREAMED):
            other = first + tl.arange(0, STREAMED)
            scores = _inner(query, _load(keys, key_stride, other, length, DIM, edge), DIM)
            if edge:
                scores = tl.where(_visible(token[:, None], other[None, :], length, CAUSAL), scores, float("-inf"))
            new_largest = tl.maximum(largest, tl.max(scores, axis=1) * scale)
            weights, fade = tl.exp2(scores * scale - new_largest[:, None]), tl.exp2(largest - new_largest)
            largest, total = new_largest, total * fade + tl.sum(weights, axis=1)
            output = output[0] * fade[:, None], output[1] * fade[:, None] if DIM % 32 else output[1]
            output = _accumulate(output, weights, _load(values, value_stride, other, length, DIM, edge), DIM)
    _store(outputs + (start * HEADS + head) * DIM, HEADS * DIM, token, length, output, 1 / total[:, None], DIM)
    log_sum = tl.where(token < length, largest + tl.log2(total), float("inf"))
    tl.store(log_sums + head * log_sum_stride + paged + token, log_sum)


@triton.jit
def _query_gradient(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, outputs: tl.tensor, grads: tl.tensor,
    query_grads: tl.tensor, log_sums: tl.tensor, deltas: tl.tensor, blocks: tl.tensor,
    query_stride: int, key_stride: int, value_stride: int, log_sum_stride: int,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, CAUSAL: tl.constexpr,
    HELD: tl.constexpr, STREAMED: tl.constexpr,
) -> None:  # fmt: skip
    """Also writes `deltas`, each token's output · gradient, which the next kernel needs too."""
    head, start, length, offset, paged = _block(blocks, HEADS)
    keys += start * key_stride + head // GROUP * DIM
    values += start * value_stride + head // GROUP * DIM
    token, dense = offset + tl.arange(0, HELD), (start * HEADS + head) * DIM
    query = _load(queries + start * query_stride + head * DIM, query_stride, token, length, DIM, True)
    grad = _load(grads + dense, HEADS * DIM, token, length, DIM, True)
    output = _load(outputs + dense, HEADS * DIM, token, length, DIM, True)
    delta = tl.sum(output[0].to(tl.float32) * grad[0].to(tl.float32), axis=1)
    if DIM % 32:
        delta += tl.sum(output[1].to(tl.float32) * grad[1].to(tl.float32), axis=1)
    statistic = head * log_sum_stride + paged + token
    tl.store(deltas + statistic, delta)
    log_sum = tl.load(log_sums + statistic, token < length, other=float("inf"))

    scale: tl.constexpr = DIM**-0.5 * LOG2_E
    total = _zeros(HELD, DIM)
    bounds = _key_ranges(offset, length, HELD, STREAMED, CAUSAL)
    for edge in tl.static_range(2):
        for first in range(bounds[edge], bounds[edge + 1], STREAMED):
            other = first + tl.arange(0, STREAMED)
            key = _load(keys, key_stride, other, length, DIM, edge)
            scores = _inner(query, key, DIM)
            weight_grads = _inner(grad, _load(values, value_stride, other, length, DIM, edge), DIM)
            weights = tl.exp2(scores * scale - log_sum[:, None])
            if edge:
                weights = tl.where(_visible(token[:, None], other[None, :], length, CAUSAL), weights, 0.0)
            total = _accumulate(total, weights * (weight_grads - delta[:, None]), key, DIM)
    _store(query_grads + dense, HEADS * DIM, token, length, total, DIM**-0.5, DIM)


@triton.jit
def _key_value_gradients(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, grads: tl.tensor, key_grads: tl.tensor,
    value_grads: tl.tensor, log_sums: tl.tensor, deltas: tl.tensor, blocks: tl.tensor,
    query_stride: int, key_stride: int, value_stride: int, log_sum_stride: int,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, CAUSAL: tl.constexpr,
    HELD: tl.constexpr, STREAMED: tl.constexpr,
) -> None:  # fmt: skip
    key_head, start, length, offset, paged = _block(blocks, HEADS // GROUP)
    token = offset + tl.arange(0, HELD)
    key = _load(keys + start * key_stride + key_head * DIM, key_stride, token, length, DIM, True)
    value = _load(values + start * value_stride + key_head * DIM, value_stride, token, length, DIM, True)
    scale: tl.constexpr = DIM**-0.5 * LOG2_E
    key_total, value_total = _zeros(HELD, DIM), _zeros(HELD, DIM)
    # Only the queries on the diagonal need a mask. Those past the end get a weight of zero from their log-sum.
    bounds = (offset, tl.minimum(offset + HELD, length), length) if CAUSAL else (0, 0, length)
    for part in tl.static_range(0 if CAUSAL else 1, 2):
        for turn in range(tl.cdiv(bounds[part + 1] - bounds[part], STREAMED) * GROUP):
            head = key_head * GROUP + turn % GROUP
            other = bounds[part] + turn // GROUP * STREAMED + tl.arange(0, STREAMED)
            query = _load(queries + start * query_stride + head * DIM, query_stride, other, length, DIM, True)
            grad = _load(grads + (start * HEADS + head) * DIM, HEADS * DIM, other, length, DIM, True)
            statistic = head * log_sum_stride + paged + other
            log_sum = tl.load(log_sums + statistic)
            delta = tl.load(deltas + statistic)
            scores, weight_grads = _inner(key, query, DIM), _inner(value, grad, DIM)
            weights = tl.exp2(scores * scale - log_sum[None, :])
            if part == 0:
                weights = tl.where(token[:, None] <= other[None, :], weights, 0.0)
            value_total = _accumulate(value_total, weights, grad, DIM)
            key_total = _accumulate(key_total, weights * (weight_grads - delta[None, :]), query, DIM)
    stride: tl.constexpr = HEADS // GROUP * DIM
    dense = start * stride + key_head * DIM
    _store(key_grads + dense, stride, token, length, key_total, DIM**-0.5, DIM)
    _store(value_grads + dense, stride, token, length, value_total, 1.0, DIM)


def _launch(kernel: Any, tensors: list[Tensor], log_sums: Tensor, segments: Segments, causal: bool) -> None:
    over_keys = kernel is _key_value_gradients
    query, key, value = tensors[:3]
    dim = query.shape[2]
    tiling = TILINGS[min(size for size in TILINGS if size >= dim)][
        (_forward, _query_gradient, _key_value_gradients).index(kernel)
    ]
    blocks = segments.blocks(query.device, tiling.held, ("after" if over_keys else "before") if causal else "all")
    kernel[(len(blocks) * (key if over_keys else query).shape[1],)](
        *tensors, blocks, query.stride(0), key.stride(0), value.stride(0), log_sums.stride(0),
        query.shape[1], query.shape[1] // key.shape[1], dim, causal, tiling.held, tiling.streamed,
        num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, segments: Segments, causal: bool) -> Tensor:
        query, key, value = dense_heads(query), dense_heads(key), dense_heads(value)
        output = query.new_empty(query.shape)
        log_sums = query.new_empty(query.shape[1], segments.first_pages[-1] * PAGE, dtype=torch.float32)
        _launch(_forward, [query, key, value, output, log_sums], log_sums, segments, causal)
        ctx.save_for_backward(query, key, value, output, log_sums)
        ctx.layout = segments, causal
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, log_sums = ctx.saved_tensors
        grad, deltas = grad.contiguous(), torch.empty_like(log_sums)
        query_grad, key_grad, value_grad = (tensor.new_empty(tensor.shape) for tensor in (query, key, value))
        _launch(_query_gradient, [query, key, value, output, grad, query_grad, log_sums, deltas], log_sums, *ctx.layout)
        tensors = [query, key, value, grad, key_grad, value_grad, log_sums, deltas]
        _launch(_key_value_gradients, tensors, log_sums, *ctx.layout)
        return query_grad, key_grad, value_grad, None, None


def triton_attention(query: Tensor, key: Tensor, value: Tensor, segments: Segments, causal: bool) -> Tensor:
    return _Attention.apply(query, key, value, segments, causal)
