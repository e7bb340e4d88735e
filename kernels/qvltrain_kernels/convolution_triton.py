"""What comes before the delta rule: a causal convolution of four taps, SiLU, and unit length for queries and keys.

A program walks along one chunk of a few heads with the last inputs in registers, so each is read once.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from qvltrain_kernels import delta_rule_plain
from qvltrain_kernels.swiglu_triton import sigmoid_of

CHUNK, WIDTH, TAPS = tl.constexpr(64), tl.constexpr(128), tl.constexpr(4)
EPS, QUERY_SCALE = tl.constexpr(delta_rule_plain.UNIT_LENGTH_EPS), tl.constexpr(WIDTH.value**-0.5)
# Heads for each program, warps, and tokens loaded ahead.
FORWARD, BACKWARD = (1, 1, 8), (2, 1, 4)


@triton.jit
def load_taps(filters: tl.tensor, channel: tl.tensor) -> tl.tuple:
    first, second = tl.load(filters + channel * TAPS), tl.load(filters + channel * TAPS + 1)
    third, fourth = tl.load(filters + channel * TAPS + 2), tl.load(filters + channel * TAPS + 3)
    return first.to(tl.float32), second.to(tl.float32), third.to(tl.float32), fourth.to(tl.float32)


@triton.jit
def load_block(blocks: tl.tensor, number: tl.tensor) -> tl.tuple:
    """One of `Segments.blocks`: its first token, its row's tokens before it and from it on, and the row's number."""
    own = blocks + 4 * number
    start, length, before = tl.load(own), tl.load(own + 1), tl.load(own + 2)
    return (start + before).to(tl.int64), before, length - before, tl.load(own + 3)


@triton.jit
def _place(chunks: tl.tensor, HEADS: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    """This program's chunk and first head, and where the chunk lies."""
    chunk, head = tl.program_id(0) // (HEADS // TILE), tl.program_id(0) % (HEADS // TILE) * TILE
    token, before, left, _ = load_block(chunks, chunk)
    return chunk.to(tl.int64), head, token, before, left


@triton.jit
def _history(xs: tl.tensor, stride: int, before: tl.tensor) -> tl.tuple:
    first, second = tl.load(xs - 3 * stride, before > 0, other=0.0), tl.load(xs - 2 * stride, before > 0, other=0.0)
    return first.to(tl.float32), second.to(tl.float32), tl.load(xs - stride, before > 0, other=0.0).to(tl.float32)


@triton.jit
def _shifted(x1: tl.tensor, x2: tl.tensor, x3: tl.tensor) -> tl.tuple:
    # Triton pipelines no loop that hands a value on unchanged.
    return x1 + 0.0, x2 + 0.0, x3


@triton.jit
def _convolve(
    xs: tl.tensor, filters: tl.tensor, outputs: tl.tensor, chunks: tl.tensor, stride: int,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, TILE: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    _, head, token, before, left = _place(chunks, HEADS, TILE)
    channel = (head + tl.arange(0, TILE)[:, None]) * WIDTH + tl.arange(0, WIDTH)[None, :]
    xs, outputs = xs + token * stride, outputs + token * (HEADS * WIDTH)
    w0, w1, w2, w3 = load_taps(filters, channel)
    x0, x1, x2 = _history(xs + channel, stride, before)
    length = tl.where(head < KEY_HEADS, QUERY_SCALE, 1.0)
    for step in tl.range(tl.minimum(left, CHUNK), num_stages=STAGES):
        x3 = tl.load(xs + step * stride + channel).to(tl.float32)
        y = w0 * x0 + w1 * x1 + w2 * x2 + w3 * x3
        y *= sigmoid_of(y)
        if head < 2 * KEY_HEADS:
            y *= length * tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) + EPS)
        tl.store(outputs + step * (HEADS * WIDTH) + channel, y)
        x0, x1, x2 = _shifted(x1, x2, x3)


