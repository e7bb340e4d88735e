"""Several linear maps of one input as a single autograd node, with their LoRA branches.

Against separate `F.linear` calls this saves the passes that add up input gradients, LoRA outputs and weight
gradients: each sum happens inside a matmul. A weight with a float32 `main_grad` attribute has its gradient
added there, and autograd never sees it. Where the weights adjoin in memory, and the outputs' gradients too, the
input's gradient is a single matmul. A quantised weight is dequantised for each matmul, and never saved.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qvltrain_kernels.accumulate import add_matmul_, begin_term, summed_gradient
from qvltrain_kernels.nf4 import Weight, dense


class Projection(NamedTuple):
    """y = x weight' + bias + lora_scale (x lora_a') lora_b'"""

    weight: Weight
    bias: Tensor | None = None
    lora_a: Tensor | None = None
    lora_b: Tensor | None = None
    lora_scale: float = 1.0


def project_reference(x: Tensor, projections: Sequence[Projection]) -> tuple[Tensor, ...]:
    outputs = []
    for weight, bias, lora_a, lora_b, scale in projections:
        output = F.linear(x, dense(weight), bias)
        if lora_a is not None and lora_b is not None:
            output = output.addmm(F.linear(x, lora_a), lora_b.t(), alpha=scale)
        outputs.append(output)
    return tuple(outputs)


def project(
    x: Tensor, projections: Sequence[Projection], recompute_input: Callable[[], Tensor] | None = None
) -> tuple[Tensor, ...]:
    """Apply each projection to x [tokens, features]. With `recompute_input`, backward calls it instead of keeping x."""
    tensors = [tensor for projection in projections for tensor in projection[:4]]
    stacked_a = _stacked_lora_a(projections)
    # Every adapter's x lora_a', side by side, from one read of x.
    down = None if stacked_a is None else F.linear(x.detach(), stacked_a)
    outputs = _Project.apply(x, down, projections, recompute_input, *tensors)
    # The matmuls come after the node has saved its inputs. Activation checkpointing stops replaying a region once
    # everything is saved, so it skips the region's last matmul.
    with torch.set_grad_enabled(False):
        for output, (weight, bias, _, lora_b, scale), low_rank in zip(
            outputs, projections, _split_by_rank(down, projections)
        ):
            start, beta = (output, 0) if bias is None else (bias, 1)
            if lora_b is not None:
                # The thin matmul goes first: the wide one has time to read the sum so far, and the thin one has not.
                start, beta = torch.addmm(start, low_rank, lora_b.t(), beta=beta, alpha=scale, out=output), 1
            torch.addmm(start, x, dense(weight).t(), beta=beta, out=output)
    return outputs


