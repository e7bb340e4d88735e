"""The backward kernels. The first holds queries and streams keys, and the second does the opposite."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from qvltrain_kernels.attention_triton import pipeline as pipe
from qvltrain_kernels.attention_triton import tiles
from qvltrain_kernels.attention_triton.pipeline import Block, Pipeline
from qvltrain_kernels.attention_triton.plan import ROWS, operand_layout, product_layout


@pipe.kernel
def _query_gradient(
    queries: gl.base_value, query_rests: gl.base_value, grads: gl.base_value, grad_rests: gl.base_value,
    keys: gl.base_value, key_rests: gl.base_value, values: gl.base_value, value_rests: gl.base_value,
    outputs: gl.base_value, output_rests: gl.base_value, query_grads: gl.tensor, log_sums: gl.tensor, deltas: gl.tensor,
    tokens: int, blocks: gl.tensor, rows: int, tickets: gl.tensor, PLAN: gl.constexpr,
) -> None:  # fmt: skip
    """Also writes `deltas`, each token's output · gradient, which the next kernel needs too."""
    held, dense = ((queries, query_rests), (grads, grad_rests)), (query_grads, log_sums, deltas, tokens)
    streamed = (keys, key_rests), (values, value_rests), (outputs, output_rests)
    pipe.run(PLAN, _query_block, _send_outputs_and_keys, held, streamed, dense, blocks, rows, tickets)


@gluon.jit
def _send_outputs_and_keys(PLAN: gl.constexpr, pipeline: Pipeline, count: int, block: Block, sources: gl.tuple) -> int:
    for part in gl.static_range(gl.constexpr(PLAN.stack)):
        first = block.offset + part * ROWS
        count = pipe.send(PLAN, pipeline, count, sources[2], (block.start, block.length), first, block.head)
    return pipe.send_keys(PLAN, pipeline, count, block, sources)


