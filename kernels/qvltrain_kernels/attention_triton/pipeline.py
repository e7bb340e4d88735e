"""How tiles reach the warpgroups.

One program stays on each multiprocessor. Its loader, a single warp, draws tasks from the table of `Segments.blocks`:
a task is one block of one head. For each it fills a slot with the tiles that the warpgroups hold, and streams the
other side through a ring. Barriers say when a slot or a place in the ring is full, and when it is free again.

Everywhere, `turn` counts the tasks that a program has had, and `count` the tiles that have gone through its ring.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from qvltrain_kernels.attention_triton.plan import FAR, REST, ROWS, tile_layout

NO_TASK = gl.constexpr(-1)
# The largest sums of weights that leave each weight in range, and room for its product with a value.
FP16_SUM_LIMIT, BF16_SUM_LIMIT = gl.constexpr(2.0**15), gl.constexpr(2.0**90)

# For the entry points, which must not be compiled anew for other counts.
kernel = gluon.jit(do_not_specialize=["tokens", "rows"])


class Buffers(NamedTuple):
    mains: Any
    rests: Any
    full: Any
    empty: Any
    statistics: Any  # a number for each token of a tile


class Pipeline(NamedTuple):
    held: Buffers
    ring: Buffers
    tasks: Any  # for each slot: twice the task's number, plus one on its second try
    blocks: Any


class Block(NamedTuple):
    head: Any
    start: Any
    length: Any
    offset: Any
    link: Any


@gluon.jit
def run(
    PLAN: gl.constexpr, WORK: gl.constexpr, SEND: gl.constexpr, held: gl.tuple, streamed: gl.tuple, dense: gl.tuple,
    blocks: gl.tensor, rows: int, tickets: gl.tensor, FORWARD: gl.constexpr = False,
) -> None:  # fmt: skip
    """For each task, the loader calls SEND with `streamed`, and each warpgroup calls WORK with `dense`."""
    slots = _buffers(PLAN, held[0][0].dtype, PLAN.slots, len(held) * PLAN.stack, ROWS, PLAN.slots * PLAN.stack)
    ring = _buffers(PLAN, held[0][0].dtype, PLAN.ring, 1, PLAN.streamed, PLAN.ring)
    tasks = gl.allocate_shared_memory(gl.int32, [PLAN.slots, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    hopper.fence_async_shared()
    pipeline = Pipeline(slots, ring, tasks, blocks)
    if PLAN.warpgroups == 2:
        gl.warp_specialize([
            (_work, (PLAN, WORK, 0, FORWARD, pipeline, dense)),
            (_work, (PLAN, WORK, 1, FORWARD, pipeline, dense)),
            (_load, (PLAN, SEND, FORWARD, pipeline, tickets, rows, held, streamed)),
        ], [4, 1], [240, 24])  # fmt: skip
    else:
        gl.warp_specialize([
            (_work, (PLAN, WORK, 0, FORWARD, pipeline, dense)),
            (_work, (PLAN, WORK, 1, FORWARD, pipeline, dense)),
            (_work, (PLAN, WORK, 2, FORWARD, pipeline, dense)),
            (_load, (PLAN, SEND, FORWARD, pipeline, tickets, rows, held, streamed)),
        ], [4, 4, 1], [160, 160, 32])  # fmt: skip


@gluon.jit
def _buffers(
    PLAN: gl.constexpr, dtype: gl.constexpr, PLACES: gl.constexpr, TILES: gl.constexpr, TOKENS: gl.constexpr,
    STATISTICS: gl.constexpr,
) -> Buffers:  # fmt: skip
    mains = gl.allocate_shared_memory(dtype, [PLACES * TILES, TOKENS, PLAN.main], tile_layout(PLAN.main))
    rests = mains
    if PLAN.parts == 2:
        rests = gl.allocate_shared_memory(dtype, [PLACES * TILES, TOKENS, REST], tile_layout(REST))
    full = gl.allocate_shared_memory(gl.int64, [PLACES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [PLACES, 1], mbarrier.MBarrierLayout())
    for place in gl.static_range(PLACES):
        mbarrier.init(full.index(place), count=1)
        mbarrier.init(empty.index(place), count=PLAN.warpgroups)
    statistics = gl.allocate_shared_memory(gl.float32, [STATISTICS, ROWS], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return Buffers(mains, rests, full, empty, statistics)


@gluon.jit
def block_of(PLAN: gl.constexpr, pipeline: Pipeline, task: int) -> Block:
    # Heads vary fastest, so that the table's order is the order of work.
    row = pipeline.blocks + 4 * (task // 2 // PLAN.heads)
    return Block(task // 2 % PLAN.heads, gl.load(row), gl.load(row + 1), gl.load(row + 2), gl.load(row + 3))


@gluon.jit
def parent(pipeline: Pipeline, link: int) -> gl.tuple:
    """The start, length and link of the segment that a segment continues; zeros if there is none."""
    row = pipeline.blocks + 4 * (link - 1)
    return gl.load(row, link > 0, 0), gl.load(row + 1, link > 0, 0), gl.load(row + 3, link > 0, 0)


@gluon.jit
def last_tile(PLAN: gl.constexpr, block: Block) -> int:
    """Where the last keys start that a block of queries sees. Keys are streamed from there backwards."""
    end = gl.minimum(block.offset + PLAN.held, block.length) if PLAN.causal else block.length
    return (end - 1) // PLAN.streamed * PLAN.streamed


@gluon.jit
def held_index(PLAN: gl.constexpr, turn: int, TENSOR: gl.constexpr, PART: gl.constexpr) -> int:
    return (TENSOR * PLAN.slots + turn % PLAN.slots) * PLAN.stack + PART


@gluon.jit
def place_of(PLAN: gl.constexpr, count: int) -> int:
    return (gl.cast(count, gl.uint32) % PLAN.ring).to(gl.int32)


@gluon.jit
def tile_at(buffers: Buffers, index: int) -> gl.tuple:
    return buffers.mains.index(index), buffers.rests.index(index)


@gluon.jit
def _task_in(pipeline: Pipeline, slot: int) -> int:
    return gl.max(pipeline.tasks.index(slot).load(gl.BlockedLayout([1], [32], [gl.num_warps()], [0])), 0)


@gluon.jit
def _execute(INSTRUCTION: gl.constexpr) -> None:
    gl.inline_asm_elementwise(INSTRUCTION + "; mov.u32 $0, 0;", "=r", [], gl.int32, is_pure=False, pack=1)


# The warpgroups' side. PART is a warpgroup's number.


@gluon.jit
def _work(
    PLAN: gl.constexpr, WORK: gl.constexpr, PART: gl.constexpr, FORWARD: gl.constexpr, pipeline: Pipeline,
    dense: gl.tuple,
) -> None:  # fmt: skip
    turn, count = gl.to_tensor(0), gl.to_tensor(0)
    if FORWARD and PLAN.warpgroups == PART + 1:
        pass_baton(PLAN, PART)
    task = _await_task(PLAN, pipeline, turn)
    while task != NO_TASK:
        count = WORK(PLAN, PART, pipeline, task, turn, count, dense)
        mbarrier.arrive(pipeline.held.empty.index(turn % PLAN.slots))
        turn += 1
        task = _await_task(PLAN, pipeline, turn)
    if FORWARD and PART == 0:
        take_baton(PLAN, PART)


@gluon.jit
def _await_task(PLAN: gl.constexpr, pipeline: Pipeline, turn: int) -> int:
    mbarrier.wait(pipeline.held.full.index(turn % PLAN.slots), turn // PLAN.slots & 1)
    return _task_in(pipeline, turn % PLAN.slots)


@gluon.jit
def await_tile(PLAN: gl.constexpr, pipeline: Pipeline, count: int) -> gl.tuple:
    phase = (gl.cast(count, gl.uint32) // PLAN.ring & 1).to(gl.int32)
    mbarrier.wait(pipeline.ring.full.index(place_of(PLAN, count)), phase)
    return tile_at(pipeline.ring, place_of(PLAN, count))


@gluon.jit
def release(PLAN: gl.constexpr, pipeline: Pipeline, count: int) -> None:
    mbarrier.arrive(pipeline.ring.empty.index(place_of(PLAN, count)))


@gluon.jit
def skip(PLAN: gl.constexpr, pipeline: Pipeline, count: int, tiles: int) -> int:
    for other in range(count, count + tiles):
        await_tile(PLAN, pipeline, other)
        release(PLAN, pipeline, other)
    return count + tiles


@gluon.constexpr_function
def _pair_barrier(operation: str, number: int) -> str:
    """Between two warpgroups. Triton itself uses the low numbers."""
    return f"bar.{operation} {8 + number}, 256"


@gluon.jit
def take_baton(PLAN: gl.constexpr, PART: gl.constexpr) -> None:
    """In an overlapped forward pass the warpgroups start their matmuls in rotation, which staggers their softmax."""
    if PLAN.overlapped:
        _execute(_pair_barrier("sync", PART))


@gluon.jit
def pass_baton(PLAN: gl.constexpr, PART: gl.constexpr) -> None:
    if PLAN.overlapped:
        _execute(_pair_barrier("arrive", (PART + 1) % PLAN.warpgroups))


@gluon.jit
def await_other_warpgroup() -> None:
    _execute(_pair_barrier("sync", 0))


# The loader's side.


@gluon.jit
def _load(
    PLAN: gl.constexpr, SEND: gl.constexpr, FORWARD: gl.constexpr, pipeline: Pipeline, tickets: gl.tensor, rows: int,
    held: gl.tuple, streamed: gl.tuple,
) -> None:  # fmt: skip
    turn, finished, count = 0, 0, 0
    drawn = _draw(PLAN, pipeline, tickets, rows)
    while (drawn != NO_TASK) | (finished < turn):
        task = drawn
        if (drawn == NO_TASK) | (turn - finished == PLAN.slots):
            mbarrier.wait(pipeline.held.empty.index(finished % PLAN.slots), finished // PLAN.slots & 1)
            if FORWARD:
                task = _second_try_or(PLAN, pipeline, finished % PLAN.slots, task)
            # The warpgroups have written their results over the slot's tiles.
            hopper.fence_async_shared()
            finished += 1
        if task != NO_TASK:
            block, full = block_of(PLAN, pipeline, task), _post(PLAN, pipeline, turn, task)
            mbarrier.expect(full, len(held) * PLAN.held * PLAN.token_bytes)
            for tensor in gl.static_range(gl.constexpr(len(held))):
                for part in gl.static_range(gl.constexpr(PLAN.stack)):
                    tile = tile_at(pipeline.held, held_index(PLAN, turn, tensor, part))
                    span, first = (block.start, block.length), block.offset + part * ROWS
                    _copy(PLAN, held[tensor], span, first, block.head, tile, full)
            count = SEND(PLAN, pipeline, count, block, streamed)
            turn += 1
            if task == drawn:
                drawn = _draw(PLAN, pipeline, tickets, rows)
    mbarrier.arrive(_post(PLAN, pipeline, turn, NO_TASK))


@gluon.jit
def _draw(PLAN: gl.constexpr, pipeline: Pipeline, tickets: gl.tensor, rows: int) -> int:
    """The next task whose row of the table is not empty."""
    ticket, length = 0, 0
    while length == 0:
        ticket = gl.atomic_add(tickets, 1, sem="relaxed")
        length = gl.load(pipeline.blocks + 4 * (ticket // PLAN.heads) + 1, ticket < rows * PLAN.heads, 1)
    return gl.where(ticket < rows * PLAN.heads, 2 * ticket, NO_TASK)


@gluon.jit
def _second_try_or(PLAN: gl.constexpr, pipeline: Pipeline, slot: int, other: int) -> int:
    """The slot's task again, if its warpgroups report sums of weights near overflow."""
    limit: gl.constexpr = FP16_SUM_LIMIT if pipeline.held.mains.dtype == gl.float16 else BF16_SUM_LIMIT
    layout: gl.constexpr = gl.BlockedLayout([2], [32], [1], [0])
    sums = gl.zeros([ROWS], gl.float32, layout)
    for part in gl.static_range(gl.constexpr(PLAN.stack)):
        sums = gl.maximum(sums, pipeline.held.statistics.index(slot * PLAN.stack + part).load(layout))
    task = _task_in(pipeline, slot)
    return gl.where((gl.max(sums, 0) > limit) & (task % 2 == 0), task + 1, other)


