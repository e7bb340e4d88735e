"""The experts against a float64 formula. test_grouped.py runs these plainly and in the interpreter, gpu/ on a GPU."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from qvltrain.models.layers.experts import Experts
from qvltrain.models.shapes import MixtureShape
from qvltrain_kernels import nf4
from qvltrain_kernels.accumulate import restart_sum
from qvltrain_kernels.dispatch import triton_runs_on
from qvltrain_kernels.groups import Groups, top_experts
from tests.kernels.cases import DEVICE, HALF, TOLERANCES, seeded  # noqa: F401  (a fixture)
from tests.support import relative_error

DTYPE = HALF if triton_runs_on(torch.device(DEVICE)) else torch.float32
# Tokens, hidden size, the experts' width, and the adapters' rank.
SIZES = {"aligned": (150, 72, 24, 8), "odd": (9, 21, 13, 35)}
EXPERTS, PICKS = 5, 2


@contextlib.contextmanager
def dirty_memory():
    """New memory is full of NaN."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def random(*shape, scale=1.0):
    return nn.Parameter((scale * torch.randn(*shape, device=DEVICE)).to(DTYPE))


def build(hidden, width, rank, experts=EXPERTS):
    layer = Experts(hidden, MixtureShape(experts, PICKS, width, normalised=True, layers=(0,)))
    for linear in layer.children():
        _, outputs, inputs = linear.weight.shape
        linear.weight = random(experts, outputs, inputs, scale=inputs**-0.5).requires_grad_(not rank)
        if rank:
            linear.lora_A = random(experts, rank, inputs, scale=inputs**-0.5)
            linear.lora_B, linear.lora_scale = random(experts, outputs, rank, scale=rank**-0.5), 0.5
    return layer


def draw(tokens, hidden, experts=EXPERTS, picks=PICKS):
    """The last expert gets every token, and the first and the third get none."""
    scores = torch.rand(tokens, experts, device=DEVICE)
    scores[:, [0, 2]], scores[:, -1] = -1, 2
    return random(tokens, hidden), scores.topk(picks).indices, random(tokens, picks)


def formula(layer, x, picks, weights):
    def matrix(linear, expert):
        update = (
            linear.lora_scale and linear.lora_scale * linear.lora_B[expert].double() @ linear.lora_A[expert].double()
        )
        return nf4.dense(linear.weight)[expert].double() + update

    x, total = x.double(), 0
    for expert in range(layer.count):
        gate, up = F.linear(x, matrix(layer.gate_up_proj, expert)).chunk(2, dim=1)
        weight = (weights.double() * (picks == expert)).sum(1, keepdim=True)
        total = total + weight * F.linear(F.silu(gate) * up, matrix(layer.down_proj, expert))
    return total


def results(output, layer, x, weights, grad):
    leaves = [x, weights, *(value for value in layer.parameters() if value.requires_grad)]
    return output, *torch.autograd.grad(output, leaves, grad.to(output.dtype), allow_unused=True)


@dirty_memory()
def assert_matches_formula(layer, x, picks, weights, recompute_input=None):
    grad = torch.randn_like(x)
    ours = results(layer(x, picks, weights, recompute_input), layer, x, weights, grad)
    expected = results(formula(layer, x, picks, weights), layer, x, weights, grad)
    errors = list(map(relative_error, ours, expected))
    assert all(error < TOLERANCES[x.dtype] for error in errors), errors
    with torch.no_grad():
        assert layer(x, picks, weights, None).equal(ours[0])


@pytest.mark.parametrize("adapted", [False, True])
@pytest.mark.parametrize("size", SIZES)
def test_values_and_gradients(size, adapted):
    tokens, hidden, width, rank = SIZES[size]
    x, picks, weights = draw(tokens, hidden)
    assert_matches_formula(build(hidden, width, rank * adapted), x, picks, weights, x.detach if adapted else None)


def test_the_unfused_path_of_dropout():
    """At a rate that drops nothing. Each of its steps rounds, which in bf16 would hide a small fault."""
    dtype, (x, picks, weights) = torch.float16 if torch.bfloat16 == DTYPE else DTYPE, draw(40, 32)
    layer = build(32, 24, 4).to(dtype)
    layer.down_proj.lora_dropout = 1e-12
    assert_matches_formula(layer, x.to(dtype), picks, weights.to(dtype))


def test_nf4_in_stretches(monkeypatch):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    monkeypatch.setattr(nf4, "STRETCH_ELEMENTS", 2 * 48 * 64)
    layer = build(64, 24, 8)
    for linear in layer.children():
        values = linear._parameters.pop("weight")
        linear.weight = nf4.NF4Weight(nf4.NF4Format(tuple(values.shape)), DTYPE)
        linear.weight.packed.data = linear.weight.format.quantize(values.cpu(), values.device)
        whole = quantize_4bit(values, blocksize=64, compress_statistics=True, quant_type="nf4")
        assert linear.weight.dequantize().equal(dequantize_4bit(*whole))
    assert [first for first, _ in layer.gate_up_proj.weight.stretches()] == [0, 2, 4]
    assert_matches_formula(layer, *draw(9, 64))


@dirty_memory()
def test_a_rank_that_gets_no_rows_has_zero_gradients():
    layer, (x, picks, weights) = build(64, 24, 0), draw(0, 64)
    output, _, _, *gradients = results(layer(x, picks, weights, None), layer, x, weights, x.detach())
    assert output.shape == x.shape
    assert not any(gradient.any() for gradient in gradients)


@pytest.mark.skipif(torch.float32 == DTYPE, reason="on the plain path an engine's hook moves the gradients")
def test_main_grad_is_overwritten_and_then_added_to():
    layer, (x, picks, weights) = build(64, 24, 8), draw(9, 64)
    trained, grad = [value for value in layer.parameters() if value.requires_grad], torch.randn_like(x)
    expected = results(formula(layer, x, picks, weights), layer, x, weights, grad)[3:]
    for value in trained:
        value.main_grad = torch.full_like(value, torch.nan, dtype=torch.float32)
        restart_sum(value)
    for _ in range(2):
        layer(x, picks, weights, None).backward(grad)
    for value, gradient in zip(trained, expected, strict=True):
        assert value.grad is None
        assert relative_error(value.main_grad, 2 * gradient) < TOLERANCES[DTYPE]


def test_picks_are_the_likeliest_and_are_sorted_stably():
    probabilities = torch.randn(3000 if DEVICE == "cuda" else 50, 11, device=DEVICE).softmax(1)
    picks = top_experts(probabilities, 3)
    assert picks.equal(probabilities.topk(3).indices)
    groups = Groups.of(picks, 13)
    assert groups.order.tolist() == picks.flatten().argsort(stable=True).tolist()
    assert groups.places.flatten().tolist() == groups.order.argsort().tolist()
    assert groups.sizes().tolist() == picks.flatten().bincount(minlength=13).tolist()


def test_an_overflow_still_picks_experts_that_exist():
    (picks,) = top_experts(torch.full((1, 11), torch.nan, device=DEVICE), 3).tolist()
    assert len(set(picks) & set(range(11))) == 3
