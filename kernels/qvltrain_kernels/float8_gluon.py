"""A weight's gradient from FP8 factors on Hopper, added straight to its sum.

The matrix units read FP8 from shared memory only along the summed dimension, so a library needs both factors transposed.
Here the output's gradient, which is the larger, stays as it is: each warp transposes its part on the way to its registers.
"""

import functools

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

# A tile's rows, for each of two warpgroups; its columns; and the tokens of a step.
ROWS, COLUMNS, TOKENS = gl.constexpr(64), gl.constexpr(256), gl.constexpr(128)
STAGES, GROUP = gl.constexpr(4), gl.constexpr(16)
PAIRS_LAYOUT, BYTES_LAYOUT = gl.NVMMASharedLayout(128, 16), gl.NVMMASharedLayout(128, 8)
SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 256, 32]))


@gluon.jit
def _corner(tile, outputs, inputs):
    """Tiles that run together form a block, and so share their factors in the cache."""
    across = gl.cdiv(inputs, COLUMNS)
    first, within = tile // (GROUP * across) * GROUP, tile % (GROUP * across)
    height = gl.minimum(gl.cdiv(outputs, 2 * ROWS) - first, GROUP)
    return (first + within % height) * (2 * ROWS), within // height * COLUMNS


@gluon.jit
def _load(grad, x_t, ring, sizes):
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
def _transposed(pairs, PERM: gl.constexpr):
    """[tokens, pairs of bytes] in shared memory to the left factor. Of 16 rows, the 8 first bytes come first."""
    if PERM:
        layout: gl.constexpr = gl.DistributedLinearLayout(
            [[1, 0], [8, 0], [16, 0], [32, 0], [64, 0]], [[2, 0], [4, 0], [0, 1], [0, 2], [0, 4]], [[0, 8], [0, 16]], [], [128, 32])
    else:
        layout: gl.constexpr = gl.DistributedLinearLayout(
            [[1, 0], [2, 0], [16, 0], [32, 0], [64, 0]], [[4, 0], [8, 0], [0, 1], [0, 2], [0, 4]], [[0, 8], [0, 16]], [], [128, 32])
    first, second = gl.inline_asm_elementwise(
        "prmt.b32 $0, $2, $3, 0x6420; prmt.b32 $1, $2, $3, 0x7531;", "=&r,=r,r,r", [pairs.load(layout)],
        (gl.int8, gl.int8), True, 4,
    )  # fmt: skip
    both = gl.join(first, second).to(gl.float8e4nv, bitcast=True)
    if PERM:
        factor = both.reshape([8, 2, 4, 2, 4, 8, 2]).permute([4, 6, 5, 0, 2, 1, 3])
    else:
        factor = both.reshape([TOKENS, 4, 8, 2]).permute([1, 3, 2, 0])
    return gl.convert_layout(factor.reshape([ROWS, TOKENS]), gl.DotOperandLayout(0, SUMS, 4), assert_trivial=True)


@gluon.jit
def _multiply(total, scale, ring, sizes, HALF: gl.constexpr, OVERWRITE: gl.constexpr, PERM: gl.constexpr, RUN: gl.constexpr, PRE: gl.constexpr):
    grads, xs, filled, emptied = ring
    outputs, inputs, tiles, steps = sizes
    count = 0
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        # The units' own sum drops the low bits of each term, so it runs over only so many steps.
        sums, run = gl.zeros([ROWS, COLUMNS], gl.bfloat16, SUMS), gl.zeros([ROWS, COLUMNS], gl.float32, SUMS)
        for start in range(0, steps, RUN):
            if PRE:
                if start + 2 * RUN > steps and start + RUN <= steps:
                    lines: gl.constexpr = gl.BlockedLayout([1, 1], [4, 8], [4, 1], [1, 0])
                    top, first = _corner(tile, outputs, inputs)
                    r = gl.minimum(top + HALF * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, lines)), outputs - 1)[:, None]
                    c = gl.minimum(first + 32 * gl.arange(0, 8, gl.SliceLayout(0, lines)), inputs - 1)[None, :]
                    gl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [total + r.to(gl.int64) * inputs + c], gl.int32, False, 1)
            for step in range(start, gl.minimum(start + RUN, steps)):
                stage = count % STAGES
                mbarrier.wait(filled.index(stage), count // STAGES & 1)
                left = _transposed(grads.index(stage).slice(HALF * ROWS // 2, ROWS // 2, dim=1), PERM)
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
def _float8_weight_matmul(grad, x_t, total, scale, outputs, inputs, steps, OVERWRITE: gl.constexpr, PERM: gl.constexpr, RUN: gl.constexpr, PRE: gl.constexpr):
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
            (_multiply, (total, scale, ring, sizes, gl.constexpr(0), OVERWRITE, PERM, RUN, PRE)),
            (_multiply, (total, scale, ring, sizes, gl.constexpr(1), OVERWRITE, PERM, RUN, PRE)),
            (_load, (grad, x_t, ring, sizes)),
        ],
        [4, 1],
        [240, 24],
    )


@functools.cache
def _multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def add_weight_gradient_(grad: Tensor, x_t: Tensor, scale: Tensor, total: Tensor, overwrite: bool, perm=False, run=16, pre=False) -> None:
    """total += scale grad' x_t'"""
    (outputs, inputs), pairs = total.shape, grad.view(torch.int16)
    _float8_weight_matmul[(_multiprocessors(total.device),)](
        TensorDescriptor.from_tensor(pairs, [TOKENS.value, ROWS.value], PAIRS_LAYOUT),
        TensorDescriptor.from_tensor(x_t, [COLUMNS.value, TOKENS.value], BYTES_LAYOUT),
        total, scale, outputs, inputs, x_t.shape[1] // TOKENS.value, overwrite, perm, run, pre, num_warps=4,
    )  # fmt: skip