@gluon.jit
def _post(PLAN: gl.constexpr, pipeline: Pipeline, turn: int, task: int) -> gl.shared_memory_descriptor:
    """Returns the barrier that announces the task."""
    pipeline.tasks.index(turn % PLAN.slots).store(gl.full([1], task, gl.int32, gl.BlockedLayout([1], [32], [1], [0])))
    _execute("bar.warp.sync -1")
    return pipeline.held.full.index(turn % PLAN.slots)


@gluon.jit
def send_keys(PLAN: gl.constexpr, pipeline: Pipeline, count: int, block: Block, sources: gl.tuple) -> int:
    """Keys and values alternately, those of the block's own segment and then of each ancestor."""
    start, length, link, first = block.start, block.length, block.link, last_tile(PLAN, block)
    while length > 0:
        while first >= 0:
            for tensor in gl.static_range(2):
                count = send(PLAN, pipeline, count, sources[tensor], (start, length), first, block.head // PLAN.group)
            first -= PLAN.streamed
        start, length, link = parent(pipeline, link)
        first = (length - 1) // PLAN.streamed * PLAN.streamed
    return count


@gluon.jit
def send(
    PLAN: gl.constexpr, pipeline: Pipeline, count: int, source: gl.tuple, span: gl.tuple, first: int, head: int,
    statistics: gl.tensor = None,
) -> int:  # fmt: skip
    """One tile into the ring. `first` counts from the span's start, and tokens past its length arrive as zeros."""
    ring, place = pipeline.ring, place_of(PLAN, count)
    mbarrier.wait(ring.empty.index(place), count // PLAN.ring & 1 ^ 1)
    if statistics is not None:
        token = first + gl.arange(0, ROWS, gl.BlockedLayout([1], [32], [1], [0]))
        pointers, inside = statistics + span[0] + token, token < span[1]
        async_copy.async_copy_global_to_shared(ring.statistics.index(place), pointers, inside)
        async_copy.mbarrier_arrive(ring.full.index(place))
        _execute("bar.warp.sync -1")
    mbarrier.expect(ring.full.index(place), PLAN.streamed * PLAN.token_bytes)
    _copy(PLAN, source, span, first, head, tile_at(ring, place), ring.full.index(place))
    return count + 1


@gluon.jit
def _copy(
    PLAN: gl.constexpr, source: gl.tuple, span: gl.tuple, first: int, head: int, tile: gl.tuple,
    full: gl.shared_memory_descriptor,
) -> None:  # fmt: skip
    start, length = span
    for part in gl.static_range(gl.constexpr(PLAN.parts)):
        where = [FAR, start + length, head, FAR - length + first, part * PLAN.main]
        tma.async_copy_global_to_shared(source[part], where, full, tile[part])
