"""Flash attention over packed segments, with grouped key heads, for Hopper.

Each warpgroup holds 64 tokens of a block, and computes softmax while the tensor cores run its own or another's
matmuls. attention_pipeline.py feeds them. Backward is two kernels and adds nothing atomically, so it is deterministic.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from qvltrain_kernels.attention import Segments
from qvltrain_kernels.attention_pipeline import (
    NO_TASK, REST, ROWS, Block, Pipeline, Plan, await_task, await_tile, block_of, copy_layout, descriptors,
    finish_task, held_index, tile_at, last_tile, load, open_pipeline, parent, place_of, product_layout, release, skip,
    synchronize,
)  # fmt: skip
from qvltrain_kernels.branches import Branches
from qvltrain_kernels.rope_triton import dense_heads

LOG2_E = gl.constexpr(1.4426950408889634)

# For the forward kernel, the queries' gradient, and the keys' and values' gradients; by head size, timed on an H100.
TILINGS: dict[int, list[dict[str, Any]]] = {
    64: [
        dict(warpgroups=3, streamed=128, ring=8, slots=2, turns=True),
        dict(warpgroups=2, streamed=64, ring=8, slots=2, in_registers=True),
        dict(warpgroups=2, streamed=64, ring=8, slots=2, in_registers=True),
    ],
    80: [
        dict(warpgroups=2, streamed=128, ring=8, slots=2, turns=True, in_registers=True),
        dict(warpgroups=2, streamed=64, ring=8, slots=2, in_registers=True),
        dict(warpgroups=2, streamed=64, ring=8, slots=2, in_registers=True),
    ],
    128: [
        dict(warpgroups=2, streamed=128, ring=5, slots=2, turns=True),
        dict(warpgroups=2, streamed=64, ring=6, slots=2, in_registers=True),
        dict(warpgroups=2, streamed=64, ring=6, slots=2),
    ],
    256: [
        dict(warpgroups=2, streamed=64, ring=4, slots=1, turns=True),
        dict(warpgroups=2, streamed=64, ring=3, slots=1),
        dict(warpgroups=2, streamed=64, ring=4, slots=1, by_gradient=True),
    ],
}


@gluon.constexpr_function
def _operand_layout(columns: int) -> Any:
    return gl.DotOperandLayout(0, product_layout(columns), 2)


@gluon.constexpr_function
def _named_barrier(operation: str, number: int) -> str:
    """Between two warpgroups. Triton itself uses the low numbers."""
    return f"bar.{operation} {8 + number}, 256"


@gluon.constexpr_function
def _constraints() -> str:
    return ",".join(["=r"] * 8 + ["r"] * 24)


@gluon.constexpr_function
def _exp2_code(poly: int, scale: float) -> str:
    def f(x):
        return f"{x:.12e}"
    lines = ["{ .reg .f32 y, r, t, p; .reg .b32 n;"]
    for i in range(8):
        if i >= poly:
            lines += [f"fma.rn.f32 y, ${8+i}, {f(scale)}, ${16+i}; ex2.approx.ftz.f32 ${i}, y;"]
        else:
            lines += [f"fma.rn.sat.f32 y, ${8+i}, {f(scale/250)}, ${24+i}; fma.rn.f32 r, y, {f(250)}, {f(12582912-125)};",
                      f"sub.rn.f32 t, {f(12582912-125)}, r; fma.rn.f32 t, y, {f(250)}, t;",
                      f"fma.rn.f32 p, t, {f(0.05517166)}, {f(0.24261113)}; fma.rn.f32 p, p, t, {f(0.69326097)}; fma.rn.f32 p, p, t, {f(0.99992806)};",
                      f"shl.b32 n, r, 23; mov.b32 ${i}, p; add.s32 ${i}, ${i}, n;"]
    return " ".join(lines) + " }"


@gluon.jit
def _rows(PLAN: gl.constexpr) -> gl.tensor:
    return gl.arange(0, ROWS, gl.SliceLayout(1, product_layout(PLAN.streamed)))


@gluon.jit
def _columns(PLAN: gl.constexpr) -> gl.tensor:
    return gl.arange(0, PLAN.streamed, gl.SliceLayout(0, product_layout(PLAN.streamed)))


@gluon.jit
def _hold(PLAN: gl.constexpr, pipeline: Pipeline, index: int) -> gl.base_value:
    """A held tile in registers, or else just its index."""
    if PLAN.in_registers:
        tile = tile_at(pipeline.held, index)
        main = tile[0].load(_operand_layout(PLAN.streamed))
        return main, tile[1].load(_operand_layout(PLAN.streamed)) if PLAN.parts == 2 else main
    else:
        return index


@gluon.jit
def _accumulator(COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.zeros([ROWS, COLUMNS], gl.float32, product_layout(COLUMNS))


@gluon.jit
def _zeros(PLAN: gl.constexpr) -> gl.tuple:
    return _accumulator(PLAN.main), _accumulator(REST)


@gluon.jit
def _start_inner(PLAN: gl.constexpr, pipeline: Pipeline, held: gl.base_value, count: int) -> gl.base_value:
    """held @ streamed', for a tile of the ring that has arrived."""
    # The shift gives zero. The compiler would otherwise work out all addresses in the held tile ahead, and spill them.
    left = held if PLAN.in_registers else tile_at(pipeline.held, held + (count >> 31))
    right = tile_at(pipeline.ring, place_of(PLAN, count))
    product = _accumulator(PLAN.streamed)
    product = warpgroup_mma(left[0], right[0].permute((1, 0)), product, use_acc=False, is_async=True)
    if PLAN.parts == 2:
        product = warpgroup_mma(left[1], right[1].permute((1, 0)), product, is_async=True)
    return product


