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
    # Room for the largest product of a token's scales in x and in the gradient; then the weight's largest scale.
    peaks: Tensor


class Transposed(NamedTuple):
    """Those that were asked for. The weight's gradient is grad @ x' × peaks[0]."""

    weight: Quantised
    x: Any
    grad: Any


def cast_operands(x: Tensor, weight: Tensor, gated: bool) -> Operands:
    """If `gated`, x holds a gate and its other factor side by side, and what is cast is their SwiGLU."""
    inputs, weights = _cast(swiglu_reference(*x.float().chunk(2, dim=1)) if gated else x), _cast(weight)
    return Operands(inputs, weights, F.pad(weights.scales.max()[None], (1, 0)))


def cast_gradient(grad: Tensor, gate_up: Tensor | None, x_scales: Tensor | None, peaks: Tensor) -> Quantised:
    """With `gate_up`, the gradient first goes back through their SwiGLU. With `x_scales`, this completes `peaks`."""
    if gate_up is not None:
        (gate, up), grad = gate_up.float().chunk(2, dim=1), grad.float()
        grad = torch.cat([torch.ops.aten.silu_backward(grad * up, gate), grad * F.silu(gate)], dim=1)
    quantised = _cast(grad)
    if x_scales is not None:
        peaks.data[0] = (quantised.scales * x_scales).max()
    return quantised


def transpose(weight: Tensor, x: Quantised | None, grad: Quantised, peaks: Tensor, grad_too: bool) -> Transposed:
    """x takes both scales of each token, so the gradient's values stay as they are."""
    weight_t = Quantised(_transposed(weight / peaks[1:], 0), peaks[1].repeat(weight.shape[1], 1))
    if x is None:
        return Transposed(weight_t, None, None)
    padding = -len(x.values) % TOKEN_MULTIPLE
    x_t = _transposed(x.values.float() * (x.scales * grad.scales / peaks[0]), padding)
    return Transposed(weight_t, x_t, _transposed(grad.values.float(), padding) if grad_too else None)


def _cast(matrix: Tensor) -> Quantised:
    least = (matrix.abs().amax(1, keepdim=True).double() / LARGEST_VALUE).float().clamp(min=SMALLEST_SCALE)
    mantissa = least.frexp().mantissa
    scales = torch.where(mantissa == 0.5, least, least / mantissa)  # the next power of two
    return Quantised((matrix / scales).to(FLOAT8), scales)


def _transposed(matrix: Tensor, padding: int) -> Tensor:
    return F.pad(matrix, (0, 0, 0, padding)).t().contiguous().to(FLOAT8)