@gluon.jit
def _query_block(
    PLAN: gl.constexpr, PART: gl.constexpr, pipeline: Pipeline, task: int, turn: int, count: int, dense: gl.tuple
) -> int:
    query_grads, log_sums, deltas, tokens = dense
    block = pipe.block_of(PLAN, pipeline, task)
    query, grad = pipe.held_index(PLAN, turn, 0, PART), pipe.held_index(PLAN, turn, 1, PART)
    own = block.offset + PART * ROWS
    token = own + tiles.row_numbers(PLAN)
    statistic = block.head * tokens + block.start + token
    log_sum = gl.load(log_sums + statistic, token < block.length, 0.0)

    count = pipe.skip(PLAN, pipeline, count, PART)
    output = pipe.await_tile(PLAN, pipeline, count)
    delta = _row_products(output[0], pipeline.held.mains.index(grad))
    if PLAN.parts == 2:
        delta += _row_products(output[1], pipeline.held.rests.index(grad))
    gl.store(deltas + statistic, delta, token < block.length)
    count = pipe.skip(PLAN, pipeline, count, PLAN.stack - PART)

    held, total = (query, grad, log_sum, delta), tiles.zeros(PLAN)
    length, link, first = block.length, block.link, pipe.last_tile(PLAN, block)
    last = token if PLAN.causal else gl.full_like(token, length - 1)
    if PLAN.causal:
        count = pipe.skip(PLAN, pipeline, count, 2 * gl.maximum(first - own, 0) // ROWS)
        first = gl.minimum(first, own)
    while length > 0:
        count, total = _query_step(PLAN, pipeline, count, held, total, last - first)
        for _ in range(first // ROWS):
            count, total = _query_step(PLAN, pipeline, count, held, total, None)
        _start, length, link = pipe.parent(pipeline, link)
        first, last = (length - 1) // ROWS * ROWS, gl.full_like(token, length - 1)
    tiles.store(PLAN, pipeline, query_grads, block, PART, _scaled(PLAN, total), query)
    return count


@gluon.jit
def _query_step(
    PLAN: gl.constexpr, pipeline: Pipeline, count: int, held: gl.tuple, total: gl.tuple, last: gl.tensor
) -> gl.tuple:
    query, grad, log_sum, delta = held
    key = pipe.await_tile(PLAN, pipeline, count)
    scores = tiles.start_inner(PLAN, pipeline, query, count)
    pipe.await_tile(PLAN, pipeline, count + 1)
    weight_grads = tiles.start_inner(PLAN, pipeline, grad, count + 1)
    weights = gl.exp2(tiles.await_inner(PLAN, scores, 1) * PLAN.scale - log_sum[:, None])
    if last is not None:
        weights = gl.where(tiles.visible(PLAN, last), weights, 0.0)
    tiles.keep_order(count)
    total = tiles.start_sum(PLAN, total, weights * (tiles.await_inner(PLAN, weight_grads, 0) - delta[:, None]), key)
    pipe.release(PLAN, pipeline, count + 1)
    total = tiles.await_sum(PLAN, total)
    pipe.release(PLAN, pipeline, count)
    return count + 2, total


@gluon.jit
def _row_products(left: gl.shared_memory_descriptor, right: gl.shared_memory_descriptor) -> gl.tensor:
    products = left.load(operand_layout(ROWS)).to(gl.float32) * right.load(operand_layout(ROWS)).to(gl.float32)
    return gl.convert_layout(gl.sum(products, 1), gl.SliceLayout(1, product_layout(ROWS)), True)


@gluon.jit
def _scaled(PLAN: gl.constexpr, total: gl.tuple) -> gl.tuple:
    return total[0] * PLAN.dim**-0.5, total[1] * PLAN.dim**-0.5


@pipe.kernel
def _key_value_gradients(
    keys: gl.base_value, key_rests: gl.base_value, values: gl.base_value, value_rests: gl.base_value,
    queries: gl.base_value, query_rests: gl.base_value, grads: gl.base_value, grad_rests: gl.base_value,
    key_grads: gl.tensor, value_grads: gl.tensor, log_sums: gl.tensor, deltas: gl.tensor,
    tokens: int, blocks: gl.tensor, rows: int, tickets: gl.tensor, PLAN: gl.constexpr,
) -> None:  # fmt: skip
    held = (keys, key_rests), (values, value_rests)
    streamed = (queries, query_rests), (grads, grad_rests), log_sums, deltas, tokens
    pipe.run(PLAN, _key_block, _send_queries, held, streamed, (key_grads, value_grads), blocks, rows, tickets)


@gluon.jit
def _send_queries(PLAN: gl.constexpr, pipeline: Pipeline, count: int, block: Block, sources: gl.tuple) -> int:
    """Queries with their log-sums and output gradients with their deltas, alternately; also those of descendants."""
    queries, grads, log_sums, deltas, tokens = sources
    span = block.start, block.length + block.link
    for first in range(block.offset if PLAN.causal else 0, span[1], ROWS):
        for head in range(block.head * PLAN.group, (block.head + 1) * PLAN.group):
            count = pipe.send(PLAN, pipeline, count, queries, span, first, head, log_sums + head * tokens)
            count = pipe.send(PLAN, pipeline, count, grads, span, first, head, deltas + head * tokens)
    return count


@gluon.jit
def _key_block(
    PLAN: gl.constexpr, PART: gl.constexpr, pipeline: Pipeline, task: int, turn: int, count: int, dense: gl.tuple
) -> int:
    KEYS: gl.constexpr = not PLAN.by_gradient or PART == 0
    VALUES: gl.constexpr = not PLAN.by_gradient or PART == 1
    TILE: gl.constexpr = PART % PLAN.stack
    block = pipe.block_of(PLAN, pipeline, task)
    held = pipe.held_index(PLAN, turn, 0, TILE), pipe.held_index(PLAN, turn, 1, TILE)
    totals = tiles.zeros(PLAN), tiles.zeros(PLAN)
    steps = gl.cdiv(block.length + block.link - (block.offset if PLAN.causal else 0), ROWS)
    if PLAN.causal:
        count = pipe.skip(PLAN, pipeline, count, 2 * PLAN.group * gl.minimum(steps, TILE))
        for _ in range(PLAN.group * gl.minimum(steps - TILE, 1)):
            count, totals = _key_step(PLAN, pipeline, count, held, totals, True, KEYS, VALUES)
        steps -= TILE + 1
    for _ in range(PLAN.group * steps):
        count, totals = _key_step(PLAN, pipeline, count, held, totals, False, KEYS, VALUES)
    if PLAN.by_gradient:
        # It may still be reading the tile that this one is about to overwrite.
        pipe.await_other_warpgroup()
    if KEYS:
        tiles.store(PLAN, pipeline, dense[0], block, TILE, _scaled(PLAN, totals[0]), held[0])
    if VALUES:
        tiles.store(PLAN, pipeline, dense[1], block, TILE, totals[1], held[1])
    return count


@gluon.jit
def _key_step(
    PLAN: gl.constexpr, pipeline: Pipeline, count: int, held: gl.tuple, totals: gl.tuple, DIAGONAL: gl.constexpr,
    KEYS: gl.constexpr, VALUES: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Queries past the end need no mask: they, their gradients and their statistics all arrive as zeros."""
    key_total, value_total = totals
    query = pipe.await_tile(PLAN, pipeline, count)
    scores = tiles.start_inner(PLAN, pipeline, held[0], count)
    grad = pipe.await_tile(PLAN, pipeline, count + 1)
    if KEYS:
        weight_grads = tiles.start_inner(PLAN, pipeline, held[1], count + 1)
    log_sum = _statistic(PLAN, pipeline, count)
    weights = gl.exp2(tiles.await_inner(PLAN, scores, 1 if KEYS else 0) * PLAN.scale - log_sum)
    if DIAGONAL:
        weights = gl.where(tiles.row_numbers(PLAN)[:, None] <= tiles.column_numbers(PLAN)[None, :], weights, 0.0)
    if VALUES and PLAN.overlapped:
        value_total = tiles.start_sum(PLAN, value_total, weights, grad)
    if KEYS:
        if not PLAN.overlapped:
            tiles.keep_order(count)
        delta = _statistic(PLAN, pipeline, count + 1)
        score_grads = weights * (tiles.await_inner(PLAN, weight_grads, 1 if VALUES and PLAN.overlapped else 0) - delta)
    if VALUES and not PLAN.overlapped:
        value_total = tiles.start_sum(PLAN, value_total, weights, grad)
    if KEYS:
        key_total = tiles.await_sum(PLAN, tiles.start_sum(PLAN, key_total, score_grads, query))
    if VALUES:
        value_total = tiles.await_sum(PLAN, value_total)
    pipe.release(PLAN, pipeline, count)
    pipe.release(PLAN, pipeline, count + 1)
    return count + 2, (key_total, value_total)


@gluon.jit
def _statistic(PLAN: gl.constexpr, pipeline: Pipeline, count: int) -> gl.tensor:
    numbers = pipeline.ring.statistics.index(pipe.place_of(PLAN, count))
    return numbers.load(gl.SliceLayout(0, product_layout(ROWS)))[None, :]