@gluon.jit
def _await_inner(PLAN: gl.constexpr, product: gl.base_value, LATER: gl.constexpr) -> gl.tensor:
    """LATER counts the matmuls that were started after it, and may go on."""
    return warpgroup_mma_wait(LATER * PLAN.parts, deps=[product])


@gluon.jit
def _start_sum(PLAN: gl.constexpr, total: gl.tuple, weights: gl.tensor, tile: gl.tuple) -> gl.tuple:
    """total + weights @ tile"""
    main = warpgroup_mma(gl.convert_layout(weights, _operand_layout(PLAN.main), True), tile[0], total[0], is_async=True)
    rest = total[1]
    if PLAN.parts == 2:
        rest = warpgroup_mma(gl.convert_layout(weights, _operand_layout(REST), True), tile[1], rest, is_async=True)
    return main, rest


@gluon.jit
def _await_sum(PLAN: gl.constexpr, total: gl.tuple) -> gl.tuple:
    if PLAN.parts == 2:
        return warpgroup_mma_wait(0, deps=[total[0], total[1]])
    else:
        return warpgroup_mma_wait(0, deps=[total[0]]), total[1]


@gluon.jit
def _scaled(total: gl.tuple, factors: gl.tensor) -> gl.tuple:
    main = total[0] * gl.convert_layout(factors, gl.SliceLayout(1, total[0].type.layout), True)[:, None]
    return main, total[1] * gl.convert_layout(factors, gl.SliceLayout(1, total[1].type.layout), True)[:, None]


@gluon.jit
def _store(PLAN: gl.constexpr, target: gl.tensor, block: Block, first: int, total: gl.tuple, tile: gl.tuple) -> None:
    """By way of a held tile that is no longer needed, so that each thread writes whole sectors."""
    target += ((block.start + first).to(gl.int64) * PLAN.heads + block.head) * PLAN.dim
    for part in gl.static_range(gl.constexpr(PLAN.parts)):
        tile[part].store(total[part].to(tile[part].dtype))
    for part in gl.static_range(gl.constexpr(PLAN.parts)):
        _write(PLAN, target, block.length - first, tile[part], part * PLAN.main)


