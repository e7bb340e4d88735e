"""Qwen3.5's kernels against float64 formulas. test_hybrid.py runs these in the interpreter, gpu/ on a GPU."""

import pytest
import torch
import torch.nn.functional as F

from qvltrain.runtime.replay import FixedSegments
from qvltrain_kernels import pointwise
from qvltrain_kernels.attention import Segments
from qvltrain_kernels.delta_rule import (
    DeltaWeights,
    HeadWidths,
    Projected,
    delta_rule,
    delta_rule_prefill,
    delta_rule_step,
)
from qvltrain_kernels.gates import gated_rms_norm, sigmoid_gate, split_and_rotate
from qvltrain_kernels.linear import adjoining
from tests.kernels.cases import DEVICE, HALF, TOLERANCES, assert_same_function, random, rotated, seeded  # noqa: F401
from tests.support import relative_error

WIDTHS = HeadWidths(128, 128)


def draw(tokens, key_heads=1, heads=2, log_rates=(-5, -1), dtype=HALF):
    channels = 128 * (2 * key_heads + heads)
    inputs = Projected(*(random(tokens, width, dtype=dtype) for width in (channels, heads, heads)))
    log_rates = torch.linspace(*log_rates, heads, device=DEVICE).to(dtype).requires_grad_()
    return inputs, DeltaWeights(random(channels, 1, 4, dtype=dtype, scale=0.5), log_rates, random(heads, dtype=dtype))


def recurrence(inputs, weights, lengths):
    """Token by token."""
    (channels, b, a), (filters, log_rates, biases) = ([tensor.double() for tensor in own] for own in (inputs, weights))
    heads, outputs = b.shape[1], []
    key_heads, fades = (channels.shape[1] // 128 - heads) // 2, (-log_rates.exp() * F.softplus(a + biases)).exp()
    for x, *gates in zip(*(part.split(lengths) for part in (channels, fades, b.sigmoid()))):
        mixed = F.silu((F.pad(x, (0, 0, 3, 0)).unfold(0, 4, 1) * filters[:, 0]).sum(2)).view(len(x), -1, 1, 128)
        *both, values = mixed.split([key_heads, key_heads, heads], dim=1)
        both = [part / (part.square().sum(3, keepdim=True) + 1e-6).sqrt() for part in both]
        by_token = *(part.repeat_interleave(heads // key_heads, 1) for part in both), values
        state = x.new_zeros(heads, 128, 128)
        for q, k, v, fade, beta in zip(*by_token, *(gate[..., None, None] for gate in gates)):
            state = fade * state
            state = state + beta * k.mT * (v - k @ state)
            outputs.append(q @ state)
    return torch.stack(outputs).squeeze(2) / 128**0.5


def assert_follows_the_recurrence(inputs, weights, segments, recompute=False):
    assert_same_function(
        lambda *x: delta_rule(Projected(*x[:3]), DeltaWeights(*x[3:]), WIDTHS, segments, recompute),
        lambda *x: recurrence(x[:3], x[3:], segments.lengths),
        [*inputs, *weights],
    )


def test_delta_rule_over_packed_rows():
    """With the padded tables of a CUDA graph."""
    segments = FixedSegments(68, 3)
    segments.set(Segments([66]))
    assert_follows_the_recurrence(*draw(68), segments)


def test_steps_go_on_from_a_prefill():
    prompts, steps = [1, 65, 2], 2
    lengths = [length + steps for length in prompts]
    inputs, weights = draw(sum(lengths))
    rows = torch.arange(sum(lengths), device=DEVICE).split(lengths)
    read = torch.cat([row[:-steps] for row in rows])
    with torch.no_grad():
        exact = recurrence(inputs, weights, lengths)
        output, *cache = delta_rule_prefill(Projected(*(x[read] for x in inputs)), weights, WIDTHS, Segments(prompts))
        assert relative_error(output, exact[read]) < TOLERANCES[HALF]
        for newest in torch.stack([row[-steps:] for row in rows], dim=1):
            output = delta_rule_step(Projected(*(x[newest] for x in inputs)), weights, WIDTHS, *cache)
            assert relative_error(output, exact[newest]) < TOLERANCES[HALF]


@pytest.mark.parametrize(("width", "dtype"), [(12, torch.float32), (128, HALF)])
def test_gates(width, dtype):
    x, gates, weight = (random(*shape, dtype=dtype) for shape in [(45, 3, width), (45, 3, 2 * width), (width,)])
    assert_same_function(
        lambda x, gates: sigmoid_gate(x, gates[..., width:]),
        lambda x, gates: x * gates[..., width:].sigmoid(),
        [x, gates],
    )
    assert_same_function(
        lambda x, gates, weight: gated_rms_norm(x, gates[..., :width], weight, 1e-2),
        lambda x, gates, weight: F.rms_norm(x, [width], weight, 1e-2) * F.silu(gates[..., :width]),
        [x, gates, weight],
    )


@pytest.mark.parametrize(("width", "turned", "dtype"), [(24, 6, torch.float32), (256, 64, HALF)])
def test_heads_are_split_normed_and_rotated_in_part(width, turned, dtype):
    angles = 50 * torch.rand(7, turned // 2, device=DEVICE)
    shapes = [(7, 4, 2 * width), (7, 2, width), (7, 2, width), (width,), (width,)]
    inputs = [random(*shape, dtype=dtype) for shape in shapes]

    def ours(*x):
        return torch.cat(split_and_rotate(x[:3], angles.cos(), angles.sin(), x[3:], 1e-2), dim=1)

    def positioned(x, weight):
        x = F.rms_norm(x, [width], 1 + weight, 1e-2)
        return torch.cat([rotated(x[..., :turned], angles), x[..., turned:]], dim=2)

    def formula(with_gates, key, value, *weights):
        query, gate = with_gates.chunk(2, dim=2)
        return torch.cat([positioned(query, weights[0]), gate, positioned(key, weights[1]), value], dim=1)

    assert_same_function(ours, formula, inputs)
    grads = torch.autograd.grad(ours(*inputs).sum(), inputs[:3])
    assert adjoining([grad.flatten(1) for grad in grads], 1) is not None


def test_a_norm_adds_its_offset_in_float32():
    def formula(x, update, weight):
        return F.rms_norm(x + update, [96], 1 + weight, 1e-2) + F.rms_norm(x, [96], 1 + weight, 1e-2)

    def ours(x, update, weight):
        ops = pointwise.fused()
        return ops.add_rms_norm(x, update, weight, 1e-2, 1.0)[1] + ops.rms_norm(x, weight, 1e-2, 1.0)

    assert_same_function(ours, formula, [random(5, 96), random(5, 96), random(96)])
