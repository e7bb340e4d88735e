"""Sums a weight's gradients in float32, in the tensor that an engine gives it as `main_grad`.

A step's first term overwrites the last step's sum, which saves writing zeros and reading them again.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from qvltrain_kernels.dispatch import from_ampere_on, triton_runs_on


def accumulate_(total: Tensor, gradient: Tensor, scale: Tensor | None = None, overwrite: bool = False) -> None:
    """total += scale gradient. PyTorch vectorises neither unlike dtypes nor a scale that lies on the device."""
    if total.dtype == torch.float32 and gradient.is_contiguous() and triton_runs_on(total.device):
        from qvltrain_kernels import accumulate_triton

        accumulate_triton.accumulate_(total, gradient, scale, overwrite)
        return
    if overwrite:
        total.zero_()
    if scale is None:
        total.add_(gradient)
    else:
        total.addcmul_(gradient, scale)


def add_matmul_(total: Tensor, left: Tensor, right: Tensor, alpha: float = 1.0, overwrite: bool = False) -> None:
    """total += alpha left @ right, where total may be wider than the factors."""
    beta = 0.0 if overwrite else 1.0
    if total.dtype == left.dtype:
        total.addmm_(left, right, beta=beta, alpha=alpha)
    elif total.is_cuda and from_ampere_on(total.device):
        torch.addmm(total, left, right, out_dtype=total.dtype, beta=beta, alpha=alpha, out=total)
    else:
        (total.zero_() if overwrite else total).add_(left @ right, alpha=alpha)


def restart_sum(weight: Any) -> None:
    weight.main_grad_is_stale = True


def begin_term(weight: Any) -> bool:
    """Whether the term that the caller now writes must overwrite `main_grad`."""
    stale, weight.main_grad_is_stale = getattr(weight, "main_grad_is_stale", False), False
    return stale


def finish_sum(weight: Any) -> None:
    """Makes `main_grad` right for a weight that no pass reached."""
    if begin_term(weight):
        weight.main_grad.zero_()


def open_sums(weights: Iterable[Any]) -> None:
    """The same for many at once, so that every further term adds, as those of a recorded pass do."""
    if stale := [weight.main_grad for weight in weights if begin_term(weight)]:
        torch._foreach_zero_(stale)


def add_term_(weight: Any, gradient: Tensor, scale: Tensor | None = None) -> None:
    accumulate_(weight.main_grad, gradient, scale, begin_term(weight))


def summed_gradient(weight: Tensor, terms: Tensor, dim: int = 0) -> Tensor | None:
    """A vector's gradient from its terms. With a `main_grad` it goes there, which spares the host two launches."""
    main_grad = getattr(weight, "main_grad", None)
    if main_grad is None:
        return terms.sum(dim).to(weight.dtype)
    if begin_term(weight):
        torch.sum(terms, dim, dtype=main_grad.dtype, out=main_grad)
    else:
        main_grad.add_(terms.sum(dim, dtype=main_grad.dtype))
    return None
