"""A warpgroup's arithmetic on tiles. Matmuls are started, run by themselves, and are awaited in the same order."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from qvltrain_kernels.attention_triton.pipeline import Block, Pipeline, place_of, tile_at
from qvltrain_kernels.attention_triton.plan import REST, ROWS, copy_layout, operand_layout, product_layout

SPIN_IF_NEGATIVE = gl.constexpr(
    "{ .reg .pred p; spin: setp.lt.s32 p, $1, 0; @p nanosleep.u32 1; @p bra.uni spin; mov.u32 $0, 0; }"
)


@gluon.jit
def row_numbers(PLAN: gl.constexpr) -> gl.tensor:
    return gl.arange(0, ROWS, gl.SliceLayout(1, product_layout(PLAN.streamed)))


@gluon.jit
def visible(PLAN: gl.constexpr, last: gl.tensor) -> gl.tensor:
    """Each row's columns up to its `last`."""
    return column_numbers(PLAN)[None, :] <= last[:, None]


@gluon.jit
def column_numbers(PLAN: gl.constexpr) -> gl.tensor:
    return gl.arange(0, PLAN.streamed, gl.SliceLayout(0, product_layout(PLAN.streamed)))


@gluon.jit
def zeros(PLAN: gl.constexpr) -> gl.tuple:
    return _accumulator(PLAN.main), _accumulator(REST)


@gluon.jit
def _accumulator(COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.zeros([ROWS, COLUMNS], gl.float32, product_layout(COLUMNS))


@gluon.jit
def start_inner(PLAN: gl.constexpr, pipeline: Pipeline, held: int, count: int) -> gl.base_value:
    """held @ streamed', for a tile of the ring that has arrived.

    Leave the held tile in shared memory: ptxas 12.8 has overwritten such an operand's registers within the loop.
    """
    # The shift gives zero. The compiler would otherwise work out all addresses in the held tile ahead, and spill them.
    left, right = tile_at(pipeline.held, held + (count >> 31)), tile_at(pipeline.ring, place_of(PLAN, count))
    product = warpgroup_mma(
        left[0], right[0].permute((1, 0)), _accumulator(PLAN.streamed), use_acc=False, is_async=True
    )
    if PLAN.parts == 2:
        product = warpgroup_mma(left[1], right[1].permute((1, 0)), product, is_async=True)
    return product


@gluon.jit
def await_inner(PLAN: gl.constexpr, product: gl.base_value, LATER: gl.constexpr) -> gl.tensor:
    """LATER counts the matmuls that were started after it, and may go on."""
    return warpgroup_mma_wait(LATER * PLAN.parts, deps=[product])


@gluon.jit
def start_sum(PLAN: gl.constexpr, total: gl.tuple, weights: gl.tensor, tile: gl.tuple) -> gl.tuple:
    """total + weights @ tile"""
    weights, rest = weights.to(tile[0].dtype), total[1]
    main = warpgroup_mma(gl.convert_layout(weights, operand_layout(PLAN.main), True), tile[0], total[0], is_async=True)
    if PLAN.parts == 2:
        rest = warpgroup_mma(gl.convert_layout(weights, operand_layout(REST), True), tile[1], rest, is_async=True)
    return main, rest


@gluon.jit
def await_sum(PLAN: gl.constexpr, total: gl.tuple) -> gl.tuple:
    if PLAN.parts == 2:
        return warpgroup_mma_wait(0, deps=[total[0], total[1]])
    else:
        return warpgroup_mma_wait(0, deps=[total[0]]), total[1]


@gluon.jit
def keep_order(count: int) -> None:
    """A branch that is never taken. Without it, ptxas moves the next wait before the work that should hide it."""
    gl.inline_asm_elementwise(SPIN_IF_NEGATIVE, "=r,r", [count], gl.int32, is_pure=False, pack=1)


@gluon.jit
def times_rows(values: gl.tensor, factors: gl.tensor) -> gl.tensor:
    return values * gl.convert_layout(factors, gl.SliceLayout(1, values.type.layout), True)[:, None]


@gluon.jit
def store(
    PLAN: gl.constexpr, pipeline: Pipeline, target: gl.tensor, block: Block, PART: gl.constexpr, total: gl.tuple,
    held: int,
) -> None:  # fmt: skip
    """By way of a held tile that is no longer needed, so that each thread writes 16 bytes at once."""
    first, tile = block.offset + PART * ROWS, tile_at(pipeline.held, held)
    target += ((block.start + first).to(gl.int64) * PLAN.heads + block.head) * PLAN.dim
    for part in gl.static_range(gl.constexpr(PLAN.parts)):
        tile[part].store(total[part].to(tile[part].dtype))
    for part in gl.static_range(gl.constexpr(PLAN.parts)):
        _write(PLAN, target, block.length - first, tile[part], part * PLAN.main)


@gluon.jit
def _write(
    PLAN: gl.constexpr, target: gl.tensor, rows: int, source: gl.shared_memory_descriptor, FIRST: gl.constexpr
) -> None:
    layout: gl.constexpr = copy_layout(source.shape[1])
    row = gl.arange(0, ROWS, gl.SliceLayout(1, layout))[:, None]
    column = FIRST + gl.arange(0, source.shape[1], gl.SliceLayout(0, layout))[None, :]
    gl.store(target + row * (PLAN.heads * PLAN.dim) + column, source.load(layout), (row < rows) & (column < PLAN.dim))
