"""The gated delta rule in chunks of 64 tokens, for heads of 128.

In a chunk that starts from the state S, with G the running sum of the log decays and D[i, j] = exp(G[i] - G[j]):

    solved = (I + strictly_lower(beta K Kᵀ ∘ D))⁻¹ beta         scores = lower(Q Kᵀ ∘ D)
    U = solved (V - exp(G) K S)                                 O = exp(G) Q S + scores U
    S ← exp(G[-1]) S + (exp(G[-1] - G) K)ᵀ U

`_solve` makes the first line for all chunks at once, and `_scan` the rest along each row. The scans hold S transposed,
so that whatever depends on it is a matmul's left factor, which Hopper reads from registers.

The matmuls always take fp16, as a result passes a dozen roundings, which in bf16 add up to half a percent. Activations
fit fp16's range. Gradients may have any size, so they are measured in units of about the largest.

In a pipelined loop, use each matmul's result at once. If it only accumulates, and its operand is also read as numbers,
Triton 3.6 gives the operand a single buffer, and on Hopper refills it without waiting for the matmul.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from qvltrain_kernels.accumulate import summed_gradient
from qvltrain_kernels.attention import Segments
from qvltrain_kernels.convolution_triton import CHUNK, WIDTH, convolve, convolve_backward, load_block
from qvltrain_kernels.dispatch import is_hopper

# Each row takes one spare state. Where that makes the states over so many times as large, backward computes them again.
MOST_KEPT_PADDING = 1.25
# Zeros need a unit too.
LEAST_UNIT = tl.constexpr(1e-18)


class _Tiling(NamedTuple):
    """For each kernel, the channels that it takes at a time and its pipeline stages."""

    scan: tuple[int, int]
    scan_backward: tuple[int, int]
    chunk_backward: tuple[int, int]


def _tiling(device: torch.device) -> _Tiling:
    """The fastest on an H100; elsewhere one that fits 99 KB of shared memory."""
    return _Tiling((32, 3), (64, 2), (32, 3)) if is_hopper(device) else _Tiling((32, 2), (32, 2), (32, 2))


@triton.jit
def load_gates(
    b: tl.tensor, a: tl.tensor, log_rate: tl.tensor, bias: tl.tensor, live: tl.tensor
) -> tl.tuple:  # fmt: skip
    """Beta, the log decay, and its derivative by `a`. Padding neither writes nor decays."""
    beta = tl.sigmoid(tl.load(b, live, other=0.0).to(tl.float32))
    x = tl.load(a, live, other=0.0).to(tl.float32) + tl.load(bias).to(tl.float32)
    rate, small = tl.where(live, -tl.exp(tl.load(log_rate).to(tl.float32)), 0.0), tl.exp(-tl.abs(x))
    # 1 + small would round a slow decay away.
    softplus = tl.maximum(x, 0.0) + tl.where(small < 1e-3, small - 0.5 * small * small, tl.log(1 + small))
    return tl.where(live, beta, 0.0), rate * softplus, rate * tl.sigmoid(x)


@triton.jit
def _block(blocks: tl.tensor, number: tl.tensor, head: tl.tensor, HEADS: tl.constexpr) -> tl.tuple:
    """A block's first token, the tokens of its row from there on, and its place in tensors of [chunks, heads, ...]."""
    token, before, left, row = load_block(blocks, number)
    return token, left, ((token - before) // CHUNK + row + before // CHUNK) * HEADS + head


@triton.jit
def _load_query_and_key(
    qkv: tl.tensor, token: tl.tensor, live: tl.tensor, head: tl.tensor, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr
) -> tl.tuple:
    STRIDE: tl.constexpr = (2 * KEY_HEADS + HEADS) * WIDTH
    first = qkv + token * STRIDE + head // (HEADS // KEY_HEADS) * WIDTH
    tile = tl.arange(0, CHUNK)[:, None] * STRIDE + tl.arange(0, WIDTH)[None, :]
    query = tl.load(first + tile, live[:, None], other=0.0)
    return query, tl.load(first + KEY_HEADS * WIDTH + tile, live[:, None], other=0.0)


@triton.jit
def _decay_between(running: tl.tensor) -> tl.tensor:
    i = tl.arange(0, CHUNK)
    return tl.exp(tl.where(i[:, None] >= i[None, :], running[:, None] - running[None, :], -float("inf")))


@triton.jit
def _solve(
    qkv: tl.tensor, b: tl.tensor, a: tl.tensor, log_rates: tl.tensor, biases: tl.tensor, chunks: tl.tensor,
    matrices: tl.tensor, decays: tl.tensor, gate_stride: int, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr,
) -> None:  # fmt: skip
    head, i = tl.program_id(0) % HEADS, tl.arange(0, CHUNK)
    token, left, slot = _block(chunks, tl.program_id(0) // HEADS, head, HEADS)
    if left == 0:
        return
    query, key = _load_query_and_key(qkv, token, i < left, head, KEY_HEADS, HEADS)
    gate = (token + i) * gate_stride + head
    beta, log_decay, _ = load_gates(b + gate, a + gate, log_rates + head, biases + head, i < left)
    running = tl.cumsum(log_decay, 0)
    decays += slot * (3 * CHUNK) + i
    tl.store(decays, tl.exp(running))
    tl.store(decays + CHUNK, tl.exp(tl.min(running, 0) - running))
    tl.store(decays + 2 * CHUNK, running)

    row, column, decay = i[:, None], i[None, :], _decay_between(running)
    matrices += slot * (2 * CHUNK * CHUNK) + row * CHUNK + column
    tl.store(matrices + CHUNK * CHUNK, tl.dot(query, tl.trans(key)) * decay)
    system = tl.where(row > column, tl.dot(key, tl.trans(key)) * decay * beta[:, None], 0.0).to(tl.float16)
    # The inverses of the diagonal blocks double in size. No entry exceeds 1, so fp16 is as exact as TF32.
    inverse = tl.where(row == column, 1.0, tl.where(row ^ column == 1, -system, 0.0)).to(tl.float16)
    for level in tl.static_range(1, 6):
        corners = tl.dot(tl.dot(inverse, system).to(tl.float16), inverse)
        inverse = tl.where((row ^ column) >> level == 1, (-corners).to(tl.float16), inverse)
    tl.store(matrices, inverse.to(tl.float32) * beta[None, :])


@triton.jit
def _load_solution(matrices: tl.tensor, decays: tl.tensor, slot: tl.tensor) -> tl.tuple:
    """Solved and scores; the decay from the chunk's start to each token, from each to its end, and over all of it."""
    i = tl.arange(0, CHUNK)
    matrices, decays = matrices + slot * (2 * CHUNK * CHUNK), decays + slot * (3 * CHUNK)
    square = i[:, None] * CHUNK + i[None, :]
    solved, scores = tl.load(matrices + square), tl.load(matrices + CHUNK * CHUNK + square)
    return solved, scores, tl.load(decays + i), tl.load(decays + CHUNK + i), tl.load(decays + CHUNK - 1)


@triton.jit
def _scan(
    qkv: tl.tensor, matrices: tl.tensor, decays: tl.tensor, rows: tl.tensor,
    outputs: tl.tensor, states: tl.tensor, last_states: tl.tensor,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, PART: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    STRIDE: tl.constexpr = (2 * KEY_HEADS + HEADS) * WIDTH
    row_head, i = tl.program_id(0) // (WIDTH // PART), tl.arange(0, CHUNK)
    head, channel = row_head % HEADS, tl.program_id(0) % (WIDTH // PART) * PART + tl.arange(0, PART)[:, None]
    start, length, first_slot = _block(rows, row_head // HEADS, head, HEADS)
    tile, key_channel = i[None, :] * (HEADS * WIDTH) + channel, tl.arange(0, WIDTH)[None, :]
    state = tl.zeros([PART, WIDTH], tl.float32)
    for chunk in tl.range(tl.cdiv(length, CHUNK), num_stages=STAGES):
        token, slot, live = start + chunk * CHUNK, first_slot + chunk * HEADS, i + chunk * CHUNK < length
        query, key = _load_query_and_key(qkv, token, live, head, KEY_HEADS, HEADS)
        values = qkv + token * STRIDE + (2 * KEY_HEADS + head) * WIDTH + (i[None, :] * STRIDE + channel)
        value = tl.load(values, live[None, :], other=0.0)
        solved, scores, from_start, to_end, overall = _load_solution(matrices, decays, slot)
        rounded, place = state.to(tl.float16), (token * HEADS + head) * WIDTH
        error = value.to(tl.float32) - tl.dot(rounded, tl.trans(key)) * from_start[None, :]
        update = tl.dot(error.to(tl.float16), tl.trans(solved))
        if states is not None:
            tl.store(states + slot * (WIDTH * WIDTH) + (channel * WIDTH + key_channel), rounded)
            tl.store(values, update, live[None, :])
        if outputs is not None:
            output = tl.dot(rounded, tl.trans(query)) * from_start[None, :]
            tl.store(outputs + place + tile, tl.dot(update.to(tl.float16), tl.trans(scores), output), live[None, :])
        state = tl.dot((update * to_end[None, :]).to(tl.float16), key, state * overall)
    if last_states is not None:
        tl.store(last_states + row_head.to(tl.int64) * (WIDTH * WIDTH) + (key_channel * WIDTH + channel), state)


@triton.jit
def _unit_of(values: tl.tensor) -> tl.tensor:
    """The largest one's exponent alone, as scaling by a power of two rounds nothing."""
    largest = tl.maximum(tl.max(tl.abs(values)).to(tl.float32), LEAST_UNIT)
    return (largest.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit
def _find_units(output_grads: tl.tensor, rows: tl.tensor, units: tl.tensor, HEADS: tl.constexpr) -> None:
    """One for each row and head, stored for each of its chunks."""
    head, i = tl.program_id(0) % HEADS, tl.arange(0, 4 * CHUNK)[:, None]
    start, length, first_slot = _block(rows, tl.program_id(0) // HEADS, head, HEADS)
    tile, unit = i * (HEADS * WIDTH) + tl.arange(0, WIDTH)[None, :], 0.0
    for first in range(0, length, 4 * CHUNK):
        grad = tl.load(output_grads + ((start + first) * HEADS + head) * WIDTH + tile, i < length - first, other=0.0)
        unit = tl.maximum(unit, _unit_of(grad))
    for chunk in range(tl.cdiv(length, CHUNK)):
        tl.store(units + first_slot + chunk * HEADS, unit)


@triton.jit
def _scan_backward(
    output_grads: tl.tensor, qkv: tl.tensor, matrices: tl.tensor, decays: tl.tensor, rows: tl.tensor,
    units: tl.tensor, grads: tl.tensor, state_grads: tl.tensor,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, PART: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """The gradients of the values, and of the state after each chunk."""
    row_head, i = tl.program_id(0) // (WIDTH // PART), tl.arange(0, CHUNK)
    head, channel = row_head % HEADS, tl.program_id(0) % (WIDTH // PART) * PART + tl.arange(0, PART)[:, None]
    start, length, first_slot = _block(rows, row_head // HEADS, head, HEADS)
    # With a scalar here, Triton would take the scaled gradient through shared memory twice.
    unit = tl.load(units + first_slot + 0 * channel)
    state_grad, count = tl.zeros([PART, WIDTH], tl.float32), tl.cdiv(length, CHUNK)
    for turn in tl.range(count, num_stages=STAGES):
        chunk = count - 1 - turn
        token, slot, live = start + chunk * CHUNK, first_slot + chunk * HEADS, i + chunk * CHUNK < length
        query, key = _load_query_and_key(qkv, token, live, head, KEY_HEADS, HEADS)
        own = output_grads + (token * HEADS + head) * WIDTH
        grad = tl.load(own + (i[None, :] * (HEADS * WIDTH) + channel), live[None, :], other=0.0) * (1 / unit)
        solved, scores, from_start, to_end, overall = _load_solution(matrices, decays, slot)
        rounded = state_grad.to(tl.float16)
        update_grad = tl.dot(grad.to(tl.float16), scores, tl.dot(rounded, tl.trans(key)) * to_end[None, :])
        value_grad = tl.dot(update_grad.to(tl.float16), solved)
        tl.store(state_grads + slot * (WIDTH * WIDTH) + (channel * WIDTH + tl.arange(0, WIDTH)[None, :]), rounded)
        own = grads + ((3 * token + 2) * HEADS + head) * WIDTH
        tl.store(own + (i[None, :] * (3 * HEADS * WIDTH) + channel), value_grad * unit, live[None, :])
        state_grad = tl.dot((grad * from_start[None, :]).to(tl.float16), query, state_grad * overall)
        state_grad = tl.dot((value_grad * -from_start[None, :]).to(tl.float16), key, state_grad)


@triton.jit
def _chunk_backward(
    output_grads: tl.tensor, qkv: tl.tensor, states: tl.tensor, state_grads: tl.tensor, units: tl.tensor,
    decays: tl.tensor, b: tl.tensor, a: tl.tensor, log_rates: tl.tensor, biases: tl.tensor, chunks: tl.tensor,
    grads: tl.tensor, gate_grads: tl.tensor, weight_terms: tl.tensor, gate_stride: int, grad_stride: int,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, PART: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """The gradients of queries, keys and gates, for some key channels at a time."""
    STRIDE: tl.constexpr = (2 * KEY_HEADS + HEADS) * WIDTH
    head, i = tl.program_id(0) % HEADS, tl.arange(0, CHUNK)
    token, left, slot = _block(chunks, tl.program_id(0) // HEADS, head, HEADS)
    row, column, live, channel = i[:, None], i[None, :], i < left, tl.arange(0, WIDTH)
    place, tile = (token * HEADS + head) * WIDTH, row * (HEADS * WIDTH) + channel[None, :]
    grads, decays = grads + (3 * token * HEADS + head) * WIDTH, decays + slot * (3 * CHUNK)
    grad = tl.load(output_grads + place + tile, live[:, None], other=0.0)
    updates = qkv + token * STRIDE + (2 * KEY_HEADS + head) * WIDTH
    update = tl.load(updates + (row * STRIDE + channel[None, :]), live[:, None], other=0.0)
    value_grad = tl.load(
        grads + (row * (3 * HEADS * WIDTH) + 2 * HEADS * WIDTH + channel[None, :]), live[:, None], other=0.0
    )
    unit = tl.load(units + slot)
    grad, value_grad = (grad * (1 / unit)).to(tl.float16), (value_grad * (1 / unit)).to(tl.float16)
    running = tl.load(decays + 2 * CHUNK + i)
    decay = _decay_between(running)
    # Of Q Kᵀ and of K Kᵀ.
    scores_grad, products = tl.dot(grad, tl.trans(update)) * decay, tl.dot(value_grad, tl.trans(update))
    system_grad = tl.where(row > column, -products * decay, 0.0)
    # A token's update and its value's gradient are both proportional to its beta.
    scaled_beta_grad = tl.sum(tl.where(row == column, products, 0.0), 1) * unit
    # These two grow with the values, so from here on the unit includes their size.
    shrink = 1 / _unit_of(tl.maximum(tl.abs(scores_grad), tl.abs(system_grad)))
    scores_grad, system_grad = (scores_grad * shrink).to(tl.float16), (system_grad * shrink).to(tl.float16)
    from_start, to_end = tl.load(decays + i)[:, None] * shrink, tl.load(decays + CHUNK + i)[:, None] * shrink
    overall, unit = tl.load(decays + CHUNK - 1) * shrink, unit / shrink
    # Transposing both would take so much shared memory that a multiprocessor held only one program.
    decay = tl.exp(tl.where(row <= column, running[None, :] - running[:, None], -float("inf")))
    scores_grad_t = (tl.dot(update, tl.trans(grad)) * decay * shrink).to(tl.float16)
    system_grad_t = tl.trans(system_grad)

    qkv, part = qkv + token * STRIDE + head // (HEADS // KEY_HEADS) * WIDTH, tl.arange(0, PART)[None, :]
    states, state_grads = states + slot * (WIDTH * WIDTH), state_grads + slot * (WIDTH * WIDTH)
    running_grad, to_end_grad = tl.zeros([CHUNK], tl.float32), tl.zeros([CHUNK], tl.float32)
    overall_grads = tl.zeros([WIDTH], tl.float32)
    for first in tl.range(0, WIDTH, PART, num_stages=STAGES):
        query = tl.load(qkv + first + (row * STRIDE + part), live[:, None], other=0.0)
        key = tl.load(qkv + first + (row * STRIDE + KEY_HEADS * WIDTH + part), live[:, None], other=0.0)
        state = tl.load(states + first + (channel[:, None] * WIDTH + part))
        state_grad = tl.load(state_grads + first + (channel[:, None] * WIDTH + part))
        overall_grads += tl.sum(state.to(tl.float32) * state_grad.to(tl.float32), 1)
        query_grad = tl.dot(scores_grad, key, tl.dot(grad, state) * from_start)
        tl.store(grads + first + (row * (3 * HEADS * WIDTH) + part), query_grad * unit, live[:, None])
        # A key reads the state and earlier keys' updates, is read by later tokens, and is written to the next state.
        reads = tl.dot(system_grad, key, tl.dot(value_grad, state) * -from_start)
        is_read = tl.dot(system_grad_t, key, tl.dot(scores_grad_t, query))
        writes = tl.dot(update, state_grad) * to_end
        key_grads = grads + first + (row * (3 * HEADS * WIDTH) + HEADS * WIDTH + part)
        tl.store(key_grads, (reads + is_read + writes) * unit, live[:, None])
        # Before they are rounded, as the terms of a pair of tokens must cancel in the sum below.
        running_grad += tl.sum(query_grad * query + (reads - is_read) * key, 1)
        to_end_grad += tl.sum(writes * key, 1)

    # A token's log decay is part of G from that token on, and of the decay to the end for those before it.
    earlier = to_end_grad - running_grad
    decay_grad = (tl.sum(running_grad) + (tl.cumsum(earlier, 0) - earlier) + tl.sum(overall_grads) * overall) * unit
    gate = (token + i) * gate_stride + head
    beta, log_decay, slope = load_gates(b + gate, a + gate, log_rates + head, biases + head, live)
    gate_grads += (token + i) * grad_stride + head
    tl.store(gate_grads, scaled_beta_grad * (1 - beta) / tl.maximum(beta, 1e-30), live)
    tl.store(gate_grads + HEADS, decay_grad * slope, live)
    tl.store(weight_terms + tl.program_id(0), tl.sum(decay_grad * log_decay))
    tl.store(weight_terms + tl.num_programs(0) + tl.program_id(0), tl.sum(decay_grad * slope))


class _Chunked(NamedTuple):
    """What backward needs of forward."""

    qkv: Tensor  # after the convolution, with U in the place of V
    matrices: Tensor  # [chunks, heads, 2, CHUNK, CHUNK]
    decays: Tensor  # [chunks, heads, 3, CHUNK]
    states: Any  # [chunks, heads, value width, key width], before each chunk


def _tables(segments: Segments, device: torch.device) -> tuple[Tensor, Tensor]:
    """The chunks, and the rows with the longest first."""
    return segments.blocks(device, CHUNK.value, "scan"), segments.blocks(device, 2**30, "scan")


def head_counts(channels: Tensor, b: Tensor) -> tuple[int, int]:
    """Of keys and of values."""
    return (channels.shape[1] // WIDTH.value - b.shape[1]) // 2, b.shape[1]


def _forward(
    inputs: tuple[Tensor, ...], weights: tuple[Tensor, ...], segments: Segments,
    output: Tensor | None, for_backward: bool, last_states: Tensor | None = None,
) -> _Chunked:  # fmt: skip
    (channels, b, a), (filters, log_rates, biases), chunk, width = inputs, weights, CHUNK.value, WIDTH.value
    (chunks, rows), (key_heads, heads) = _tables(segments, b.device), head_counts(channels, b)
    qkv = convolve(channels, filters, chunks, key_heads)
    slots, empty = len(b) // chunk + len(rows), qkv.new_empty
    matrices, decays = empty(slots, heads, 2, chunk, chunk), empty(slots, heads, 3, chunk, dtype=torch.float32)
    _solve[(len(chunks) * heads,)](
        qkv, b, a, log_rates, biases, chunks, matrices, decays, b.stride(0), key_heads, heads
    )
    states = empty(slots, heads, width, width) if for_backward else None
    part, stages = _tiling(b.device).scan
    _scan[(len(rows) * heads * width // part,)](
        qkv, matrices, decays, rows, output, states, last_states, key_heads, heads, part, stages
    )
    return _Chunked(qkv, matrices, decays, states)


class _DeltaRule(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, segments: Segments, keep: bool, *tensors: Tensor) -> Tensor:
        # The parameters themselves, as in `linear.py`.
        inputs, ctx.weights, ctx.segments = tensors[:3], tensors[3:], segments
        output = inputs[0].new_empty(*inputs[1].shape, WIDTH.value)
        chunked = _forward(inputs, ctx.weights, segments, output, keep)
        ctx.save_for_backward(*inputs, *(chunked if keep else ()))
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (channels, b, a, *kept), (filters, log_rates, biases) = ctx.saved_tensors, ctx.weights
        qkv, matrices, decays, states = kept or _forward((channels, b, a), ctx.weights, ctx.segments, None, True)
        (chunks, rows), (key_heads, heads) = _tables(ctx.segments, b.device), head_counts(channels, b)
        grads, state_grads = grad.new_empty(len(b), 3, heads, WIDTH.value), torch.empty_like(states)
        grad, units = grad.contiguous(), decays.new_empty(decays.shape[:2])
        _find_units[(len(rows) * heads,)](grad, rows, units, heads, num_warps=8)
        part, stages = _tiling(b.device).scan_backward
        _scan_backward[(len(rows) * heads * WIDTH.value // part,)](
            grad, qkv, matrices, decays, rows, units, grads, state_grads, key_heads, heads, part, stages
        )
        # Side by side, for `linear.py` to take as one, and with each token's at a multiple of 128 bytes.
        widths = [qkv.shape[1], heads, heads, -2 * heads % 64]
        joined = grad.new_empty(len(b), sum(widths))
        channels_grad, b_grad, a_grad, _ = joined.split(widths, dim=1)
        terms = decays.new_empty(2, len(chunks), heads)
        _chunk_backward[(len(chunks) * heads,)](
            grad, qkv, states, state_grads, units, decays, b, a, log_rates, biases, chunks, grads, b_grad, terms,
            b.stride(0), joined.stride(0), key_heads, heads, *_tiling(b.device).chunk_backward,
        )  # fmt: skip
        del state_grads
        trained = ctx.needs_input_grad[5:]
        filter_terms: Any = convolve_backward(grads, channels, filters, chunks, key_heads, channels_grad, trained[0])
        weight_grads = [
            summed_gradient(weight, own) if needed else None
            for weight, own, needed in zip(ctx.weights, (filter_terms, *terms), trained)
        ]
        return None, None, channels_grad, b_grad, a_grad, *weight_grads


def delta_rule(inputs: tuple[Tensor, ...], weights: tuple[Tensor, ...], segments: Segments, recompute: bool) -> Tensor:
    differentiated = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (*inputs, *weights))
    tokens, rows = len(inputs[0]), len(_tables(segments, inputs[0].device)[1])
    dense = tokens + CHUNK.value * rows <= MOST_KEPT_PADDING * tokens
    return _DeltaRule.apply(segments, differentiated and dense and not recompute, *inputs, *weights)


def prefill(inputs: tuple[Tensor, ...], weights: tuple[Tensor, ...], segments: Segments) -> tuple[Tensor, Tensor]:
    """The output, and each row's last state."""
    b, width = inputs[1], WIDTH.value
    rows = _tables(segments, b.device)[1]
    output, states = b.new_empty(*b.shape, width), b.new_empty(len(rows), b.shape[1], width, width, dtype=torch.float32)
    _forward(inputs, weights, segments, output, False, states)
    return output, states[rows[:, 0].argsort()]
