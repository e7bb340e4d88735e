"""A weight's gradient from FP8 factors on Hopper, added straight to its sum.

The matrix units read FP8 from shared memory only along the summed dimension, so a library needs both factors
transposed. Here the output's gradient stays as it is: each warp transposes its part on the way to its registers.
"""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from qvltrain_kernels.dispatch import multiprocessors
from qvltrain_kernels.float8_casts import TOKEN_MULTIPLE

# A tile's rows, for each of two warpgroups; its columns; and the tokens of a step.
ROWS, COLUMNS, TOKENS = gl.constexpr(64), gl.constexpr(256), gl.constexpr(TOKEN_MULTIPLE)
STAGES, GROUP = gl.constexpr(4), gl.constexpr(16)
# The matrix units' own sum drops the low bits of each term, so it runs over only so many steps.
RUN = gl.constexpr(16)
SHARED_PAIRS, SHARED_BYTES = gl.NVMMASharedLayout(128, 16), gl.NVMMASharedLayout(128, 8)
SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 256, 32]))
# Each thread loads the pairs that hold the bytes which the matrix units expect of it.
PAIRS = gl.constexpr(
    gl.DistributedLinearLayout(
        reg_bases=[[1, 0], [2, 0], [16, 0], [32, 0], [64, 0]],
        lane_bases=[[4, 0], [8, 0], [0, 1], [0, 2], [0, 4]],
        warp_bases=[[0, 8], [0, 16]],
        block_bases=[],
        shape=[128, 32],
    )
)


@gluon.jit
def _corner(tile: gl.tensor, outputs: int, inputs: int) -> gl.tuple:
    """Tiles that run together form a block, and so share their factors in the cache."""
    across = gl.cdiv(inputs, COLUMNS)
    first, within = tile // (GROUP * across) * GROUP, tile % (GROUP * across)
    height = gl.minimum(gl.cdiv(outputs, 2 * ROWS) - first, GROUP)
    return (first + within % height) * (2 * ROWS), within // height * COLUMNS


