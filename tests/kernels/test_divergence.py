"""The chunked divergence against its formula in float64, and the memory that it takes."""

import random

import pytest
import torch

from qvltrain_kernels import cross_entropy, divergence
from qvltrain_kernels.divergence import Divergence, weighted_divergence, working_bytes
from tests.support import relative_error
from tests.support.distill import divergences

BETAS = (0.0, 0.2, 0.5, 1.0)


def inputs_of(tokens, rows, teacher_rows, dtype=torch.float32, device="cpu"):
    shapes = (tokens, 12), (rows, 12), (tokens, 20), (teacher_rows, 20)
    matrices = [(0.5 * torch.randn(shape, device=device)).to(dtype) for shape in shapes]
    matrices[0].requires_grad_(), matrices[1].requires_grad_()
    return *matrices, torch.randint(rows, (tokens,), device=device), torch.rand(tokens, device=device)


def assert_is_the_formula(inputs, settings, tolerance):
    hidden, head, teacher_hidden, teacher_head, labels, weights = inputs
    result = weighted_divergence(*inputs, settings)
    logits, teacher_logits = hidden.double() @ head.double().t(), teacher_hidden.double() @ teacher_head.double().t()
    expected = divergences(logits, teacher_logits, settings.beta, settings.temperature)
    losses = expected + settings.sft_alpha * torch.nn.functional.cross_entropy(logits, labels, reduction="none")
    total = losses @ weights.double()
    ours = *result, *torch.autograd.grad(3 * result.total, (hidden, head))
    theirs = total, losses, expected, *torch.autograd.grad(3 * total, (hidden, head))
    assert max(map(relative_error, ours, theirs)) < tolerance
    with torch.no_grad():
        assert torch.equal(weighted_divergence(*inputs, settings).losses, result.losses)


@pytest.mark.parametrize("seed", range(16))
def test_losses_and_gradients_in_any_chunks(seed, monkeypatch):
    rng = random.Random(torch.manual_seed(seed).initial_seed())
    chunk, rows = rng.randint(1, 30), rng.randint(5, 60)
    monkeypatch.setattr(cross_entropy, "chunk_tokens", lambda *_: chunk)
    monkeypatch.setattr(divergence, "SLICE_BYTES", 4 * rows * rng.randint(1, 8))
    inputs = inputs_of(rng.randint(1, 40), rows, rows + rng.choice([-3, 0, 4]))
    settings = Divergence(BETAS[seed % 4], rng.uniform(0.5, 2), sft_alpha=seed // 4 % 2 * rng.random())
    assert_is_the_formula(inputs, settings, 1e-5)


@pytest.mark.parametrize("beta", BETAS)
def test_16_bits_and_probabilities_that_underflow(beta):
    torch.manual_seed(0)
    assert_is_the_formula(inputs_of(30, 50, 50, torch.bfloat16), Divergence(beta, 0.9, 0.1), 2e-2)
    hidden, _, teacher_hidden, *_ = inputs = inputs_of(30, 50, 50)
    hidden.data[:10] *= 40
    teacher_hidden[5:15] *= 40
    assert_is_the_formula(inputs, Divergence(beta, 0.9), 1e-4)


def test_a_pass_without_targets_has_zero_gradients():
    inputs = inputs_of(0, 7, 7)
    total = weighted_divergence(*inputs, Divergence(0.5, 1.0)).total
    assert total == 0 and not torch.autograd.grad(total, inputs[1])[0].any()


@pytest.mark.parametrize("settings", [Divergence(0, 1), Divergence(0.5, 1), Divergence(1, 1, 0.1)], ids=str)
def test_memory_is_as_forecast_however_many_tokens_there_are(settings, monkeypatch):
    """Of Qwen's vocabulary, on the meta device and in a GPU's chunks."""
    live_bytes = pytest.importorskip("tests.support.live_bytes")
    monkeypatch.setattr(cross_entropy, "CPU_CHUNK_BYTES", cross_entropy.GPU_CHUNK_BYTES)
    # Few slices are quick to trace.
    monkeypatch.setattr(divergence, "SLICE_BYTES", 2**26)
    inputs = inputs_of(1200, 151936, 151936, torch.bfloat16, "meta")
    inputs[1].requires_grad_(False)
    with live_bytes.LiveBytes() as live:
        weighted_divergence(*inputs, settings)
    forecast = working_bytes(1200, 151936, 2, head_trains=False)
    assert 0.9 * forecast < live.peak < 1.01 * forecast
    assert forecast == working_bytes(10**6, 151936, 2, head_trains=False) < 2**30
