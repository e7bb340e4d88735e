"""The tanh GELU, written as x sigmoid(LINEAR x + CUBIC x³)."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 2048
LINEAR = tl.constexpr(2 * math.sqrt(2 / math.pi))
CUBIC = tl.constexpr(0.044715 * LINEAR.value)


@triton.jit
def _gelu(xs: tl.tensor, grads: tl.tensor, outputs: tl.tensor, size: tl.int64, BLOCK: tl.constexpr) -> None:
    """Given the output's gradient, it writes the input's instead."""
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = index < size
    x = tl.load(xs + index, mask).to(tl.float32)
    gate = tl.sigmoid(x * (LINEAR + CUBIC * x * x))
    if grads is None:
        tl.store(outputs + index, x * gate, mask)
    else:
        slope = gate + x * gate * (1 - gate) * (LINEAR + 3 * CUBIC * x * x)
        tl.store(outputs + index, slope * tl.load(grads + index, mask).to(tl.float32), mask)


def _launch(x: Tensor, grad: Tensor | None) -> Tensor:
    output = torch.empty_like(x)
    _gelu[(math.ceil(x.numel() / BLOCK),)](x, grad, output, x.numel(), BLOCK, num_warps=4)
    return output


class _Gelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return _launch(x, None)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _launch(ctx.saved_tensors[0], grad.contiguous())


def gelu_tanh(x: Tensor) -> Tensor:
    return _Gelu.apply(x.contiguous())
