"""total += gradient, across dtypes."""

import triton
import triton.language as tl
from torch import Tensor

BLOCK = 4096


@triton.jit
def _accumulate(total: tl.tensor, gradient: tl.tensor, size: tl.int64, BLOCK: tl.constexpr) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = index < size
    tl.store(total + index, tl.load(total + index, mask) + tl.load(gradient + index, mask).to(tl.float32), mask)


def accumulate_(total: Tensor, gradient: Tensor) -> None:
    _accumulate[(triton.cdiv(total.numel(), BLOCK),)](total, gradient, total.numel(), BLOCK, num_warps=8)
