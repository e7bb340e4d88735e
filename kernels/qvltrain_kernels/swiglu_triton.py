"""SwiGLU, forward and backward, each in one pass over memory."""

import math

import triton
import triton.language as tl
from torch import Tensor

BLOCK = 1024
LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def sigmoid_of(x: tl.tensor) -> tl.tensor:
    """As `tl.sigmoid`, in four instructions fewer."""
    return 1 / (1 + tl.exp2(x * -LOG2_E))


@triton.jit
def swiglu_of(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    return gate * sigmoid_of(gate) * up


@triton.jit
def swiglu_gradients(grad: tl.tensor, gate: tl.tensor, up: tl.tensor) -> tl.tuple:
    sigmoid = sigmoid_of(gate)
    silu = gate * sigmoid
    return grad * up * (sigmoid + silu * (1 - sigmoid)), grad * silu


@triton.jit
def _columns(WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    """This program's token, its columns, and which of them exist."""
    column = tl.program_id(0) % tl.cdiv(WIDTH, BLOCK) * BLOCK + tl.arange(0, BLOCK)
    return (tl.program_id(0) // tl.cdiv(WIDTH, BLOCK)).to(tl.int64), column, column < WIDTH


@triton.jit
def _swiglu(
    gates: tl.tensor, ups: tl.tensor, outputs: tl.tensor, STRIDE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    token, column, mask = _columns(WIDTH, BLOCK)
    index = token * STRIDE + column
    gate, up = tl.load(gates + index, mask).to(tl.float32), tl.load(ups + index, mask).to(tl.float32)
    tl.store(outputs + token * WIDTH + column, swiglu_of(gate, up), mask)


@triton.jit
def _swiglu_backward(
    grads: tl.tensor, gates: tl.tensor, ups: tl.tensor, joined: tl.tensor,
    STRIDE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token, column, mask = _columns(WIDTH, BLOCK)
    index = token * STRIDE + column
    gate, up = tl.load(gates + index, mask).to(tl.float32), tl.load(ups + index, mask).to(tl.float32)
    of_gate, of_up = swiglu_gradients(tl.load(grads + token * WIDTH + column, mask).to(tl.float32), gate, up)
    joined += token * (2 * WIDTH) + column
    tl.store(joined, of_gate, mask)
    tl.store(joined + WIDTH, of_up, mask)


def activate(gate: Tensor, up: Tensor) -> Tensor:
    (tokens, width), output = gate.shape, gate.new_empty(gate.shape)
    _swiglu[(tokens * math.ceil(width / BLOCK),)](gate, up, output, gate.stride(0), width, BLOCK)
    return output


def joined_gradients(grad: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    """[tokens, 2 × width]: the gradient of the gate, then that of the other factor."""
    tokens, width = gate.shape
    joined = gate.new_empty(tokens, 2 * width)
    _swiglu_backward[(tokens * math.ceil(width / BLOCK),)](grad, gate, up, joined, gate.stride(0), width, BLOCK)
    return joined