@gluon.jit
def _write(PLAN: gl.constexpr, target: gl.tensor, rows: int, source: gl.base_value, FIRST: gl.constexpr) -> None:
    layout: gl.constexpr = copy_layout(source.shape[1])
    row = gl.arange(0, ROWS, gl.SliceLayout(1, layout))[:, None]
    column = FIRST + gl.arange(0, source.shape[1], gl.SliceLayout(0, layout))[None, :]
    gl.store(target + row * (PLAN.heads * PLAN.dim) + column, source.load(layout), (row < rows) & (column < PLAN.dim))


@gluon.jit
def _take_turn(PLAN: gl.constexpr, PART: gl.constexpr) -> None:
    if PLAN.turns:
        synchronize(_named_barrier("sync", PART))


@gluon.jit
def _pass_turn(PLAN: gl.constexpr, PART: gl.constexpr) -> None:
    if PLAN.turns:
        synchronize(_named_barrier("arrive", (PART + 1) % PLAN.warpgroups))


@gluon.jit
def _keep_order(PLAN: gl.constexpr, count: int) -> None:
    """A branch that is never taken. Without one, ptxas puts the next wait for a matmul before the work that hides it."""
    if PLAN.ordered:
        code: gl.constexpr = "{ .reg .pred p; spin: setp.lt.s32 p, $1, 0; @p nanosleep.u32 1; @p bra.uni spin; mov.u32 $0, 0; }"
        gl.inline_asm_elementwise(code, "=r,r", [count], gl.int32, is_pure=False, pack=1)


@gluon.jit
def _online_softmax(PLAN: gl.constexpr, scores: gl.tensor, shift: gl.tensor, last: gl.tensor) -> gl.tuple:
    """The weights of each row's keys up to its `last`, the new shift, and the factor that brings old sums to it."""
    scale: gl.constexpr = PLAN.dim**-0.5 * LOG2_E
    scores = gl.where(_columns(PLAN)[None, :] <= last[:, None], scores, float("-inf"))
    largest = gl.maximum(shift, gl.max(scores, 1) * scale)
    return gl.exp2(scores * scale - largest[:, None]), largest, gl.exp2(shift - largest)


