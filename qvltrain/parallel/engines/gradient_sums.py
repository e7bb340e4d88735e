"""Sums a step's gradients on each rank, so that a sharding library reduces them only once."""

from collections.abc import Sequence
from typing import Any

import torch

from qvltrain_kernels.accumulate import add_term_, begin_term, finish_sum, restart_sum


class GradientSums:
    """From a step's first backward pass to its last, each weight has a whole float32 `main_grad`, as under `ddp`.

    The library sees no gradient until the last pass is done with a weight. That weight's sum then becomes its `.grad`.
    """

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        """`dtype` is that in which the library takes gradients."""
        self.device, self.dtype = device, dtype
        self.shapes: dict[Any, Sequence[int]] = {}
        self.open: set[Any] = set()  # The weights that have a sum.
        self.last = False

    def watch(self, weight: torch.Tensor, shape: Sequence[int]) -> None:
        """Call it before the library adds its own hook."""
        self.shapes[weight] = shape
        weight.register_post_accumulate_grad_hook(self._after_accumulation)

    def begin_pass(self, last: bool) -> None:
        self.last = last
        for weight in (weight for weight in self.shapes if weight not in self.open):
            weight.grad_dtype = weight.dtype
            # A step of one pass has nothing to sum.
            if not last:
                weight.main_grad = torch.empty(self.shapes[weight], device=self.device, dtype=torch.float32)
                restart_sum(weight)
                self.open.add(weight)

    def end_step(self) -> None:
        """Drop the sums of weights that no pass reached."""
        while self.open:
            weight = self.open.pop()
            if not begin_term(weight):
                raise RuntimeError("the step's last backward pass left out a weight that an earlier one reached")
            del weight.main_grad

    def _after_accumulation(self, weight: Any) -> None:
        """Autograd also calls this where a kernel has written to `main_grad`, and returned no gradient."""
        if weight not in self.open:
            return
        if weight.grad is not None:
            add_term_(weight, weight.grad)
            weight.grad = None
        if self.last:
            finish_sum(weight)
            weight.grad_dtype = self.dtype
            weight.grad = weight.main_grad.to(self.dtype)
            del weight.main_grad
            self.open.remove(weight)