@triton.jit
def _convolve_backward(
    grads: tl.tensor, xs: tl.tensor, filters: tl.tensor, x_grads: tl.tensor, filter_terms: tl.tensor,
    chunks: tl.tensor, stride: int, grad_stride: int,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, TILE: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    VALUE_HEADS: tl.constexpr = HEADS - 2 * KEY_HEADS
    GROUP: tl.constexpr = VALUE_HEADS // KEY_HEADS
    chunk, head, token, before, left = _place(chunks, HEADS, TILE)
    heads, column, normed = head + tl.arange(0, TILE)[:, None], tl.arange(0, WIDTH)[None, :], head < 2 * KEY_HEADS
    channel = heads * WIDTH + column
    source = tl.where(normed, heads * GROUP, heads + 2 * (VALUE_HEADS - KEY_HEADS)) * WIDTH + column
    xs, x_grads, grads = xs + token * stride, x_grads + token * grad_stride, grads + token * (3 * VALUE_HEADS * WIDTH)
    w0, w1, w2, w3 = load_taps(filters, channel)
    x0, x1, x2 = _history(xs + channel, stride, before)
    length, zero = tl.where(head < KEY_HEADS, QUERY_SCALE, 1.0), tl.zeros([TILE, WIDTH], tl.float32)
    sum0, sum1, sum2, sum3, due0, due1, due2 = zero, zero, zero, zero, zero, zero, zero
    # An input's gradient is complete three tokens later.
    for step in tl.range(tl.minimum(left, CHUNK) + 3, num_stages=STAGES):
        x3 = tl.load(xs + step * stride + channel, step < left, other=0.0).to(tl.float32)
        first = grads + step * (3 * VALUE_HEADS * WIDTH) + source
        grad = tl.load(first, step < left, other=0.0).to(tl.float32)
        for member in tl.static_range(1, GROUP):
            grad += tl.load(first + member * WIDTH, normed & (step < left), other=0.0).to(tl.float32)
        mixed = w0 * x0 + w1 * x1 + w2 * x2 + w3 * x3
        sigmoid = sigmoid_of(mixed)
        y = mixed * sigmoid
        if normed:
            scale = tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) + EPS)
            grad = (grad - y * (tl.sum(grad * y, 1, keep_dims=True) * scale * scale)) * (scale * length)
        grad *= sigmoid + y * (1 - sigmoid)
        tl.store(x_grads + (step - 3) * grad_stride + channel, due0 + w0 * grad, step >= 3)
        due0, due1, due2 = due1 + w1 * grad, due2 + w2 * grad, w3 * grad
        if step < CHUNK:
            sum0, sum1, sum2, sum3 = sum0 + grad * x0, sum1 + grad * x1, sum2 + grad * x2, sum3 + grad * x3
        x0, x1, x2 = _shifted(x1, x2, x3)
    if filter_terms is not None:
        sums = tl.reshape(tl.join(tl.join(sum0, sum2), tl.join(sum1, sum3)), [TILE * WIDTH * TAPS])
        tl.store(filter_terms + (chunk * HEADS + head) * (WIDTH * TAPS) + tl.arange(0, TILE * WIDTH * TAPS), sums)


def convolve(x: Tensor, filters: Tensor, chunks: Tensor, key_heads: int) -> Tensor:
    """From [tokens, channels] to the same in fp16: queries, keys, then values. `chunks` are `Segments.blocks`."""
    heads, (most, warps, stages) = x.shape[1] // WIDTH.value, FORWARD
    output, tile = x.new_empty(x.shape, dtype=torch.float16), math.gcd(most, key_heads)
    _convolve[(len(chunks) * heads // tile,)](
        x, filters, output, chunks, x.stride(0), key_heads, heads, tile, stages, num_warps=warps
    )
    return output


def convolve_backward(
    grads: Tensor, x: Tensor, filters: Tensor, chunks: Tensor, key_heads: int, out: Tensor, trained: bool
) -> Tensor | None:
    """Fills `out`, and gives each chunk's term for the filters. `grads` has a query and a key for each value head."""
    heads, (most, warps, stages) = x.shape[1] // WIDTH.value, BACKWARD
    tile = math.gcd(most, key_heads)
    terms = x.new_empty(len(chunks), *filters.shape, dtype=torch.float32) if trained else None
    _convolve_backward[(len(chunks) * heads // tile,)](
        grads, x, filters, out, terms, chunks, x.stride(0), out.stride(0), key_heads, heads, tile, stages,
        num_warps=warps,
    )  # fmt: skip
    return terms
