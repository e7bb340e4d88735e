"""One token of the convolution and the gated delta rule, in one pass over the states."""

import triton
import triton.language as tl
from torch import Tensor

from qvltrain_kernels.convolution_triton import EPS, QUERY_SCALE, TAPS, WIDTH, load_taps
from qvltrain_kernels.delta_rule_triton import head_counts, load_gates


@triton.jit
def _convolve_head(
    xs: tl.tensor, history: tl.tensor, filters: tl.tensor, head: tl.tensor, CHANNELS: tl.constexpr
) -> tl.tensor:
    channel = head * WIDTH + tl.arange(0, WIDTH)
    history += channel
    x0, x1, x2 = tl.load(history), tl.load(history + CHANNELS), tl.load(history + 2 * CHANNELS)
    x3 = tl.load(xs + channel)
    w0, w1, w2, w3 = load_taps(filters, channel)
    y = w0 * x0 + w1 * x1 + w2 * x2 + w3 * x3
    return y * tl.sigmoid(y)


@triton.jit
def _shift_history(xs: tl.tensor, history: tl.tensor, head: tl.tensor, CHANNELS: tl.constexpr) -> None:
    channel = head * WIDTH + tl.arange(0, WIDTH)
    history += channel
    x1, x2, x3 = tl.load(history + CHANNELS), tl.load(history + 2 * CHANNELS), tl.load(xs + channel)
    # Other warps may still be reading the same channels.
    tl.debug_barrier()
    tl.store(history, x1)
    tl.store(history + CHANNELS, x2)
    tl.store(history + 2 * CHANNELS, x3)


@triton.jit
def _step(
    xs: tl.tensor, b: tl.tensor, a: tl.tensor, filters: tl.tensor, log_rates: tl.tensor, biases: tl.tensor,
    states: tl.tensor, history: tl.tensor, outputs: tl.tensor, stride: int, gate_stride: int,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes all value heads of one key head, as it alone may shift that head's history."""
    CHANNELS: tl.constexpr = (2 * KEY_HEADS + HEADS) * WIDTH
    sequence, key_head, i = (
        (tl.program_id(0) // KEY_HEADS).to(tl.int64),
        tl.program_id(0) % KEY_HEADS,
        tl.arange(0, WIDTH),
    )
    xs, history = xs + sequence * stride, history + sequence * ((TAPS - 1) * CHANNELS)
    query = _convolve_head(xs, history, filters, key_head, CHANNELS)
    key = _convolve_head(xs, history, filters, KEY_HEADS + key_head, CHANNELS)
    query, key = query * (QUERY_SCALE * tl.rsqrt(tl.sum(query * query) + EPS)), key * tl.rsqrt(tl.sum(key * key) + EPS)
    for member in range(HEADS // KEY_HEADS):
        head = key_head * (HEADS // KEY_HEADS) + member
        own = states + (sequence * HEADS + head) * (WIDTH * WIDTH) + (i[:, None] * WIDTH + i[None, :])
        state, gate = tl.load(own), sequence * gate_stride + head
        beta, log_decay, _ = load_gates(b + gate, a + gate, log_rates + head, biases + head, head < HEADS)
        value = _convolve_head(xs, history, filters, 2 * KEY_HEADS + head, CHANNELS)
        state *= tl.exp(log_decay)
        state += key[:, None] * (beta * (value - tl.sum(state * key[:, None], 0)))[None, :]
        tl.store(own, state)
        tl.store(outputs + (sequence * HEADS + head) * WIDTH + i, tl.sum(state * query[:, None], 0))
        _shift_history(xs, history, 2 * KEY_HEADS + head, CHANNELS)
    _shift_history(xs, history, key_head, CHANNELS)
    _shift_history(xs, history, KEY_HEADS + key_head, CHANNELS)


def step(inputs: tuple[Tensor, ...], weights: tuple[Tensor, ...], states: Tensor, history: Tensor) -> Tensor:
    channels, b, _ = inputs
    assert states.is_contiguous() and history.is_contiguous()
    (key_heads, heads), output = head_counts(channels, b), b.new_empty(*b.shape, WIDTH.value)
    _step[(len(b) * key_heads,)](
        *inputs, *weights, states, history, output, channels.stride(0), b.stride(0), key_heads, heads
    )
    return output
