"""Linear maps and the gated MLP, with all three matmuls in FP8. Weights, outputs and adapters stay 16-bit.

Maps of one input are one matmul. As in `linear.py`, a weight's gradient goes to its `main_grad` if it has one, and the
last matmul follows its autograd node, where a replay can skip it. Every dimension must be a multiple of 16.
"""

import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qvltrain_kernels import float8_casts
from qvltrain_kernels.accumulate import accumulate_, add_term_, begin_term
from qvltrain_kernels.dispatch import is_hopper
from qvltrain_kernels.float8_casts import Operands, Quantised
from qvltrain_kernels.linear import Projection, adjoining
from qvltrain_kernels.nf4 import dense


def project_float8(
    x: Tensor, projections: Sequence[Projection], recompute_input: Callable[[], Tensor] | None = None
) -> tuple[Tensor, ...]:
    """As `linear.project`, but the outputs lie side by side. Only adapters need x again, or `recompute_input`."""
    weights = [dense(projection.weight) for projection in projections]
    biases = [projection.bias for projection in projections if projection.bias is not None]
    assert len(biases) in (0, len(weights))
    bias = _joined(biases) if biases else None
    lora_a, lora_b = _joined_adapters(projections)
    with torch.set_grad_enabled(False):
        operands = _casts(x.device).cast_operands(x, _view_or_copy(weights), False)
        down = None if lora_a is None else F.linear(x, lora_a)
        joined = x.new_empty((x.shape[0], operands.weight.values.shape[0]))
    outputs = _Project.apply((operands, down, joined, recompute_input), x, bias, lora_a, lora_b, *weights)
    with torch.set_grad_enabled(False):
        _matmul(operands.x, operands.weight, joined, bias)
        if down is not None and lora_b is not None:
            joined.addmm_(down, lora_b.t())
    return outputs


def swiglu_mlp_float8(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    """(silu(x gate') × x up') down'. The activation, and the gradients of its two factors, exist in FP8 alone."""
    casts = _casts(x.device)
    with torch.set_grad_enabled(False):
        first = casts.cast_operands(x, _view_or_copy([gate, up]), False)
        gate_up = _matmul(first.x, first.weight, x.new_empty((x.shape[0], 2 * gate.shape[0])))
        second = casts.cast_operands(gate_up, down, True)
    output = _SwiGLUMLP.apply((first, gate_up, second), x, gate, up, down)
    with torch.set_grad_enabled(False):
        _matmul(second.x, second.weight, output)
    return output


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        work: tuple[Operands, Tensor | None, Tensor, Callable[[], Tensor] | None],
        x: Tensor,
        bias: Tensor | None,
        lora_a: Tensor | None,
        lora_b: Tensor | None,
        *weights: Tensor,
    ) -> tuple[Tensor, ...]:
        (operands, down, joined, recompute_input), needed = work, ctx.needs_input_grad
        # The parameters themselves, as in `linear.py`.
        ctx.weights, ctx.adapter = weights, (lora_a, lora_b)
        ctx.recompute_input = recompute_input if needed[3] else None
        kept_x = x if needed[3] and recompute_input is None else None
        ctx.save_for_backward(kept_x, down, *_kept(operands, needed[5:]))
        # Autograd would take views for outputs that the matmul then changes.
        return tuple(joined.unsafe_split_with_sizes([weight.shape[0] for weight in weights], 1))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (x, down, *kept), (lora_a, lora_b), needed = ctx.saved_tensors, ctx.adapter, ctx.needs_input_grad
        grad, grad_a, grad_b = _view_or_copy(grads, 1), None, None
        grad_x, weight_grads = _backward(grad, None, kept, ctx.weights, needed[5:])
        if down is not None:
            grad_down = grad @ lora_b
            grad_x.addmm_(grad_down, lora_a)
            if ctx.recompute_input is not None:
                x, ctx.recompute_input = ctx.recompute_input(), None
            grad_a = grad_down.t() @ x if needed[3] else None
            grad_b = grad.t() @ down if needed[4] else None
        return None, grad_x, grad.sum(0) if needed[2] else None, grad_a, grad_b, *weight_grads


