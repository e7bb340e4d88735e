"""The casts around an FP8 matmul and its two gradients. All values are e4m3, and no scale outlives a pass.

Each row has a scale of its own, so one read finds it and casts the row, and a token's result depends on no other
token. The gradients sum over those rows, which must then share a scale. Scales are powers of two, so that the
transposition which the gradients need anyway can move them into the values without rounding again.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qvltrain_kernels.swiglu import swiglu_reference

FLOAT8 = torch.float8_e4m3fn
LARGEST_VALUE = torch.finfo(FLOAT8).max
SMALLEST_SCALE = 2.0**-60  # The product of two is still a normal number.
# Transposed activations are padded with zeros to so many tokens, which starts each of their rows on a cache line.
TOKEN_MULTIPLE = 128


class Quantised(NamedTuple):
    """The matrix values × scales."""

    values: Tensor
    scales: Tensor  # [rows, 1]


class Operands(NamedTuple):
    x: Quantised
    weight: Quantised
    # The weight's largest scale; then room for the largest product of a token's scales in x and in the gradient.
    peaks: Tensor


class Transposed(NamedTuple):
    """The weight's gradient is grad @ x' × scale. Those three are None if it is not wanted."""

    weight: Quantised
    grad: Any
    x: Any
    scale: Any


def cast_operands(x: Tensor, weight: Tensor, gated: bool) -> Operands:
    """If `gated`, x holds a gate and its other factor side by side, and what is cast is their SwiGLU."""
    inputs, weights = _cast(swiglu_reference(*x.float().chunk(2, dim=1)) if gated else x), _cast(weight)
    return Operands(inputs, weights, F.pad(weights.scales.max()[None], (0, 1)))


def cast_gradient(grad: Tensor, gate_up: Tensor | None, x_scales: Tensor | None, peaks: Tensor) -> Quantised:
    """With `gate_up`, the gradient is first taken back through their SwiGLU. With `x_scales`, this completes `peaks`."""
    if gate_up is not None:
        (gate, up), grad = gate_up.float().chunk(2, dim=1), grad.float()
        grad = torch.cat([torch.ops.aten.silu_backward(grad * up, gate), grad * F.silu(gate)], dim=1)
    quantised = _cast(grad)
    if x_scales is not None:
        peaks.data[1] = (quantised.scales * x_scales).max()
    return quantised


def transpose(weight: Tensor, grad: Quantised, x: Quantised | None, peaks: Tensor) -> Transposed:
    weights = Quantised(_transposed(weight, 1 / peaks[0]), peaks[0].repeat(weight.shape[1], 1))
    if x is None:
        return Transposed(weights, None, None, None)
    # Each operand takes half of a token's distance from the peak, so that neither underflows soon.
    share = grad.scales * x.scales / peaks[1]
    half = share.clamp(min=SMALLEST_SCALE**2).log2().div(2).floor().exp2()
    padding = -len(share) % TOKEN_MULTIPLE
    pair = _transposed(grad.values, half, padding), _transposed(x.values, share / half, padding)
    return Transposed(weights, *pair, peaks[1].clone())


def _cast(matrix: Tensor) -> Quantised:
    largest = matrix.abs().amax(1, keepdim=True).double()
    scales = (largest / LARGEST_VALUE).clamp(min=SMALLEST_SCALE).log2().ceil().exp2().float()
    return Quantised((matrix / scales).to(FLOAT8), scales)


def _transposed(matrix: Tensor, factors: Tensor, padding: int = 0) -> Tensor:
    return F.pad(matrix.float() * factors, (0, 0, 0, padding)).t().contiguous().to(FLOAT8)
