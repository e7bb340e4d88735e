"""The chunked delta rule against its recurrence, token by token in float64."""

import random

import pytest
import torch
import torch.nn.functional as F

from qvltrain_kernels import delta_rule_plain as chunked
from qvltrain_kernels.attention import Segments
from qvltrain_kernels.delta_rule_plain import DeltaInputs, delta_rule, prefill, step
from tests.support import relative_error

KEY_HEADS, VALUE_HEADS, KEY_WIDTH, VALUE_WIDTH = 2, 4, 8, 6


def draw(tokens, seed, decay=0.1, taps=4, dtype=torch.float32):
    torch.manual_seed(seed)
    query, key = torch.randn(2, tokens, KEY_HEADS, KEY_WIDTH).to(dtype)
    value = torch.randn(tokens, VALUE_HEADS, VALUE_WIDTH).to(dtype)
    inputs = DeltaInputs(query, key, value, -decay * torch.rand(tokens, VALUE_HEADS), torch.rand(tokens, VALUE_HEADS))
    return inputs, torch.randn(inputs.channels().shape[1], 1, taps).to(dtype)


def recurrence(inputs, filters, lengths):
    outputs, taps = [], filters.shape[2]
    for x, log_decays, betas in zip(*(part.split(lengths) for part in (inputs.channels(), *inputs[3:]))):
        mixed = F.silu((F.pad(x, (0, 0, taps - 1, 0)).unfold(0, taps, 1) * filters[:, 0]).sum(2))
        queries, keys, values = mixed.tensor_split([KEY_HEADS * KEY_WIDTH, 2 * KEY_HEADS * KEY_WIDTH], dim=1)
        queries, keys = (part.unflatten(1, (KEY_HEADS, -1)).repeat_interleave(2, 1) for part in (queries, keys))
        queries, keys = (part / (part.square().sum(2, keepdim=True) + 1e-6).sqrt() for part in (queries, keys))
        state = x.new_zeros(VALUE_HEADS, KEY_WIDTH, VALUE_WIDTH)
        by_token = (queries[..., None], keys[..., None], values.unflatten(1, (VALUE_HEADS, 1, -1)))
        for q, k, v, fade, beta in zip(*by_token, log_decays.exp()[..., None, None], betas[..., None, None]):
            state = fade * state
            state = state + beta * k * (v - k.mT @ state)
            outputs.append(q.mT @ state)
    return torch.stack(outputs).squeeze(2) / KEY_WIDTH**0.5


def output_and_gradients(function, inputs, filters, weights):
    *leaves, filters = (tensor.clone().requires_grad_() for tensor in (*inputs, filters))
    output = function(DeltaInputs(*leaves), filters)
    return output, *torch.autograd.grad(output, [*leaves, filters], weights.to(output.dtype))


def assert_follows_the_recurrence(lengths, tolerance, seed=0, **settings):
    inputs, filters = draw(sum(lengths), seed, **settings)
    weights = torch.randn_like(inputs.value)
    ours = output_and_gradients(lambda *given: delta_rule(*given, Segments(lengths)), inputs, filters, weights)
    wide = [tensor.double() for tensor in inputs], filters.double()
    exact = output_and_gradients(lambda *given: recurrence(*given, lengths), *wide, weights)
    assert ours[0].dtype == inputs.value.dtype
    assert max(map(relative_error, ours, exact)) < tolerance


@pytest.mark.parametrize("seed", range(4))
def test_output_and_gradients_for_any_rows_and_slabs(monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(chunked, "SLAB_HEAD_CHUNKS", VALUE_HEADS * (1, 2, 3, 100)[seed])
    lengths = rng.sample([1, 2, 64, 65, rng.randint(3, 63), rng.randint(129, 200)], 6)
    assert_follows_the_recurrence(lengths, 2e-6, seed, decay=rng.choice([0.01, 0.3]), taps=(4, 2, 4, 4)[seed])


def test_strong_decay_loses_no_digits():
    assert_follows_the_recurrence([130], 2e-6, decay=30.0)


def test_bf16_is_rounded_once():
    assert_follows_the_recurrence([70, 9], 2**-8, dtype=torch.bfloat16)


def test_nothing_of_a_row_reaches_another():
    inputs, filters = draw(100, 0)
    segments = Segments([10, 20, 70])
    before = delta_rule(inputs, filters, segments)
    for tensor in inputs:
        tensor[10:30] = torch.nan
    after = delta_rule(inputs, filters, segments)
    assert torch.equal(before[:10], after[:10]) and torch.equal(before[30:], after[30:])


def test_steps_go_on_from_a_prefill(monkeypatch):
    monkeypatch.setattr(chunked, "SLAB_HEAD_CHUNKS", 2 * VALUE_HEADS)
    prompts, steps = [1, 140, 2, 64], 5
    lengths = [length + steps for length in prompts]
    inputs, filters = draw(sum(lengths), 1)
    exact = recurrence(DeltaInputs(*(tensor.double() for tensor in inputs)), filters.double(), lengths)
    rows = torch.arange(sum(lengths)).split(lengths)
    read = torch.cat([row[:-steps] for row in rows])
    output, states = prefill(inputs.part(read), filters, Segments(prompts))
    history = torch.stack([F.pad(inputs.part(row[:-steps]).channels(), (0, 0, 3, 0))[-3:] for row in rows])
    assert relative_error(output, exact[read]) < 2e-6
    for newest in torch.stack([row[-steps:] for row in rows], dim=1):
        assert relative_error(step(inputs.part(newest), filters, states, history), exact[newest]) < 2e-6