class _SwiGLUMLP(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, work: tuple[Operands, Tensor, Operands], x: Tensor, *weights: Tensor) -> Tensor:
        (first, gate_up, second), needed = work, ctx.needs_input_grad
        ctx.weights = weights
        ctx.save_for_backward(gate_up, *_kept(first, needed[2:4]), *_kept(second, needed[4:]))
        return x.new_empty(x.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (gate_up, *kept), needed = ctx.saved_tensors, ctx.needs_input_grad
        grad, down_grads = _backward(grad, None, kept[3:], ctx.weights[2:], needed[4:])
        grad, gate_up_grads = _backward(grad, gate_up, kept[:3], ctx.weights[:2], needed[2:4])
        return None, grad, *gate_up_grads, *down_grads


def _kept(operands: Operands, trained: Sequence[bool]) -> tuple[Tensor | None, ...]:
    """Not the cast weight, which would undo what sharding saves."""
    return *(operands.x if any(trained) else (None, None)), operands.peaks


def _backward(
    grad: Tensor, gate_up: Tensor | None, kept: Sequence[Any], weights: Sequence[Tensor], trained: Sequence[bool]
) -> tuple[Tensor, list[Tensor | None]]:
    """The gradients of one matmul's input and weights."""
    casts, (x_values, x_scales, peaks) = _casts(grad.device), kept
    x = None if x_values is None else Quantised(x_values, x_scales)
    hopper_kernel = _hopper_kernel(grad.device)
    cast = casts.cast_gradient(grad, gate_up, x_scales, peaks)
    transposed = casts.transpose(_view_or_copy(weights), x, cast, peaks, hopper_kernel is None)
    grad_x = _matmul(cast, transposed.weight, grad.new_empty((grad.shape[0], weights[0].shape[1])))
    if x is None:
        return grad_x, [None] * len(weights)
    if hopper_kernel is None:
        add_gradient_ = functools.partial(_add_weight_gradient_, transposed.grad, transposed.x, peaks[0])
    else:
        add_gradient_ = functools.partial(hopper_kernel, cast.values, transposed.x, peaks)
    return grad_x, _deliver(add_gradient_, weights, trained)


def _add_weight_gradient_(grad_t: Tensor, x_t: Tensor, scale: Tensor, total: Tensor, overwrite: bool) -> None:
    """Without fast accumulation, which over so many tokens would lose 1% of the sum."""
    factors = grad_t, x_t.t(), scale, torch.ones_like(scale)
    if overwrite:
        torch._scaled_mm(*factors, out_dtype=total.dtype, out=total)
    else:
        accumulate_(total, torch._scaled_mm(*factors, out_dtype=torch.bfloat16))


def _deliver(
    add_gradient_: Callable[[Tensor, bool], None], weights: Sequence[Tensor], trained: Sequence[bool]
) -> list[Tensor | None]:
    """What autograd gets of the joined weight's gradient."""
    sums: list[Any] = [getattr(weight, "main_grad", None) for weight in weights]
    grads: list[Tensor | None] = [None] * len(weights)
    total = adjoining(sums, 0) if all(trained) and all(one is not None for one in sums) else None
    if total is not None:
        (overwrite,) = {begin_term(weight) for weight in weights}
        add_gradient_(total, overwrite)
        return grads
    sizes = [len(weight) for weight in weights]
    terms = weights[0].new_empty((sum(sizes), weights[0].shape[1]))
    add_gradient_(terms, True)
    for number, term in enumerate(terms.split(sizes)):
        if trained[number] and sums[number] is not None:
            add_term_(weights[number], term)
        elif trained[number]:
            grads[number] = term
    return grads


def _matmul(left: Quantised, right: Quantised, out: Tensor, bias: Tensor | None = None) -> Tensor:
    """out = left @ right' + bias"""
    if out.is_cpu:
        product = left.values.float() @ right.values.float().t() * left.scales * right.scales.t()
        return out.copy_(product if bias is None else product + bias)
    factors = left.values, right.values.t(), left.scales, right.scales.t()
    return torch._scaled_mm(*factors, bias, out_dtype=out.dtype, use_fast_accum=True, out=out)


def _joined_adapters(projections: Sequence[Projection]) -> tuple[Tensor | None, Tensor | None]:
    """One adapter for the joined weight. Autograd takes its gradients apart."""
    lora_as = [projection.lora_a for projection in projections if projection.lora_a is not None]
    if not lora_as:
        return None, None
    blocks = [
        lora_as[0].new_empty((weight.shape[0], 0)) if lora_b is None else lora_b * scale
        for weight, _, _, lora_b, scale in projections
    ]
    return _joined(lora_as), blocks[0] if len(blocks) == 1 else torch.block_diag(*blocks)


def _joined(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors), dim)


def _view_or_copy(matrices: Sequence[Tensor], dim: int = 0) -> Tensor:
    view = adjoining(matrices, dim)
    return _joined(matrices, dim) if view is None else view


@functools.cache
def _casts(device: torch.device) -> ModuleType:
    if device.type == "cpu":
        return float8_casts
    from qvltrain_kernels import float8_casts_triton

    return float8_casts_triton


@functools.cache
def _hopper_kernel(device: torch.device) -> Callable[..., None] | None:
    if not is_hopper(device):
        return None
    from qvltrain_kernels.float8_gluon import add_weight_gradient_

    return add_weight_gradient_
