"""The whole AdamW update in one pass over memory."""

import triton
import triton.language as tl
from torch import Tensor

from qvltrain_kernels.adamw import AdamWStep

BLOCK = 2048


@triton.jit
def _adamw(
    master: tl.tensor, working: tl.tensor, grads: tl.tensor, exp_avg: tl.tensor, exp_avg_sq: tl.tensor, size: tl.int64,
    grad_scale: float, rate1: float, rate2: float, eps: float, decay: float, step_size: float, root_correction: float,
    CLEAR: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = index < size
    grad = tl.load(grads + index, mask) * grad_scale
    mean = tl.load(exp_avg + index, mask)
    square = tl.load(exp_avg_sq + index, mask)
    weight = tl.load(master + index, mask)
    mean += (grad - mean) * rate1
    square += (grad * grad - square) * rate2
    weight = weight * decay - step_size * mean / (tl.sqrt_rn(square) / root_correction + eps)
    tl.store(exp_avg + index, mean, mask)
    tl.store(exp_avg_sq + index, square, mask)
    tl.store(master + index, weight, mask)
    if CLEAR:
        tl.store(grads + index, 0.0, mask)
    if working is not None:
        tl.store(working + index, weight, mask)


def adamw_(
    master: Tensor, working: Tensor | None, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, step: AdamWStep
) -> None:
    _adamw[(triton.cdiv(master.numel(), BLOCK),)](
        master, working, grad, exp_avg, exp_avg_sq, master.numel(), float(step.grad_scale), 1.0 - step.beta1,
        1.0 - step.beta2, step.eps, 1.0 - step.lr * step.weight_decay, step.step_size, step.root_correction,
        step.clear, BLOCK, num_warps=8,
    )  # fmt: skip
