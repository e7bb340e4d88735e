"""Linear maps of rows that are sorted by expert. As in `linear.py`, backward reads a weight again and saves none."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qvltrain_kernels.dispatch import triton_runs_on
from qvltrain_kernels.groups import Groups, Rows
from qvltrain_kernels.nf4 import Weight, stretches


def is_fused(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the matmuls of all experts are one kernel, which does not wait for the host."""
    return dtype.itemsize == 2 and triton_runs_on(device)


def grouped_linear(
    rows: Tensor, groups: Groups, weight: Weight, recompute_input: Callable[[], Tensor] | None = None
) -> Tensor:
    """Each expert's rows times its matrix of `weight` [experts, outputs, inputs], transposed."""
    return _GroupedLinear.apply(rows, groups, weight, recompute_input)


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, groups: Groups, weight: Weight, recompute_input: Callable[[], Tensor] | None
    ) -> Tensor:
        trains = ctx.needs_input_grad[2]
        ctx.weight, ctx.recompute_input = weight, recompute_input if trains else None
        ctx.save_for_backward(rows if trains and recompute_input is None else None, *groups)
        return _matmul(rows, groups, weight, transposed=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, *fields = ctx.saved_tensors
        groups = Groups(*fields)
        if ctx.recompute_input is not None:
            rows, ctx.recompute_input = ctx.recompute_input(), None
        grad_rows = _matmul(grad, groups, ctx.weight, transposed=False) if ctx.needs_input_grad[0] else None
        return grad_rows, None, None if rows is None else _weight_gradient(ctx.weight, groups, grad, rows), None


def _matmul(rows: Tensor, groups: Groups, weight: Weight, transposed: bool) -> Tensor:
    if is_fused(rows.device, rows.dtype):
        from qvltrain_kernels.grouped_triton import matmul

        return matmul(Rows(rows.contiguous()), groups, weight, transposed)
    matrices = (one.t() if transposed else one for _, stretch in stretches(weight) for one in stretch)
    return torch.cat([part @ one for part, one in zip(rows.split(groups.sizes().tolist()), matrices, strict=True)])


def _weight_gradient(weight: Tensor, groups: Groups, grad: Tensor, rows: Tensor) -> Tensor | None:
    if is_fused(rows.device, rows.dtype):
        from qvltrain_kernels.grouped_gradient_triton import weight_gradient

        return weight_gradient(weight, groups, Rows(grad.contiguous()), rows.contiguous(), transposed=False)
    sizes = groups.sizes().tolist()
    return torch.stack([left.t() @ right for left, right in zip(grad.split(sizes), rows.split(sizes))])
