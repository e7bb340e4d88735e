"""How tiles reach the attention kernels' warpgroups, in Gluon.

One program stays on each multiprocessor. Its loader, a single warp, draws blocks from a table that lists the costliest
first. For each it fills a slot with the tiles that the warpgroups hold, and streams the other side through a ring.
Barriers say when a slot or a place in the ring is full, and when all warpgroups have done with it.

A tile is a pair: its main columns, and the rest. So a head of 72 or 80 takes 64 + 16 columns rather than 128.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

ROWS = gl.constexpr(64)  # of a warpgroup's matmuls
REST = gl.constexpr(16)
FAR = gl.constexpr(2**30)
NO_TASK = gl.constexpr(-1)
# The largest sums of weights that leave each weight in range, and room for its product with a value.
FP16_SUM_LIMIT, BF16_SUM_LIMIT = gl.constexpr(2.0**15), gl.constexpr(2.0**90)


@dataclass(frozen=True)
class Plan:
    """All that a kernel is compiled for."""

    dim: int
    heads: int  # of the side that is held
    group: int  # query heads for each key head
    causal: bool
    warpgroups: int
    streamed: int  # tokens in a tile of the ring
    ring: int
    slots: int
    in_registers: bool = False  # whether a warpgroup moves its held tiles there
    by_gradient: bool = False  # Two warpgroups hold the same keys, one for the keys' gradient and one for the values'.
    turns: bool = False
    early: bool = False
    poly: int = 0
    ordered: bool = True

    @property
    def main(self) -> int:
        return self.dim // 32 * 32

    @property
    def parts(self) -> int:
        return 1 + (self.dim > self.main)

    @property
    def stack(self) -> int:
        """How many tiles of one tensor make a block."""
        return 1 if self.by_gradient else self.warpgroups

    @property
    def held(self) -> int:
        return self.stack * ROWS.value

    @property
    def registers(self) -> int:
        """For each thread at launch. The loader then hands most of its share to the others."""
        return 512 // (self.warpgroups + 1) // 8 * 8


class Buffers(NamedTuple):
    mains: Any
    rests: Any
    full: Any
    empty: Any
    statistics: Any  # a number for each token


class Pipeline(NamedTuple):
    held: Buffers
    ring: Buffers
    tasks: Any  # for each slot: twice the number of its block and head, plus one if this is the second try
    blocks: Any
    branched: Any  # 1 if the table's last column holds links, else 0


class Block(NamedTuple):
    head: Any
    start: Any
    length: Any
    offset: Any
    link: Any


@gluon.constexpr_function
def tile_layout(columns: int, rank: int = 2) -> Any:
    return gl.NVMMASharedLayout(min(128, 2 * columns), 16, rank)


@gluon.constexpr_function
def product_layout(columns: int) -> Any:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.constexpr_function
def copy_layout(columns: int) -> Any:
    """Sixteen bytes for each thread."""
    lanes = min(8, columns // 8)
    return gl.BlockedLayout([1, 8], [32 // lanes, lanes], [4, 1], [1, 0])


def descriptors(tensor: Tensor, rows: int, plan: Plan) -> list[Any]:
    """For a tile's two parts. They read zeros past the head and past any segment.

    The latter is the trick of `triton.tools.ragged_tma`: two more dimensions move a segment's end to the tensor's.
    """
    _, heads, dim = tensor.shape
    stride = tensor.stride(0)
    shape, strides = [0x7FFF0000, 0x7FFF0000, heads, FAR.value, dim], [2**34 - stride, stride, dim, stride, 1]
    widths = plan.main, REST.value
    made = [TensorDescriptor(tensor, shape, strides, [1, 1, 1, rows, n], tile_layout(n, 5)) for n in widths[: plan.parts]]
    return [*made, 0][:2]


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
def open_pipeline(
    PLAN: gl.constexpr, dtype: gl.constexpr, TENSORS: gl.constexpr, blocks: gl.tensor, branched: int
) -> Pipeline:
    """For kernels that hold that many tensors."""
    held = _buffers(PLAN, dtype, PLAN.slots, TENSORS * PLAN.stack, ROWS, PLAN.slots * PLAN.stack)
    ring = _buffers(PLAN, dtype, PLAN.ring, 1, PLAN.streamed, PLAN.ring)
    tasks = gl.allocate_shared_memory(gl.int32, [PLAN.slots, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    hopper.fence_async_shared()
    return Pipeline(held, ring, tasks, blocks, branched)


@gluon.jit
def synchronize(INSTRUCTION: gl.constexpr) -> None:
    gl.inline_asm_elementwise(INSTRUCTION + "; mov.u32 $0, 0;", "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def block_of(PLAN: gl.constexpr, pipeline: Pipeline, task: int) -> Block:
    # Heads vary fastest, so that the table's order is the order of work.
    row = pipeline.blocks + 4 * (task // 2 // PLAN.heads)
    return Block(task // 2 % PLAN.heads, gl.load(row), gl.load(row + 1), gl.load(row + 2), gl.load(row + 3) * pipeline.branched)


@gluon.jit
def parent(pipeline: Pipeline, link: int) -> gl.tuple:
    """The start, length and link of the tokens that a segment continues; zeros if there are none."""
    row = pipeline.blocks + 4 * (link - 1)
    return gl.load(row, link > 0, 0), gl.load(row + 1, link > 0, 0), gl.load(row + 3, link > 0, 0)


@gluon.jit
def last_tile(PLAN: gl.constexpr, block: Block) -> int:
    """Where the last keys start that a block of queries sees. Keys are streamed from there backwards."""
    end = gl.minimum(block.offset + PLAN.held, block.length) if PLAN.causal else block.length
    return (end - 1) // PLAN.streamed * PLAN.streamed


@gluon.jit
def tile_at(buffers: Buffers, index: int) -> gl.tuple:
    return buffers.mains.index(index), buffers.rests.index(index)


@gluon.jit
def _task_in(pipeline: Pipeline, slot: int) -> int:
    return gl.max(pipeline.tasks.index(slot).load(gl.BlockedLayout([1], [32], [gl.num_warps()], [0])), 0)


# The warpgroups' side. `turn` counts the slots that a program has filled, and `count` the tiles of its ring.


@gluon.jit
def await_task(PLAN: gl.constexpr, pipeline: Pipeline, turn: int) -> int:
    mbarrier.wait(pipeline.held.full.index(turn % PLAN.slots), turn // PLAN.slots & 1)
    return _task_in(pipeline, turn % PLAN.slots)


@gluon.jit
def held_index(PLAN: gl.constexpr, turn: int, TENSOR: gl.constexpr, PART: gl.constexpr) -> int:
    return (TENSOR * PLAN.slots + turn % PLAN.slots) * PLAN.stack + PART


@gluon.jit
def finish_task(PLAN: gl.constexpr, pipeline: Pipeline, turn: int) -> None:
    mbarrier.arrive(pipeline.held.empty.index(turn % PLAN.slots))


@gluon.jit
def await_tile(PLAN: gl.constexpr, pipeline: Pipeline, count: int) -> gl.tuple:
    mbarrier.wait(pipeline.ring.full.index(place_of(PLAN, count)), (count.to(gl.uint32) // PLAN.ring & 1).to(gl.int32))
    return tile_at(pipeline.ring, place_of(PLAN, count))


@gluon.jit
def place_of(PLAN: gl.constexpr, count: int) -> int:
    return (count.to(gl.uint32) % PLAN.ring).to(gl.int32)


@gluon.jit
def release(PLAN: gl.constexpr, pipeline: Pipeline, count: int) -> None:
    mbarrier.arrive(pipeline.ring.empty.index(place_of(PLAN, count)))


@gluon.jit
def skip(PLAN: gl.constexpr, pipeline: Pipeline, count: int, tiles: int) -> int:
    for other in range(count, count + tiles):
        await_tile(PLAN, pipeline, other)
        release(PLAN, pipeline, other)
    return count + tiles


# The loader's side.


@gluon.jit
def _copy(PLAN: gl.constexpr, source: gl.tuple, run: gl.tuple, first: int, head: int, tile: gl.tuple, full: gl.base_value) -> None:
    start, length = run
    for part in gl.static_range(gl.constexpr(PLAN.parts)):
        where = [FAR, start + length, head, FAR - length + first, part * PLAN.main]
        tma.async_copy_global_to_shared(source[part], where, full, tile[part])


@gluon.jit
def _send(
    PLAN: gl.constexpr, pipeline: Pipeline, count: int, source: gl.tuple, run: gl.tuple, first: int, head: int,
    statistics: gl.base_value = None,
) -> int:  # fmt: skip
    ring, place = pipeline.ring, place_of(PLAN, count)
    mbarrier.wait(ring.empty.index(place), count // PLAN.ring & 1 ^ 1)
    if statistics is not None:
        token = first + gl.arange(0, ROWS, gl.BlockedLayout([1], [32], [1], [0]))
        async_copy.async_copy_global_to_shared(ring.statistics.index(place), statistics + run[0] + token, token < run[1])
        async_copy.mbarrier_arrive(ring.full.index(place))
        synchronize("bar.warp.sync -1")
    mbarrier.expect(ring.full.index(place), 2 * PLAN.streamed * (PLAN.main + (PLAN.parts - 1) * REST))
    _copy(PLAN, source, run, first, head, tile_at(ring, place), ring.full.index(place))
    return count + 1


@gluon.jit
def send_keys(PLAN: gl.constexpr, pipeline: Pipeline, count: int, block: Block, sources: gl.tuple) -> int:
    """Keys and values by turns, after the block's own outputs if those are given too."""
    start, length, link, first = block.start, block.length, block.link, last_tile(PLAN, block)
    if len(sources) == 3:
        for part in gl.static_range(gl.constexpr(PLAN.stack)):
            count = _send(PLAN, pipeline, count, sources[2], (start, length), block.offset + part * ROWS, block.head)
    while length > 0:
        while first >= 0:
            for tensor in gl.static_range(2):
                count = _send(PLAN, pipeline, count, sources[tensor], (start, length), first, block.head // PLAN.group)
            first -= PLAN.streamed
        start, length, link = parent(pipeline, link)
        first = (length - 1) // PLAN.streamed * PLAN.streamed
    return count


@gluon.jit
def send_queries(PLAN: gl.constexpr, pipeline: Pipeline, count: int, block: Block, sources: gl.tuple) -> int:
    """Queries with their log-sums, and output gradients with their deltas, by turns."""
    queries, grads, log_sums, deltas, tokens = sources
    run = block.start, block.length + block.link
    for first in range(block.offset if PLAN.causal else 0, run[1], ROWS):
        for head in range(block.head * PLAN.group, (block.head + 1) * PLAN.group):
            count = _send(PLAN, pipeline, count, queries, run, first, head, log_sums + head * tokens)
            count = _send(PLAN, pipeline, count, grads, run, first, head, deltas + head * tokens)
    return count


@gluon.jit
def _draw(PLAN: gl.constexpr, pipeline: Pipeline, tickets: gl.tensor, rows: int) -> int:
    """The next task whose row of the table is not empty."""
    ticket, length = 0, 0
    while length == 0:
        ticket = gl.atomic_add(tickets, 1, sem="relaxed")
        length = gl.load(pipeline.blocks + 4 * (ticket // PLAN.heads) + 1, ticket < rows * PLAN.heads, 1)
    return gl.where(ticket < rows * PLAN.heads, 2 * ticket, NO_TASK)


@gluon.jit
def _post(PLAN: gl.constexpr, pipeline: Pipeline, turn: int, task: int) -> gl.base_value:
    pipeline.tasks.index(turn % PLAN.slots).store(gl.full([1], task, gl.int32, gl.BlockedLayout([1], [32], [1], [0])))
    synchronize("bar.warp.sync -1")
    return pipeline.held.full.index(turn % PLAN.slots)


@gluon.jit
def _second_try(PLAN: gl.constexpr, pipeline: Pipeline, slot: int) -> int:
    """The slot's task again, if its warpgroups report sums of weights near overflow."""
    limit: gl.constexpr = FP16_SUM_LIMIT if pipeline.held.mains.dtype == gl.float16 else BF16_SUM_LIMIT
    layout: gl.constexpr = gl.BlockedLayout([2], [32], [1], [0])
    sums = gl.zeros([ROWS], gl.float32, layout)
    for part in gl.static_range(gl.constexpr(PLAN.stack)):
        sums = gl.maximum(sums, pipeline.held.statistics.index(slot * PLAN.stack + part).load(layout))
    task = _task_in(pipeline, slot)
    return gl.where((gl.max(sums, 0) > limit) & (task % 2 == 0), task + 1, NO_TASK)


@gluon.jit
def load(
    PLAN: gl.constexpr, pipeline: Pipeline, tickets: gl.tensor, rows: int, held: gl.tuple, streamed: gl.tuple,
    OVER_KEYS: gl.constexpr, RETRIES: gl.constexpr,
) -> None:  # fmt: skip
    turn, finished, count = 0, 0, 0
    drawn = _draw(PLAN, pipeline, tickets, rows)
    while (drawn != NO_TASK) | (finished < turn):
        task = drawn
        if (drawn == NO_TASK) | (turn - finished == PLAN.slots):
            mbarrier.wait(pipeline.held.empty.index(finished % PLAN.slots), finished // PLAN.slots & 1)
            if RETRIES:
                again = _second_try(PLAN, pipeline, finished % PLAN.slots)
                task = gl.where(again == NO_TASK, task, again)
            # The warpgroups have written their results over the slot's tiles.
            hopper.fence_async_shared()
            finished += 1
        if task != NO_TASK:
            block, full = block_of(PLAN, pipeline, task), _post(PLAN, pipeline, turn, task)
            mbarrier.expect(full, 2 * len(held) * PLAN.held * (PLAN.main + (PLAN.parts - 1) * REST))
            for tensor in gl.static_range(gl.constexpr(len(held))):
                for part in gl.static_range(gl.constexpr(PLAN.stack)):
                    tile, first = tile_at(pipeline.held, held_index(PLAN, turn, tensor, part)), block.offset + part * ROWS
                    _copy(PLAN, held[tensor], (block.start, block.length), first, block.head, tile, full)
            if OVER_KEYS:
                count = send_queries(PLAN, pipeline, count, block, streamed)
            else:
                count = send_keys(PLAN, pipeline, count, block, streamed)
            turn += 1
            if task == drawn:
                drawn = _draw(PLAN, pipeline, tickets, rows)
    mbarrier.arrive(_post(PLAN, pipeline, turn, NO_TASK))