@gluon.jit
def _load(grad: tma.tensor_descriptor, x_t: tma.tensor_descriptor, ring: gl.tuple, sizes: gl.tuple) -> None:
    grads, xs, filled, emptied = ring
    outputs, inputs, tiles, steps = sizes
    count = 0
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        row, column = _corner(tile, outputs, inputs)
        for step in range(steps):
            stage = count % STAGES
            mbarrier.wait(emptied.index(stage), (count // STAGES & 1) ^ 1)
            mbarrier.expect(filled.index(stage), TOKENS * (2 * ROWS + COLUMNS))
            tma.async_copy_global_to_shared(grad, [step * TOKENS, row // 2], filled.index(stage), grads.index(stage))
            tma.async_copy_global_to_shared(x_t, [column, step * TOKENS], filled.index(stage), xs.index(stage))
            count += 1


@gluon.jit
def _transposed(pairs: gl.shared_memory_descriptor) -> gl.tensor:
    """From [tokens, pairs of bytes] to the left factor. Of each 16 rows, 8 are first bytes and then 8 second ones."""
    first, second = gl.inline_asm_elementwise(
        "prmt.b32 $0, $2, $3, 0x6420; prmt.b32 $1, $2, $3, 0x7531;", "=&r,=r,r,r", [pairs.load(PAIRS)],
        (gl.int8, gl.int8), True, 4,
    )  # fmt: skip
    both = gl.join(first, second).to(gl.float8e4nv, bitcast=True)
    factor = both.reshape([TOKENS, 4, 8, 2]).permute([1, 3, 2, 0])
    return gl.convert_layout(factor.reshape([ROWS, TOKENS]), gl.DotOperandLayout(0, SUMS, 4), assert_trivial=True)


@gluon.jit
def _multiply(
    total: gl.tensor, scale: gl.tensor, ring: gl.tuple, sizes: gl.tuple, HALF: gl.constexpr, OVERWRITE: gl.constexpr
) -> None:
    grads, xs, filled, emptied = ring
    outputs, inputs, tiles, steps = sizes
    count = 0
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        # Registers leave room for only a 16-bit sum of the runs. It adds 0.4% of error to FP8's 3.7%.
        sums, run = gl.zeros([ROWS, COLUMNS], gl.bfloat16, SUMS), gl.zeros([ROWS, COLUMNS], gl.float32, SUMS)
        for start in range(0, steps, RUN):
            for step in range(start, gl.minimum(start + RUN, steps)):
                stage = count % STAGES
                mbarrier.wait(filled.index(stage), count // STAGES & 1)
                left = _transposed(grads.index(stage).slice(HALF * ROWS // 2, ROWS // 2, dim=1))
                run = warpgroup_mma(left, xs.index(stage).permute([1, 0]), run, use_acc=step > start)
                mbarrier.arrive(emptied.index(stage))
                count += 1
            sums += run.to(gl.bfloat16)
        row, column = _corner(tile, outputs, inputs)
        place = gl.arange(0, ROWS, gl.SliceLayout(1, SUMS))
        rows = (row + HALF * ROWS + place // 16 * 16 + place % 8 * 2 + place // 8 % 2)[:, None]
        columns = (column + gl.arange(0, COLUMNS, gl.SliceLayout(0, SUMS)))[None, :]
        pointers, inside = total + rows.to(gl.int64) * inputs + columns, (rows < outputs) & (columns < inputs)
        term = (sums.to(gl.float32) * gl.load(scale)).to(total.dtype.element_ty)
        if OVERWRITE:
            gl.store(pointers, term, inside)
        else:
            # Nobody else adds here, but an atomic does not wait for the old value.
            gl.atomic_add(pointers, term, inside, sem="relaxed")


@gluon.jit(do_not_specialize=["steps"])
def _float8_weight_matmul(
    grad: tma.tensor_descriptor, x_t: tma.tensor_descriptor, total: gl.tensor, scale: gl.tensor, outputs: int,
    inputs: int, steps: int, OVERWRITE: gl.constexpr,
) -> None:  # fmt: skip
    """One warp fills a ring of tiles in shared memory. Two warpgroups empty it, each for half of the rows."""
    grads = gl.allocate_shared_memory(gl.int16, [STAGES, TOKENS, ROWS], grad.layout)
    xs = gl.allocate_shared_memory(gl.float8e4nv, [STAGES, COLUMNS, TOKENS], x_t.layout)
    filled = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    emptied = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(filled.index(stage), 1)
        mbarrier.init(emptied.index(stage), 2)
    ring = grads, xs, filled, emptied
    sizes = outputs, inputs, gl.cdiv(outputs, 2 * ROWS) * gl.cdiv(inputs, COLUMNS), steps
    gl.warp_specialize(
        [
            (_multiply, (total, scale, ring, sizes, gl.constexpr(0), OVERWRITE)),
            (_multiply, (total, scale, ring, sizes, gl.constexpr(1), OVERWRITE)),
            (_load, (grad, x_t, ring, sizes)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[240, 24],
    )


def add_weight_gradient_(grad: Tensor, x_t: Tensor, scale: Tensor, total: Tensor, overwrite: bool) -> None:
    """total += scale[0] (x_t @ grad)', where x_t's tokens are padded with zeros."""
    (outputs, inputs), pairs = total.shape, grad.view(torch.int16)
    _float8_weight_matmul[(multiprocessors(total.device),)](
        TensorDescriptor.from_tensor(pairs, [TOKENS.value, ROWS.value], SHARED_PAIRS),
        TensorDescriptor.from_tensor(x_t, [COLUMNS.value, TOKENS.value], SHARED_BYTES),
        total, scale, outputs, inputs, x_t.shape[1] // TOKENS.value, overwrite, num_warps=4,
    )  # fmt: skip
