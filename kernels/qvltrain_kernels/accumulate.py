"""Adds a 16-bit gradient to a float32 total."""

from torch import Tensor

from qvltrain_kernels.dispatch import triton_runs_on


def accumulate_(total: Tensor, gradient: Tensor) -> None:
    """PyTorch's addition of unlike dtypes is not vectorised."""
    if total.dtype != gradient.dtype and gradient.is_contiguous() and triton_runs_on(total.device):
        from qvltrain_kernels import accumulate_triton

        accumulate_triton.accumulate_(total, gradient)
    else:
        total.add_(gradient)
