"""SwiGLU, forward and backward, each in one pass over memory."""

import math

import triton
import triton.language as tl
from torch import Tensor

BLOCK = 1024


@triton.jit
def _columns(WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    """This program's token, its columns, and which of them exist."""
    column = tl.program_id(0) % tl.cdiv(WIDTH, BLOCK) * BLOCK + tl.arange(0, BLOCK)
    return (tl.program_id(0) // tl.cdiv(WIDTH, BLOCK)).to(tl.int64), column, column < WIDTH


@triton.jit
def _swiglu(gates: tl.tensor, ups: tl.tensor, outputs: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    token, column, mask = _columns(WIDTH, BLOCK)
    index = token * WIDTH + column
    gate, up = tl.load(gates + index, mask).to(tl.float32), tl.load(ups + index, mask).to(tl.float32)
    tl.store(outputs + index, gate * tl.sigmoid(gate) * up, mask)


@triton.jit
def _swiglu_backward(
    grads: tl.tensor, gates: tl.tensor, ups: tl.tensor, joined: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    token, column, mask = _columns(WIDTH, BLOCK)
    index = token * WIDTH + column
    gate, up = tl.load(gates + index, mask).to(tl.float32), tl.load(ups + index, mask).to(tl.float32)
    grad, sigmoid = tl.load(grads + index, mask).to(tl.float32), tl.sigmoid(gate)
    joined += token * (2 * WIDTH) + column
    tl.store(joined, grad * up * sigmoid * (1 + gate * (1 - sigmoid)), mask)
    tl.store(joined + WIDTH, grad * gate * sigmoid, mask)


def activate(gate: Tensor, up: Tensor) -> Tensor:
    (tokens, width), output = gate.shape, gate.new_empty(gate.shape)
    _swiglu[(tokens * math.ceil(width / BLOCK),)](gate, up, output, width, BLOCK)
    return output


def joined_gradients(grad: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    """[tokens, 2 × width]: the gradient of the gate, then that of the other factor."""
    tokens, width = gate.shape
    joined = gate.new_empty(tokens, 2 * width)
    _swiglu_backward[(tokens * math.ceil(width / BLOCK),)](grad, gate, up, joined, width, BLOCK)
    return joined
