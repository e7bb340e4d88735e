"""total += scale gradient, across dtypes."""

import math

import triton
import triton.language as tl
from torch import Tensor

BLOCK = 4096


@triton.jit(do_not_specialize=["keep"])
def _accumulate(
    total: tl.tensor, gradient: tl.tensor, scale: tl.tensor, size: tl.int64, keep: int, BLOCK: tl.constexpr
) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = index < size
    earlier = tl.load(total + index, mask & (keep != 0), other=0.0)
    term = tl.load(gradient + index, mask).to(tl.float32)
    if scale is not None:
        term *= tl.load(scale)
    tl.store(total + index, earlier + term, mask)


def accumulate_(total: Tensor, gradient: Tensor, scale: Tensor | None = None, overwrite: bool = False) -> None:
    size = total.numel()
    _accumulate[(math.ceil(size / BLOCK),)](total, gradient, scale, size, int(not overwrite), BLOCK, num_warps=8)