def project_gelu(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    """A linear map with the tanh GELU in its epilogue. It has no backward pass, and on a CPU it takes another GELU."""
    assert x.is_cuda and bias is not None
    return torch._addmm_activation(bias, x, dense(weight).t(), use_gelu=True)


def dora_gain(projection: Projection, magnitude: Tensor) -> Tensor:
    """magnitude / norm - 1, for each row of the merged weight, which is never formed. The norm has no gradient."""
    assert projection.lora_a is not None
    assert projection.lora_b is not None
    with torch.no_grad():
        weight, wide = dense(projection.weight), torch.promote_types(magnitude.dtype, torch.float32)
        down, up = projection.lora_a.to(wide), projection.lora_b.to(wide) * projection.lora_scale
        # |w + bA|² = |w|² + b·(2 wA' + bAA')
        cross = torch.addmm(F.linear(weight, projection.lora_a).to(wide), up, down @ down.t(), beta=2)
        squares = torch.linalg.vector_norm(weight, dim=1, dtype=wide).square_() + (up * cross).sum(1)
        # Rounded as the magnitude is, so that a new adapter changes nothing.
        norm = squares.sqrt_().to(magnitude.dtype).to(wide)
    return (magnitude / norm - 1).to(magnitude.dtype)


def weight_gradient(weight: Tensor, grad_output: Tensor, x: Tensor, alpha: float = 1.0) -> Tensor | None:
    main_grad = getattr(weight, "main_grad", None)
    if main_grad is None:
        gradient = grad_output.t() @ x
        return gradient if alpha == 1.0 else gradient.mul_(alpha)
    add_matmul_(main_grad, grad_output.t(), x, alpha, begin_term(weight))
    return None


def adjoining(matrices: Sequence[Tensor], dim: int) -> Tensor | None:
    """What `torch.cat` would give, as a view, if the matrices already lie that way in one buffer."""
    first, shape = matrices[0], list(matrices[0].shape)
    for matrix in matrices[1:]:
        follows = matrix.storage_offset() == first.storage_offset() + shape[dim] * first.stride(dim)
        shares = matrix.untyped_storage().data_ptr() == first.untyped_storage().data_ptr()
        if not (follows and shares and matrix.stride() == first.stride()):
            return None
        shape[dim] += matrix.shape[dim]
    return first if len(matrices) == 1 else first.as_strided(shape, first.stride())


def input_gradient(grad_outputs: Sequence[Tensor], weights: Sequence[Weight], total: Tensor | None) -> Tensor:
    """Added to `total`, if there is one."""
    plain = [weight for weight in weights if isinstance(weight, Tensor)]
    # DeltaNet's last projection gets its gradient from another kernel than the first three.
    for count in range(len(weights), 1, -1) if len(plain) == len(weights) else ():
        grads, joined = adjoining(grad_outputs[:count], 1), adjoining(plain[:count], 0)
        if grads is not None and joined is not None:
            grad_outputs, weights = [grads, *grad_outputs[count:]], [joined, *weights[count:]]
            break
    for grad, weight in zip(grad_outputs, weights):
        total = grad @ dense(weight) if total is None else total.addmm_(grad, dense(weight))
    assert total is not None
    return total


def _stacked_lora_a(projections: Sequence[Projection]) -> Tensor | None:
    matrices = [projection.lora_a.detach() for projection in projections if projection.lora_a is not None]
    if not matrices:
        return None
    return matrices[0] if len(matrices) == 1 else torch.cat(matrices)


def _split_by_rank(stacked: Tensor | None, projections: Sequence[Projection], dim: int = 1) -> Sequence[Any]:
    if stacked is None or len(projections) == 1:
        return [stacked] * len(projections)
    return stacked.split_with_sizes([0 if p.lora_a is None else p.lora_a.shape[0] for p in projections], dim)


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        down: Tensor | None,
        projections: Sequence[Projection],
        recompute_input: Callable[[], Tensor] | None,
        *tensors: Weight | None,
    ) -> tuple[Tensor, ...]:
        needed, tokens = ctx.needs_input_grad, x.shape[0]
        needs_x = any(needed[4::2])  # A weight or a lora_a is trained.
        # The parameters themselves, not saved copies: sharding engines refill these very objects before backward.
        ctx.projections = projections
        ctx.recompute_input = recompute_input if needs_x else None
        ctx.save_for_backward(x if needs_x and recompute_input is None else None, down)
        return tuple([x.new_empty((tokens, projection.weight.shape[0])) for projection in projections])

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        x, down = ctx.saved_tensors
        if ctx.recompute_input is not None:
            x, ctx.recompute_input = ctx.recompute_input(), None
        projections: Sequence[Projection] = ctx.projections
        grad_downs = []
        grads: list[Tensor | None] = [None] * (4 * len(projections))
        needed = ctx.needs_input_grad[4:]
        for number, (projection, grad, low_rank) in enumerate(
            zip(projections, grad_outputs, _split_by_rank(down, projections))
        ):
            if needed[4 * number]:
                grads[4 * number] = weight_gradient(dense(projection.weight), grad, x)
            if needed[4 * number + 1] and projection.bias is not None:
                grads[4 * number + 1] = summed_gradient(projection.bias, grad)
            if projection.lora_b is not None:
                grad_downs.append((grad @ projection.lora_b).mul_(projection.lora_scale))
                if needed[4 * number + 3]:
                    grads[4 * number + 3] = weight_gradient(projection.lora_b, grad, low_rank, projection.lora_scale)

        grad_x, stacked_a = None, _stacked_lora_a(projections)
        if stacked_a is not None:
            grad_down = grad_downs[0] if len(grad_downs) == 1 else torch.cat(grad_downs, dim=1)
            grad_x = grad_down @ stacked_a if ctx.needs_input_grad[0] else None
            if any(needed[2::4]):
                for number, grad_a in enumerate(_split_by_rank(grad_down.t() @ x, projections, dim=0)):
                    grads[4 * number + 2] = grad_a if needed[4 * number + 2] else None
        if ctx.needs_input_grad[0]:
            grad_x = input_gradient(grad_outputs, [p.weight for p in projections], grad_x)
        return grad_x, None, None, None, *grads