@gluon.jit
def _lane_sums(weights: gl.tensor) -> gl.tensor:
    """[rows, 4]: what each of a row's four threads holds. Adding those up can wait until the block ends."""
    sums = gl.sum(gl.sum(weights.reshape(ROWS, weights.shape[1] // 8, 4, 2), 1), 2)
    return sums


@gluon.jit
def _forward_step(
    PLAN: gl.constexpr, PART: gl.constexpr, pipeline: Pipeline, query: gl.tuple, state: gl.tuple, last: gl.base_value
) -> gl.tuple:
    """One tile's weights, while the tensor cores apply those of the tile before. Without `last`, the shift stays."""
    count, output, total, shift, pending = state
    await_tile(PLAN, pipeline, count + 1)
    value = await_tile(PLAN, pipeline, count)
    _take_turn(PLAN, PART)
    scores = _start_inner(PLAN, pipeline, query, count + 1)
    output = _start_sum(PLAN, output, pending, value)
    _pass_turn(PLAN, PART)
    scores = _await_inner(PLAN, scores, 1)
    release(PLAN, pipeline, count + 1)
    if last is None:
        if PLAN.poly:
            scale: gl.constexpr = PLAN.dim**-0.5 * LOG2_E
            weights = gl.inline_asm_elementwise(_exp2_code(PLAN.poly, scale), _constraints(), [scores, -shift[:, None], ((125 - shift) / 250)[:, None]], gl.float32, is_pure=True, pack=8)
        else:
            weights = gl.exp2(scores * (PLAN.dim**-0.5 * LOG2_E) - shift[:, None])
    else:
        weights, shift, fade = _online_softmax(PLAN, scores, shift, last)
        total *= gl.convert_layout(fade, gl.SliceLayout(1, total.type.layout), True)[:, None]
    total += _lane_sums(weights)
    _keep_order(PLAN, count)
    output = _await_sum(PLAN, output)
    release(PLAN, pipeline, count)
    if last is not None:
        output = _scaled(output, fade)
    return count + 2, output, total, shift, weights.to(pending.dtype)


@gluon.jit
def _forward_block(
    PLAN: gl.constexpr, PART: gl.constexpr, pipeline: Pipeline, task: int, turn: int, count: int, tensors: gl.tuple
) -> int:
    """Softmax is the same whatever is subtracted from the scores, as long as nothing overflows.

    So only the masked keys go through the online softmax. Their largest score then serves all the others, which need
    no maximum and no rescaling. A block whose weights come near overflow gets a second try, with the online one alone.
    """
    outputs, log_sums, tokens = tensors
    block, index = block_of(PLAN, pipeline, task), held_index(PLAN, turn, 0, PART)
    query, token = _hold(PLAN, pipeline, index), block.offset + PART * ROWS + _rows(PLAN)
    length, link, first = block.length, block.link, last_tile(PLAN, block)
    last = token if PLAN.causal else gl.full_like(token, length - 1)
    masked = block.offset // PLAN.streamed * PLAN.streamed if PLAN.causal else first

    key = await_tile(PLAN, pipeline, count)
    _take_turn(PLAN, PART)
    scores = _start_inner(PLAN, pipeline, query, count)
    _pass_turn(PLAN, PART)
    scores = _await_inner(PLAN, scores, 0)
    release(PLAN, pipeline, count)
    weights, shift, _ = _online_softmax(PLAN, scores, gl.full_like(token, -3e38, dtype=gl.float32), last - first)
    state = count + 1, _zeros(PLAN), _lane_sums(weights), shift, weights.to(key[0].dtype)
    first -= PLAN.streamed
    while length > 0:
        while first >= masked * (1 - task % 2):
            state = _forward_step(PLAN, PART, pipeline, query, state, last - first)
            first -= PLAN.streamed
        while first >= 0:
            state = _forward_step(PLAN, PART, pipeline, query, state, None)
            first -= PLAN.streamed
        _start, length, link = parent(pipeline, link)
        first = (length - 1) // PLAN.streamed * PLAN.streamed
        last, masked = gl.full_like(token, length - 1), first
    count, output, lanes, shift, pending = state
    output = _start_sum(PLAN, output, pending, await_tile(PLAN, pipeline, count))
    total = gl.convert_layout(gl.sum(lanes, 1), shift.type.layout, True)
    pipeline.held.statistics.index(turn % PLAN.slots * PLAN.stack + PART).store(total)
    gl.store(log_sums + block.head * tokens + block.start + token, shift + gl.log2(total), token < block.length)
    output = _await_sum(PLAN, output)
    release(PLAN, pipeline, count)
    _store(PLAN, outputs, block, block.offset + PART * ROWS, _scaled(output, 1 / total), tile_at(pipeline.held, index))
    return count + 1


@gluon.jit
def _query_step(
    PLAN: gl.constexpr, pipeline: Pipeline, count: int, held: gl.tuple, total: gl.tuple, last: gl.base_value
) -> gl.tuple:
    query, grad, log_sum, delta = held
    key = await_tile(PLAN, pipeline, count)
    scores = _start_inner(PLAN, pipeline, query, count)
    await_tile(PLAN, pipeline, count + 1)
    weight_grads = _start_inner(PLAN, pipeline, grad, count + 1)
    weights = gl.exp2(_await_inner(PLAN, scores, 1) * (PLAN.dim**-0.5 * LOG2_E) - log_sum[:, None])
    if last is not None:
        weights = gl.where(_columns(PLAN)[None, :] <= last[:, None], weights, 0.0)
    _keep_order(PLAN, count)
    score_grads = weights * (_await_inner(PLAN, weight_grads, 0) - delta[:, None])
    total = _start_sum(PLAN, total, score_grads.to(key[0].dtype), key)
    release(PLAN, pipeline, count + 1)
    total = _await_sum(PLAN, total)
    release(PLAN, pipeline, count)
    return count + 2, total


@gluon.jit
def _query_step2(
    PLAN: gl.constexpr, PART: gl.constexpr, pipeline: Pipeline, count: int, held: gl.tuple, total: gl.tuple, pending: gl.base_value, last: gl.base_value
) -> gl.tuple:
    query, grad, log_sum, delta = held
    key = await_tile(PLAN, pipeline, count)
    await_tile(PLAN, pipeline, count + 1)
    _take_turn(PLAN, PART)
    scores = _start_inner(PLAN, pipeline, query, count)
    weight_grads = _start_inner(PLAN, pipeline, grad, count + 1)
    if pending is not None:
        total = _start_sum(PLAN, total, pending, tile_at(pipeline.ring, place_of(PLAN, count - 2)))
    _pass_turn(PLAN, PART)
    weights = gl.exp2(_await_inner(PLAN, scores, 1 + (pending is not None)) * (PLAN.dim**-0.5 * LOG2_E) - log_sum[:, None])
    if last is not None:
        weights = gl.where(_columns(PLAN)[None, :] <= last[:, None], weights, 0.0)
    _keep_order(PLAN, count)
    score_grads = weights * (_await_inner(PLAN, weight_grads, 0 + (pending is not None)) - delta[:, None])
    release(PLAN, pipeline, count + 1)
    if pending is not None:
        total = _await_sum(PLAN, total)
        release(PLAN, pipeline, count - 2)
    return count + 2, total, score_grads.to(key[0].dtype)


@gluon.jit
def _row_products(PLAN: gl.constexpr, left: gl.base_value, right: gl.base_value) -> gl.tensor:
    layout: gl.constexpr = _operand_layout(PLAN.streamed)
    sums = gl.sum(left.load(layout).to(gl.float32) * right.load(layout).to(gl.float32), 1)
    return gl.convert_layout(sums, gl.SliceLayout(1, product_layout(PLAN.streamed)), True)


@gluon.jit
def _query_block(
    PLAN: gl.constexpr, PART: gl.constexpr, pipeline: Pipeline, task: int, turn: int, count: int, tensors: gl.tuple
) -> int:
    """Also writes `deltas`, each token's output · gradient, which the next kernel needs too."""
    query_grads, log_sums, deltas, tokens = tensors
    block = block_of(PLAN, pipeline, task)
    own = block.offset + PART * ROWS
    token = own + _rows(PLAN)
    statistic = block.head * tokens + block.start + token
    log_sum = gl.load(log_sums + statistic, token < block.length, 0.0)
    query, grad = held_index(PLAN, turn, 0, PART), held_index(PLAN, turn, 1, PART)

    count = skip(PLAN, pipeline, count, PART)
    output = await_tile(PLAN, pipeline, count)
    delta = _row_products(PLAN, output[0], pipeline.held.mains.index(grad))
    if PLAN.parts == 2:
        delta += _row_products(PLAN, output[1], pipeline.held.rests.index(grad))
    gl.store(deltas + statistic, delta, token < block.length)
    count = skip(PLAN, pipeline, count, PLAN.stack - PART)

    held, total = (_hold(PLAN, pipeline, query), _hold(PLAN, pipeline, grad), log_sum, delta), _zeros(PLAN)
    length, link, first = block.length, block.link, last_tile(PLAN, block)
    last = gl.full_like(token, length - 1)
    if PLAN.causal:
        count = skip(PLAN, pipeline, count, 2 * gl.maximum(first - own, 0) // ROWS)
        for _ in range(gl.maximum(first - own, 0) // ROWS):
            _take_turn(PLAN, PART)
            _pass_turn(PLAN, PART)
        first, last = gl.minimum(first, own), token
    if PLAN.early:
        count, total, pending = _query_step2(PLAN, PART, pipeline, count, held, total, None, last - first)
        while length > 0:
            for _ in range(first // ROWS):
                count, total, pending = _query_step2(PLAN, PART, pipeline, count, held, total, pending, None)
            _start, length, link = parent(pipeline, link)
            first, last = (length - 1) // ROWS * ROWS, gl.full_like(token, length - 1)
            if length > 0:
                count, total, pending = _query_step2(PLAN, PART, pipeline, count, held, total, pending, last - first)
        total = _await_sum(PLAN, _start_sum(PLAN, total, pending, tile_at(pipeline.ring, place_of(PLAN, count - 2))))
        release(PLAN, pipeline, count - 2)
    else:
      while length > 0:
        count, total = _query_step(PLAN, pipeline, count, held, total, last - first)
        for _ in range(first // ROWS):
            count, total = _query_step(PLAN, pipeline, count, held, total, None)
        _start, length, link = parent(pipeline, link)
        first, last = (length - 1) // ROWS * ROWS, gl.full_like(token, length - 1)
    _store(PLAN, query_grads, block, own, (total[0] * PLAN.dim**-0.5, total[1] * PLAN.dim**-0.5), tile_at(pipeline.held, query))
    return count


@gluon.jit
def _statistic(PLAN: gl.constexpr, pipeline: Pipeline, count: int) -> gl.tensor:
    return pipeline.ring.statistics.index(place_of(PLAN, count)).load(gl.SliceLayout(0, product_layout(ROWS)))[None, :]


@gluon.jit
def _key_step(
    PLAN: gl.constexpr, pipeline: Pipeline, count: int, held: gl.tuple, totals: gl.tuple, DIAGONAL: gl.constexpr,
    KEYS: gl.constexpr, VALUES: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Queries past the end need no mask: they, their gradients and their statistics all arrive as zeros."""
    key_total, value_total = totals
    query = await_tile(PLAN, pipeline, count)
    scores = _start_inner(PLAN, pipeline, held[0], count)
    grad = await_tile(PLAN, pipeline, count + 1)
    if KEYS:
        weight_grads = _start_inner(PLAN, pipeline, held[1], count + 1)
    log_sum = _statistic(PLAN, pipeline, count)
    weights = gl.exp2(_await_inner(PLAN, scores, 1 if KEYS else 0) * (PLAN.dim**-0.5 * LOG2_E) - log_sum)
    if DIAGONAL:
        weights = gl.where(_rows(PLAN)[:, None] <= _columns(PLAN)[None, :], weights, 0.0)
    if VALUES and PLAN.early:
        value_total = _start_sum(PLAN, value_total, weights.to(grad[0].dtype), grad)
    if KEYS:
        _keep_order(PLAN, count)
        delta = _statistic(PLAN, pipeline, count + 1)
        score_grads = weights * (_await_inner(PLAN, weight_grads, 1 if VALUES and PLAN.early else 0) - delta)
    if VALUES and not PLAN.early:
        value_total = _start_sum(PLAN, value_total, weights.to(grad[0].dtype), grad)
    if KEYS:
        key_total = _await_sum(PLAN, _start_sum(PLAN, key_total, score_grads.to(query[0].dtype), query))
    if VALUES:
        value_total = _await_sum(PLAN, value_total)
    release(PLAN, pipeline, count)
    release(PLAN, pipeline, count + 1)
    return count + 2, (key_total, value_total)


@gluon.jit
def _key_block(
    PLAN: gl.constexpr, PART: gl.constexpr, pipeline: Pipeline, task: int, turn: int, count: int, tensors: gl.tuple
) -> int:
    KEYS: gl.constexpr = not PLAN.by_gradient or PART == 0
    VALUES: gl.constexpr = not PLAN.by_gradient or PART == 1
    TILE: gl.constexpr = PART % PLAN.stack
    block = block_of(PLAN, pipeline, task)
    key, value = held_index(PLAN, turn, 0, TILE), held_index(PLAN, turn, 1, TILE)
    held, totals = (_hold(PLAN, pipeline, key), _hold(PLAN, pipeline, value)), (_zeros(PLAN), _zeros(PLAN))
    tiles = gl.cdiv(block.length + block.link - (block.offset if PLAN.causal else 0), ROWS)
    if PLAN.causal:
        count = skip(PLAN, pipeline, count, 2 * PLAN.group * gl.minimum(tiles, TILE))
        for _ in range(PLAN.group * gl.minimum(tiles - TILE, 1)):
            count, totals = _key_step(PLAN, pipeline, count, held, totals, True, KEYS, VALUES)
        tiles -= TILE + 1
    for _ in range(PLAN.group * tiles):
        count, totals = _key_step(PLAN, pipeline, count, held, totals, False, KEYS, VALUES)
    if PLAN.by_gradient:
        # The other warpgroup may still be reading the tile that this one is about to overwrite.
        synchronize(_named_barrier("sync", 0))
    own = block.offset + TILE * ROWS
    if KEYS:
        _store(PLAN, tensors[0], block, own, (totals[0][0] * PLAN.dim**-0.5, totals[0][1] * PLAN.dim**-0.5), tile_at(pipeline.held, key))
    if VALUES:
        _store(PLAN, tensors[1], block, own, totals[1], tile_at(pipeline.held, value))
    return count


@gluon.jit
def _work(PLAN: gl.constexpr, PART: gl.constexpr, KERNEL: gl.constexpr, pipeline: Pipeline, tensors: gl.tuple) -> None:
    turn, count = gl.to_tensor(0), gl.to_tensor(0)
    if PART == PLAN.warpgroups - 1:
        _pass_turn(PLAN, PART)
    task = await_task(PLAN, pipeline, turn)
    while task != NO_TASK:
        if KERNEL == 0:
            count = _forward_block(PLAN, PART, pipeline, task, turn, count, tensors)
        elif KERNEL == 1:
            count = _query_block(PLAN, PART, pipeline, task, turn, count, tensors)
        else:
            count = _key_block(PLAN, PART, pipeline, task, turn, count, tensors)
        finish_task(PLAN, pipeline, turn)
        turn += 1
        task = await_task(PLAN, pipeline, turn)
    if PART == 0:
        _take_turn(PLAN, PART)


@gluon.jit
def _run(
    PLAN: gl.constexpr, KERNEL: gl.constexpr, held: gl.tuple, streamed: gl.tuple, tensors: gl.tuple,
    blocks: gl.tensor, rows: int, branched: int, tickets: gl.tensor,
) -> None:  # fmt: skip
    pipeline = open_pipeline(PLAN, held[0][0].dtype, len(held), blocks, branched)
    if PLAN.warpgroups == 2:
        gl.warp_specialize([
            (_work, (PLAN, 0, KERNEL, pipeline, tensors)),
            (_work, (PLAN, 1, KERNEL, pipeline, tensors)),
            (load, (PLAN, pipeline, tickets, rows, held, streamed, KERNEL == 2, KERNEL == 0)),
        ], [4, 1], [240, 24])  # fmt: skip
    else:
        gl.warp_specialize([
            (_work, (PLAN, 0, KERNEL, pipeline, tensors)),
            (_work, (PLAN, 1, KERNEL, pipeline, tensors)),
            (_work, (PLAN, 2, KERNEL, pipeline, tensors)),
            (load, (PLAN, pipeline, tickets, rows, held, streamed, KERNEL == 2, KERNEL == 0)),
        ], [4, 4, 1], [160, 160, 32])  # fmt: skip


_kernel = gluon.jit(do_not_specialize=["tokens", "rows", "branched"])


@_kernel
def attention_forward(
    queries: gl.base_value, query_rests: gl.base_value, keys: gl.base_value, key_rests: gl.base_value, values: gl.base_value, value_rests: gl.base_value,
    outputs: gl.tensor, log_sums: gl.tensor,
    tokens: int, blocks: gl.tensor, rows: int, branched: int, tickets: gl.tensor, PLAN: gl.constexpr,
) -> None:  # fmt: skip
    held, streamed = ((queries, query_rests),), ((keys, key_rests), (values, value_rests))
    _run(PLAN, 0, held, streamed, (outputs, log_sums, tokens), blocks, rows, branched, tickets)


@_kernel
def attention_query_gradient(
    queries: gl.base_value, query_rests: gl.base_value, grads: gl.base_value, grad_rests: gl.base_value,
    keys: gl.base_value, key_rests: gl.base_value, values: gl.base_value, value_rests: gl.base_value, outputs: gl.base_value, output_rests: gl.base_value,
    query_grads: gl.tensor, log_sums: gl.tensor, deltas: gl.tensor,
    tokens: int, blocks: gl.tensor, rows: int, branched: int, tickets: gl.tensor, PLAN: gl.constexpr,
) -> None:  # fmt: skip
    held = (queries, query_rests), (grads, grad_rests)
    streamed = (keys, key_rests), (values, value_rests), (outputs, output_rests)
    _run(PLAN, 1, held, streamed, (query_grads, log_sums, deltas, tokens), blocks, rows, branched, tickets)


@_kernel
def attention_key_gradients(
    keys: gl.base_value, key_rests: gl.base_value, values: gl.base_value, value_rests: gl.base_value,
    queries: gl.base_value, query_rests: gl.base_value, grads: gl.base_value, grad_rests: gl.base_value,
    key_grads: gl.tensor, value_grads: gl.tensor, log_sums: gl.tensor, deltas: gl.tensor,
    tokens: int, blocks: gl.tensor, rows: int, branched: int, tickets: gl.tensor, PLAN: gl.constexpr,
) -> None:  # fmt: skip
    held = (keys, key_rests), (values, value_rests)
    streamed = (queries, query_rests), (grads, grad_rests), log_sums, deltas, tokens
    _run(PLAN, 2, held, streamed, (key_grads, value_grads), blocks, rows, branched, tickets)


KERNELS = attention_forward, attention_query_gradient, attention_key_gradients


@functools.cache
def _multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def _launch(
    number: int, held: list[Tensor], streamed: list[Tensor], others: list[Tensor], segments: Segments, causal: bool
) -> None:
    (tokens, heads, dim), device = held[0].shape, held[0].device
    group = max(heads, streamed[0].shape[1]) // min(heads, streamed[0].shape[1])
    plan = Plan(dim, heads, group, causal, **TILINGS[min(size for size in TILINGS if size >= dim)][number])
    # Descriptors need a CUDA context, which autograd's thread may lack until it has launched something: these zeros.
    tickets = torch.zeros(1, dtype=torch.int32, device=device)
    sources = [one for tensor in held for one in descriptors(tensor, ROWS.value, plan)]
    sources += [one for tensor in streamed for one in descriptors(tensor, plan.streamed, plan)]
    blocks = segments.blocks(device, plan.held, ("after" if number == 2 else "before") if causal else "all")
    KERNELS[number][(min(len(blocks) * heads, _multiprocessors(device)),)](
        *sources, *others, tokens, blocks, len(blocks), int(isinstance(segments, Branches)), tickets, plan, maxnreg=plan.registers
    )


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, segments: Segments, causal: bool) -> Tensor:
        query, key, value = dense_heads(query), dense_heads(key), dense_heads(value)
        output, log_sums = query.new_empty(query.shape), query.new_empty(query.shape[1], len(query), dtype=torch.float32)
        _launch(0, [query], [key, value], [output, log_sums], segments, causal)
        ctx.save_for_backward(query, key, value, output, log_sums)
        ctx.layout = segments, causal
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, log_sums = ctx.saved_tensors
        grad, deltas = grad.contiguous(), torch.empty_like(log_sums)
        query_grad, key_grad, value_grad = (tensor.new_empty(tensor.shape) for tensor in (query, key, value))
        _launch(1, [query, grad], [key, value, output], [query_grad, log_sums, deltas], *ctx.layout)
        _launch(2, [key, value], [query, grad], [key_grad, value_grad, log_sums, deltas], *ctx.layout)
        return query_grad, key_grad, value_grad, None, None


def gluon_attention(query: Tensor, key: Tensor, value: Tensor, segments: Segments, causal: bool) -> Tensor:
    return _Attention.apply(query, key, value, segments, causal)
