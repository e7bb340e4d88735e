"""AdamW on flat float32 buffers: scale the gradient, update, write the working copy and clear the gradient."""

import math
from typing import NamedTuple

from torch import Tensor

from qvltrain_kernels.dispatch import triton_runs_on


class AdamWStep(NamedTuple):
    number: int
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    grad_scale: float
    clear: bool = True  # Otherwise the gradient is left undefined, which saves writing it.

    @property
    def step_size(self) -> float:
        return self.lr / (1 - self.beta1**self.number)

    @property
    def root_correction(self) -> float:
        return math.sqrt(1 - self.beta2**self.number)


def adamw_reference_(
    master: Tensor, working: Tensor | None, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, step: AdamWStep
) -> None:
    grad.mul_(step.grad_scale)
    exp_avg.lerp_(grad, 1 - step.beta1)
    exp_avg_sq.mul_(step.beta2).addcmul_(grad, grad, value=1 - step.beta2)
    denominator = grad.copy_(exp_avg_sq).sqrt_().div_(step.root_correction).add_(step.eps)
    master.mul_(1 - step.lr * step.weight_decay).addcdiv_(exp_avg, denominator, value=-step.step_size)
    grad.zero_()
    if working is not None:
        working.copy_(master)


def adamw_(
    master: Tensor, working: Tensor | None, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, step: AdamWStep
) -> None:
    if triton_runs_on(master.device):
        from qvltrain_kernels import adamw_triton

        adamw_triton.adamw_(master, working, grad, exp_avg, exp_avg_sq, step)
    else:
        adamw_reference_(master, working, grad, exp_avg, exp_avg_sq, step)
