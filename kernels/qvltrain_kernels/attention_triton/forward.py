"""The forward kernel.

Softmax is the same whatever is subtracted from the scores, as long as nothing overflows. So only the masked keys go
through the online softmax. Their largest score then serves all the others, which need no maximum and no rescaling.
A block whose weights come near overflow gets a second try, with the online softmax alone.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from qvltrain_kernels.attention_triton import pipeline as pipe
from qvltrain_kernels.attention_triton import tiles
from qvltrain_kernels.attention_triton.pipeline import Pipeline
from qvltrain_kernels.attention_triton.plan import ROWS

# Finite, since a row may see none of the first tile's keys.
LOWEST = gl.constexpr(-3e38)


@pipe.kernel
def _forward(
    queries: gl.base_value, query_rests: gl.base_value, keys: gl.base_value, key_rests: gl.base_value,
    values: gl.base_value, value_rests: gl.base_value, outputs: gl.tensor, log_sums: gl.tensor,
    tokens: int, blocks: gl.tensor, rows: int, tickets: gl.tensor, PLAN: gl.constexpr,
) -> None:  # fmt: skip
    held, streamed = ((queries, query_rests),), ((keys, key_rests), (values, value_rests))
    pipe.run(PLAN, _block, pipe.send_keys, held, streamed, (outputs, log_sums, tokens), blocks, rows, tickets, True)


@gluon.jit
def _block(
    PLAN: gl.constexpr, PART: gl.constexpr, pipeline: Pipeline, task: int, turn: int, count: int, dense: gl.tuple
) -> int:
    outputs, log_sums, tokens = dense
    block, query = pipe.block_of(PLAN, pipeline, task), pipe.held_index(PLAN, turn, 0, PART)
    token = block.offset + PART * ROWS + tiles.row_numbers(PLAN)
    length, link, first = block.length, block.link, pipe.last_tile(PLAN, block)
    last = token if PLAN.causal else gl.full_like(token, length - 1)
    masked = block.offset // PLAN.streamed * PLAN.streamed if PLAN.causal else first

    pipe.await_tile(PLAN, pipeline, count)
    pipe.take_baton(PLAN, PART)
    scores = tiles.start_inner(PLAN, pipeline, query, count)
    pipe.pass_baton(PLAN, PART)
    scores = tiles.await_inner(PLAN, scores, 0)
    pipe.release(PLAN, pipeline, count)
    weights, shift, _fade = _online_softmax(PLAN, scores, gl.full_like(token, LOWEST, dtype=gl.float32), last - first)
    state = count + 1, tiles.zeros(PLAN), _lane_sums(weights), shift, weights.to(outputs.dtype.element_ty)
    first -= PLAN.streamed

    while length > 0:
        while first >= (masked if task % 2 == 0 else 0):
            state = _step(PLAN, PART, pipeline, query, state, last - first)
            first -= PLAN.streamed
        while first >= 0:
            state = _step(PLAN, PART, pipeline, query, state, None)
            first -= PLAN.streamed
        _start, length, link = pipe.parent(pipeline, link)
        first = (length - 1) // PLAN.streamed * PLAN.streamed
        last, masked = gl.full_like(token, length - 1), first

    count, output, lanes, shift, pending = state
    output = tiles.start_sum(PLAN, output, pending, pipe.await_tile(PLAN, pipeline, count))
    total = gl.convert_layout(gl.sum(lanes, 1), shift.type.layout, True)
    pipeline.held.statistics.index(query).store(total)
    gl.store(log_sums + block.head * tokens + block.start + token, shift + gl.log2(total), token < block.length)
    output = tiles.await_sum(PLAN, output)
    pipe.release(PLAN, pipeline, count)
    tiles.store(PLAN, pipeline, outputs, block, PART, _scaled(output, 1 / total), query)
    return count + 1


@gluon.jit
def _step(
    PLAN: gl.constexpr, PART: gl.constexpr, pipeline: Pipeline, query: int, state: gl.tuple, last: gl.tensor
) -> gl.tuple:
    """Computes one tile's weights, and applies those of the tile before. Without `last`, the shift stays."""
    count, output, lanes, shift, pending = state
    pipe.await_tile(PLAN, pipeline, count + 1)
    value = pipe.await_tile(PLAN, pipeline, count)
    pipe.take_baton(PLAN, PART)
    if PLAN.overlapped:
        scores = tiles.start_inner(PLAN, pipeline, query, count + 1)
        output = tiles.start_sum(PLAN, output, pending, value)
        pipe.pass_baton(PLAN, PART)
        scores = tiles.await_inner(PLAN, scores, 1)
        pipe.release(PLAN, pipeline, count + 1)
    else:
        output = tiles.await_sum(PLAN, tiles.start_sum(PLAN, output, pending, value))
        scores = tiles.await_inner(PLAN, tiles.start_inner(PLAN, pipeline, query, count + 1), 0)
        pipe.release(PLAN, pipeline, count)
        pipe.release(PLAN, pipeline, count + 1)
        tiles.keep_order(count)
    if last is None:
        weights = gl.exp2(scores * PLAN.scale - shift[:, None])
    else:
        weights, shift, fade = _online_softmax(PLAN, scores, shift, last)
        lanes = tiles.times_rows(lanes, fade)
    lanes += _lane_sums(weights)
    if PLAN.overlapped:
        tiles.keep_order(count)
        output = tiles.await_sum(PLAN, output)
        pipe.release(PLAN, pipeline, count)
    if last is not None:
        output = _scaled(output, fade)
    return count + 2, output, lanes, shift, weights.to(pending.dtype)


@gluon.jit
def _online_softmax(PLAN: gl.constexpr, scores: gl.tensor, shift: gl.tensor, last: gl.tensor) -> gl.tuple:
    """The weights of each row's keys up to its `last`, the new shift, and the factor that brings old sums to it."""
    scores = gl.where(tiles.visible(PLAN, last), scores, float("-inf"))
    largest = gl.maximum(shift, gl.max(scores, 1) * PLAN.scale)
    return gl.exp2(scores * PLAN.scale - largest[:, None]), largest, gl.exp2(shift - largest)


@gluon.jit
def _lane_sums(weights: gl.tensor) -> gl.tensor:
    """[rows, 4]: what each of a row's four threads holds. Adding those up can wait until the block ends."""
    return gl.sum(gl.sum(weights.reshape(ROWS, weights.shape[1] // 8, 4, 2), 1), 2)


@gluon.jit
def _scaled(output: gl.tuple, factors: gl.tensor) -> gl.tuple:
    return tiles.times_rows(output[0], factors), tiles.times_rows(output[1], factors)
