"""Flash attention over packed segments, with grouped key heads, for Hopper.

Each program holds one block from a table that lists the costliest first, so short and long segments fill the GPU
evenly, and streams the other side through the tensor copy engine. A head of 72 is handled as 64 + 16 columns rather
than padded to 128. Backward is two kernels and no atomics, so it is deterministic. Per-token statistics lie in whole
pages for each segment, so they load aligned and unmasked.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor, load_ragged

from qvltrain_kernels.attention import PAGE, Segments
from qvltrain_kernels.rope_triton import dense_heads

HEAD_SIZES = (32, 64, 72, 128)
PAGE_TOKENS = tl.constexpr(PAGE)
LOG2_E = tl.constexpr(1.4426950408889634)
# The largest sums of weights that leave each weight in range, and room for its product with a value.
FP16_SUM_LIMIT, BF16_SUM_LIMIT = tl.constexpr(2.0**15), tl.constexpr(2.0**90)


class Tiling(NamedTuple):
    held: int  # tokens that a program keeps
    streamed: int  # tokens that it reads at a time; divides `held`
    warps: int
    stages: int


# For the forward kernel, the queries' gradient, and the keys' and values' gradients; by head size, timed on an H100.
# The first two write the statistics, so they must hold at least as many tokens as the last streams.
TILINGS = {
    64: (Tiling(128, 64, 4, 3), Tiling(64, 64, 4, 3), Tiling(64, 64, 4, 3)),
    72: (Tiling(128, 64, 4, 3), Tiling(64, 64, 4, 3), Tiling(64, 64, 4, 3)),
    128: (Tiling(64, 64, 4, 3), Tiling(64, 64, 4, 2), Tiling(64, 64, 4, 2)),
}


@triton.jit
def _block(blocks: tl.tensor, HEADS: tl.constexpr) -> tl.tuple:
    """The head, the segment's first token and length, the block's offset in it, and its statistics' start."""
    # Heads vary fastest, so that the table's order is the order of launch.
    entry = blocks + 4 * (tl.program_id(0) // HEADS)
    start, length, offset = tl.load(entry).to(tl.int64), tl.load(entry + 1), tl.multiple_of(tl.load(entry + 2), 16)
    return tl.program_id(0) % HEADS, start, length, offset, tl.load(entry + 3) * PAGE_TOKENS


@triton.jit
def _load(base: tl.tensor, stride: int, token: tl.tensor, length: int, DIM: tl.constexpr) -> tl.tuple:
    """A held tile of one head, as its main columns and the rest."""
    pointer, inside = base + token[:, None].to(tl.int64) * stride, (token < length)[:, None]
    main = tl.load(pointer + tl.arange(0, DIM // 32 * 32)[None, :], inside, other=0.0)
    rest = main
    if DIM % 32:
        extra = DIM // 32 * 32 + tl.arange(0, 16)[None, :]
        rest = tl.load(pointer + extra, inside & (extra < DIM), other=0.0)
    return main, rest


@triton.jit
def _stream(source: tl.tuple, segment: tl.tuple, first: int, head: int, DIM: tl.constexpr) -> tl.tuple:
    """A streamed tile, with zeros past the segment. Its rest runs into the next head, where a held tile has zeros."""
    start, length = segment[0].to(tl.int32), segment[1]
    main = load_ragged(source[0], start, length, [first, head * DIM])
    rest = main
    if DIM % 32:
        rest = load_ragged(source[1], start, length, [first, head * DIM + DIM // 32 * 32])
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
    """For a block of queries: keys before the middle need no mask; those from there to the end, never none, do."""
    if CAUSAL:
        return 0, offset, tl.minimum(offset + HELD, length)
    else:
        return 0, (length - 1) // STREAMED * STREAMED, length


@triton.jit
def _online_softmax(
    query: tl.tuple, keys: tl.tuple, values: tl.tuple, segment: tl.tuple, head: int, token: tl.tensor,
    low: int, end: int, DIM: tl.constexpr, CAUSAL: tl.constexpr, STREAMED: tl.constexpr, STAGES: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Over a range of keys: the weighted values and the sum of the weights, both relative to the largest score."""
    scale: tl.constexpr = DIM**-0.5 * LOG2_E
    output, total = _zeros(token.shape[0], DIM), tl.zeros(token.shape, tl.float32)
    largest = tl.full(token.shape, float("-inf"), tl.float32)
    for first in tl.range(low, end, STREAMED, num_stages=STAGES):
        scores = _inner(query, _stream(keys, segment, first, head, DIM), DIM)
        other = first + tl.arange(0, STREAMED)
        scores = tl.where(_visible(token[:, None], other[None, :], segment[1], CAUSAL), scores, float("-inf"))
        new_largest = tl.maximum(largest, tl.max(scores, axis=1) * scale)
        weights, fade = tl.exp2(scores * scale - new_largest[:, None]), tl.exp2(largest - new_largest)
        largest, total = new_largest, total * fade + tl.sum(weights, axis=1)
        output = output[0] * fade[:, None], output[1] * fade[:, None] if DIM % 32 else output[1]
        output = _accumulate(output, weights, _stream(values, segment, first, head, DIM), DIM)
    return output, total, largest


@triton.jit
def _forward(
    queries: tl.tensor, outputs: tl.tensor, log_sums: tl.tensor, query_stride: int,
    key_mains: tl.tensor, key_rests: tl.tensor, value_mains: tl.tensor, value_rests: tl.tensor,
    blocks: tl.tensor, log_sum_stride: int, HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr,
    CAUSAL: tl.constexpr, HELD: tl.constexpr, STREAMED: tl.constexpr,
) -> None:  # fmt: skip
    """Softmax is the same whatever is subtracted from the scores, as long as nothing overflows.

    So only the masked keys go through the online softmax. Their largest score then serves all the others, which need
    no maximum and no rescaling. A block whose weights come near overflow starts over, with the online softmax alone.
    """
    head, start, length, offset, paged = _block(blocks, HEADS)
    keys, values, segment, key_head = (key_mains, key_rests), (value_mains, value_rests), (start, length), head // GROUP
    token = offset + tl.arange(0, HELD)
    query = _load(queries + start * query_stride + head * DIM, query_stride, token, length, DIM)
    scale: tl.constexpr = DIM**-0.5 * LOG2_E
    _, middle, end = _key_ranges(offset, length, HELD, STREAMED, CAUSAL)
    output, total, shift = _online_softmax(
        query, keys, values, segment, key_head, token, middle, end, DIM, CAUSAL, STREAMED, None
    )
    for first in range(0, middle, STREAMED):
        weights = tl.exp2(_inner(query, _stream(keys, segment, first, key_head, DIM), DIM) * scale - shift[:, None])
        total += tl.sum(weights, axis=1)
        output = _accumulate(output, weights, _stream(values, segment, first, key_head, DIM), DIM)
    if tl.max(total) > (FP16_SUM_LIMIT if query[0].dtype == tl.float16 else BF16_SUM_LIMIT):
        output, total, shift = _online_softmax(
            query, keys, values, segment, key_head, token, 0, end, DIM, CAUSAL, STREAMED, 1
        )
    _store(outputs + (start * HEADS + head) * DIM, HEADS * DIM, token, length, output, 1 / total[:, None], DIM)
    log_sum = tl.where(token < length, shift + tl.log2(total), float("inf"))
    tl.store(log_sums + head * log_sum_stride + paged + token, log_sum)


@triton.jit
def _query_gradient(
    queries: tl.tensor, outputs: tl.tensor, grads: tl.tensor, query_grads: tl.tensor,
    log_sums: tl.tensor, deltas: tl.tensor, query_stride: int,
    key_mains: tl.tensor, key_rests: tl.tensor, value_mains: tl.tensor, value_rests: tl.tensor,
    blocks: tl.tensor, log_sum_stride: int, HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr,
    CAUSAL: tl.constexpr, HELD: tl.constexpr, STREAMED: tl.constexpr,
) -> None:  # fmt: skip
    """Also writes `deltas`, each token's output · gradient, which the next kernel needs too."""
    head, start, length, offset, paged = _block(blocks, HEADS)
    keys, values, segment, key_head = (key_mains, key_rests), (value_mains, value_rests), (start, length), head // GROUP
    token, dense = offset + tl.arange(0, HELD), (start * HEADS + head) * DIM
    query = _load(queries + start * query_stride + head * DIM, query_stride, token, length, DIM)
    grad = _load(grads + dense, HEADS * DIM, token, length, DIM)
    output = _load(outputs + dense, HEADS * DIM, token, length, DIM)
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
            key = _stream(keys, segment, first, key_head, DIM)
            scores = _inner(query, key, DIM)
            weight_grads = _inner(grad, _stream(values, segment, first, key_head, DIM), DIM)
            weights = tl.exp2(scores * scale - log_sum[:, None])
            if edge:
                other = first + tl.arange(0, STREAMED)
                weights = tl.where(_visible(token[:, None], other[None, :], length, CAUSAL), weights, 0.0)
            total = _accumulate(total, weights * (weight_grads - delta[:, None]), key, DIM)
    _store(query_grads + dense, HEADS * DIM, token, length, total, DIM**-0.5, DIM)


@triton.jit
def _key_value_gradients(
    keys: tl.tensor, values: tl.tensor, key_grads: tl.tensor, value_grads: tl.tensor,
    log_sums: tl.tensor, deltas: tl.tensor, key_stride: int, value_stride: int,
    query_mains: tl.tensor, query_rests: tl.tensor, grad_mains: tl.tensor, grad_rests: tl.tensor,
    blocks: tl.tensor, log_sum_stride: int, HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr,
    CAUSAL: tl.constexpr, HELD: tl.constexpr, STREAMED: tl.constexpr,
) -> None:  # fmt: skip
    key_head, start, length, offset, paged = _block(blocks, HEADS // GROUP)
    queries, grads, segment = (query_mains, query_rests), (grad_mains, grad_rests), (start, length)
    token = offset + tl.arange(0, HELD)
    key = _load(keys + start * key_stride + key_head * DIM, key_stride, token, length, DIM)
    value = _load(values + start * value_stride + key_head * DIM, value_stride, token, length, DIM)
    scale: tl.constexpr = DIM**-0.5 * LOG2_E
    key_total, value_total = _zeros(HELD, DIM), _zeros(HELD, DIM)
    # Only the queries on the diagonal need a mask. Those past the end get a weight of zero from their log-sum.
    bounds = (offset, tl.minimum(offset + HELD, length), length) if CAUSAL else (0, 0, length)
    for part in tl.static_range(0 if CAUSAL else 1, 2):
        for turn in range(tl.cdiv(bounds[part + 1] - bounds[part], STREAMED) * GROUP):
            head, first = key_head * GROUP + turn % GROUP, bounds[part] + turn // GROUP * STREAMED
            other = first + tl.arange(0, STREAMED)
            query, grad = _stream(queries, segment, first, head, DIM), _stream(grads, segment, first, head, DIM)
            statistic = head * log_sum_stride + paged + other
            # In this order, few tiles are in registers at once.
            weights = tl.exp2(_inner(key, query, DIM) * scale - tl.load(log_sums + statistic)[None, :])
            if part == 0:
                weights = tl.where(token[:, None] <= other[None, :], weights, 0.0)
            score_grads = weights * (_inner(value, grad, DIM) - tl.load(deltas + statistic)[None, :])
            value_total = _accumulate(value_total, weights, grad, DIM)
            key_total = _accumulate(key_total, score_grads, query, DIM)
    stride: tl.constexpr = HEADS // GROUP * DIM
    dense = start * stride + key_head * DIM
    _store(key_grads + dense, stride, token, length, key_total, DIM**-0.5, DIM)
    _store(value_grads + dense, stride, token, length, value_total, 1.0, DIM)


def _launch(
    kernel: Any, held: list[Any], streamed: list[Tensor], log_sums: Tensor, segments: Segments, causal: bool
) -> None:
    """`held` are the kernel's first arguments, and start with the tensor whose blocks the programs take."""
    over_keys = kernel is _key_value_gradients
    _, held_heads, dim = held[0].shape
    heads, key_heads = (streamed[0].shape[1], held_heads) if over_keys else (held_heads, streamed[0].shape[1])
    tiling = TILINGS[min(size for size in TILINGS if size >= dim)][(kernel is not _forward) + over_keys]
    sources = []
    for tensor in streamed:
        main = create_ragged_descriptor(tensor.flatten(1), [tiling.streamed, dim // 32 * 32])
        sources += [main, create_ragged_descriptor(tensor.flatten(1), [tiling.streamed, 16]) if dim % 32 else 0]
    blocks = segments.blocks(log_sums.device, tiling.held, ("after" if over_keys else "before") if causal else "all")
    kernel[(len(blocks) * held_heads,)](
        *held, *sources, blocks, log_sums.stride(0), heads, heads // key_heads, dim, causal, tiling.held,
        tiling.streamed, num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, segments: Segments, causal: bool) -> Tensor:
        query, key, value = dense_heads(query), dense_heads(key), dense_heads(value)
        output = query.new_empty(query.shape)
        log_sums = query.new_empty(query.shape[1], segments.pages * PAGE, dtype=torch.float32)
        _launch(_forward, [query, output, log_sums, query.stride(0)], [key, value], log_sums, segments, causal)
        ctx.save_for_backward(query, key, value, output, log_sums)
        ctx.layout = segments, causal
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, log_sums = ctx.saved_tensors
        # Descriptors need a CUDA context, which autograd's thread may lack until it has launched something: the zeros.
        grad, deltas = grad.contiguous(), torch.zeros_like(log_sums)
        query_grad, key_grad, value_grad = (tensor.new_empty(tensor.shape) for tensor in (query, key, value))
        held = [query, output, grad, query_grad, log_sums, deltas, query.stride(0)]
        _launch(_query_gradient, held, [key, value], log_sums, *ctx.layout)
        held = [key, value, key_grad, value_grad, log_sums, deltas, key.stride(0), value.stride(0)]
        _launch(_key_value_gradients, held, [query, grad], log_sums, *ctx.layout)
        return query_grad, key_grad, value_grad, None, None


def triton_attention(query: Tensor, key: Tensor, value: Tensor, segments: Segments, causal: bool) -> Tensor:
    return _Attention.apply(query, key, value, segments, causal)
