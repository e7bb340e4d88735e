"""Each Triton kernel against a float64 formula. test_kernels.py runs these in the interpreter, gpu/ on a GPU."""

import math

import pytest
import torch

from qvltrain_kernels import cross_entropy, pointwise
from qvltrain_kernels.accumulate import accumulate_, finish_sum, restart_sum
from qvltrain_kernels.adamw import AdamWStep, adamw_
from qvltrain_kernels.decode import DecodeLayout, decode_attention
from qvltrain_kernels.linear import Projection, adjoining, project, project_reference
from qvltrain_kernels.rope import rope, rope_packed, rope_triple
from qvltrain_kernels.swiglu import swiglu
from tests.support import relative_error

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# The interpreter cannot multiply bf16.
HALF = torch.bfloat16 if DEVICE == "cuda" else torch.float16
TOLERANCES = {torch.float32: 2e-6, torch.float16: 1.5e-3, torch.bfloat16: 8e-3}


def random(*shape, dtype=torch.float32, scale=1.0):
    return (scale * torch.randn(*shape, device=DEVICE)).to(dtype).requires_grad_()


def assert_same_function(ours, formula, inputs):
    """Outputs and gradients."""
    wide = [tensor.detach().double().requires_grad_() for tensor in inputs]
    output, expected = ours(*inputs), formula(*wide)
    grad = torch.randn_like(output)
    results = [output, *torch.autograd.grad(output, inputs, grad.clone())]
    references = [expected, *torch.autograd.grad(expected, wide, grad.double())]
    errors = [relative_error(result, reference) for result, reference in zip(results, references)]
    assert all(error < TOLERANCES[inputs[0].dtype] for error in errors), errors


def rotated(x, angles):
    """RoPE as a product of complex numbers."""
    turned = torch.complex(*x.double().chunk(2, dim=-1)) * torch.exp(1j * angles.double())[:, None]
    return torch.cat([turned.real, turned.imag], dim=-1)


def attended(query, key, value, lengths, causal):
    key, value = (tensor.repeat_interleave(query.shape[1] // tensor.shape[1], 1) for tensor in (key, value))
    outputs = []
    for q, k, v in zip(query.split(lengths), key.split(lengths), value.split(lengths)):
        scores = torch.einsum("qhd,khd->hqk", q, k) / math.sqrt(q.shape[2])
        if causal:
            scores = scores.masked_fill(torch.ones_like(scores[0], dtype=torch.bool).triu(1), -math.inf)
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), v))
    return torch.cat(outputs)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("dtype", [torch.float32, HALF])
@pytest.mark.parametrize(("heads", "head_dim"), [(9, 64), (16, 72), (2, 128)])
def test_rope(heads, head_dim, dtype):
    tokens = 37
    angles = 50 * torch.rand(tokens, head_dim // 2, device=DEVICE)
    cos, sin = angles.cos(), angles.sin()
    x, weight = random(tokens, heads, head_dim, dtype=dtype), random(head_dim, dtype=dtype)
    assert_same_function(lambda x: rope(x, cos, sin), lambda x: rotated(x, angles), [x])
    assert_same_function(
        lambda x, weight: rope(x, cos, sin, weight, 1e-2),
        lambda x, weight: rotated(torch.nn.functional.rms_norm(x, [head_dim], weight, 1e-2), angles),
        [x, weight],
    )
    assert_same_function(
        lambda qkv: torch.stack(rope_packed(qkv, cos, sin)),
        lambda qkv: torch.stack([rotated(qkv[:, 0], angles), rotated(qkv[:, 1], angles), qkv[:, 2]]),
        [random(tokens, 3, heads, head_dim, dtype=dtype)],
    )


@pytest.mark.parametrize("dtype", [torch.float32, HALF])
@pytest.mark.parametrize("normed", [True, False])
def test_rope_of_queries_and_keys_together(normed, dtype):
    angles = 50 * torch.rand(21, 32, device=DEVICE)

    def ours(query, key, value, *norms):
        return torch.cat(rope_triple([query, key, value], angles.cos(), angles.sin(), norms or [None] * 2, 1e-2), 1)

    def formula(query, key, value, *norms):
        if norms:
            query, key = (torch.rms_norm(x, [64], weight, 1e-2) for x, weight in zip((query, key), norms))
        return torch.cat([rotated(query, angles), rotated(key, angles), value], 1)

    inputs = [random(21, heads, 64, dtype=dtype) for heads in (4, 2, 2)]
    assert_same_function(ours, formula, inputs + [random(64, dtype=dtype) for _ in range(2 * normed)])
    grads = torch.autograd.grad(ours(*inputs).sum(), inputs)
    assert torch.equal(adjoining([grad.flatten(1) for grad in grads], 1), torch.cat(grads, 1).flatten(1))


@pytest.mark.parametrize("dtype", [torch.float32, HALF])
@pytest.mark.parametrize("adjoin", [True, False])
def test_swiglu_of_two_projections(adjoin, dtype):
    def through(function, activation):
        def apply(x, weights):
            halves = weights.chunk(2) if adjoin else [half.clone() for half in weights.chunk(2)]
            assert (adjoining(halves, 0) is not None) == adjoin
            return activation(*function(x, [Projection(half) for half in halves]))

        return apply

    inputs = [random(5, 32, dtype=dtype), random(2 * 1040, 32, dtype=dtype, scale=0.3)]
    assert_same_function(through(project, swiglu), through(project_reference, lambda g, u: g * g.sigmoid() * u), inputs)


@pytest.mark.parametrize("dtype", [torch.float32, HALF])
@pytest.mark.parametrize("width", [64, 1152, 5120])
@pytest.mark.parametrize("centred", [False, True])
def test_norms(centred, width, dtype):
    ops, tokens = pointwise.fused(), 2500 if DEVICE == "cuda" else 19
    norm, add_norm = (ops.layer_norm, ops.add_layer_norm) if centred else (ops.rms_norm, ops.add_rms_norm)

    def formula(x, *parameters):
        return (torch.layer_norm if centred else torch.rms_norm)(x, [width], *parameters, 1e-2)

    x, update = random(tokens, width, dtype=dtype), random(tokens, width, dtype=dtype)
    x.detach().add_(1.5)
    parameters = [random(width, dtype=dtype) for _ in range(1 + centred)]
    assert_same_function(lambda *x: norm(*x, 1e-2), formula, [x, *parameters])
    for used in (slice(0, 2), slice(1, 2)):
        assert_same_function(
            lambda *x, used=used: torch.stack(add_norm(*x, 1e-2)[used]),
            lambda x, update, *rest, used=used: torch.stack([x + update, formula(x + update, *rest)][used]),
            [x, update, *parameters],
        )
    frozen = [parameter.detach() for parameter in parameters]
    assert_same_function(lambda x: norm(x, *frozen, 1e-2), lambda x: formula(x, *(p.double() for p in frozen)), [x])
    # Recomputation relies on this.
    total, normed = add_norm(x, update, *parameters, 1e-2)
    assert torch.equal(norm(total, *parameters, 1e-2), normed)


@pytest.mark.parametrize("dtype", [torch.float32, HALF])
def test_gelu(dtype):
    x = random(3, 1111, dtype=dtype, scale=3.0)
    x.detach()[0, :2] = torch.tensor([-60.0, 60.0])
    assert_same_function(pointwise.fused().gelu_tanh, pointwise.gelu_tanh, [x])


@pytest.mark.parametrize("dtype", [torch.float32, HALF])
def test_cross_entropy(dtype, monkeypatch):
    vocabulary, tokens = (151936, 200) if DEVICE == "cuda" else (17000, 11)
    monkeypatch.setattr(cross_entropy, "chunk_tokens", lambda *_: tokens // 3 + 1)
    labels, weights = torch.randint(vocabulary, (tokens,), device=DEVICE), torch.rand(tokens, device=DEVICE)
    inputs = [random(tokens, 32, dtype=dtype), random(vocabulary, 32, dtype=dtype, scale=0.1)]

    def losses(hidden, head, temperature=1.0):
        return torch.nn.functional.cross_entropy(hidden @ head.t() / temperature, labels, reduction="none")

    assert_same_function(lambda *x: cross_entropy.token_losses(*x, labels, 0.7), lambda *x: losses(*x, 0.7), inputs)
    assert_same_function(
        lambda *x: cross_entropy.weighted_loss(*x, labels, weights)[0], lambda *x: losses(*x) @ weights.double(), inputs
    )
    per_token = cross_entropy.weighted_loss(*inputs, labels, weights)[1]
    assert relative_error(per_token, losses(*(x.double() for x in inputs))) < TOLERANCES[dtype]


@pytest.mark.parametrize("dtype", [torch.float32, HALF])
def test_projections_with_adapters(dtype):
    def through(function):
        def apply(x, first, bias, a, b, second, third, other_a, other_b):
            projections = [
                Projection(first, bias, a, b, 0.5),
                Projection(second),
                Projection(third, None, other_a, other_b, 2.0),
            ]
            return torch.cat(function(x, projections), dim=1)

        return apply

    shapes = [(40, 32), (24, 32), (24,), (4, 32), (24, 4), (8, 32), (16, 32), (4, 32), (16, 4)]
    assert_same_function(through(project), through(project_reference), [random(*s, dtype=dtype) for s in shapes])


def test_weight_gradients_accumulate_in_float32():
    x, weight = random(64, 32, dtype=HALF), random(48, 32, dtype=HALF)
    weight.main_grad = torch.full(weight.shape, 4096.0, device=DEVICE)
    grad = torch.randn(64, 48, device=DEVICE, dtype=HALF)
    for _ in range(2):
        project(x, [Projection(weight)])[0].backward(grad)
    assert weight.grad is None
    assert relative_error(weight.main_grad - 4096, 2 * grad.double().t() @ x.double()) < 1e-3


@pytest.mark.parametrize("dtype", [torch.float32, HALF])
def test_a_new_step_overwrites_the_last_steps_sum(dtype):
    x, weights = random(64, 32, dtype=dtype), [random(48, 32, dtype=dtype) for _ in range(2)]
    for weight in weights:
        weight.main_grad = torch.full(weight.shape, math.nan, device=DEVICE)
        restart_sum(weight)
    grad = torch.randn(64, 48, device=DEVICE, dtype=dtype)
    for _ in range(2):
        project(x, [Projection(weights[0])])[0].backward(grad)
    for weight in weights:
        finish_sum(weight)
    assert relative_error(weights[0].main_grad, 2 * grad.double().t() @ x.double()) < 1e-3
    assert not weights[1].main_grad.any()


@pytest.mark.parametrize("dtype", [torch.float32, HALF])
def test_gradients_of_biases_and_norms_are_summed_in_float32(dtype):
    angles, weight = torch.rand(24, 32, device=DEVICE), random(64, 64, dtype=dtype, scale=0.1).detach()
    vectors = [random(64, dtype=dtype) for _ in range(5)]
    for vector in vectors:
        vector.main_grad = torch.full(vector.shape, math.nan, device=DEVICE)
        restart_sum(vector)
    wide, ops = [vector.detach().double().requires_grad_() for vector in vectors], pointwise.fused()
    for _ in range(2):
        x, grad = random(24, 64, dtype=dtype).detach(), random(24, 1, 64, dtype=dtype).detach()
        y = project(ops.layer_norm(x, *vectors[:2], 1e-6), [Projection(weight, vectors[2])])[0]
        rope(ops.rms_norm(y, vectors[3], 1e-6)[:, None], angles.cos(), angles.sin(), vectors[4]).backward(grad)
        y = torch.layer_norm(x.double(), [64], *wide[:2], 1e-6) @ weight.double().t() + wide[2]
        y = torch.rms_norm(torch.rms_norm(y, [64], wide[3], 1e-6), [64], wide[4], 1e-6)
        rotated(y[:, None], angles).backward(grad.double())
    for vector, expected in zip(vectors, wide):
        assert vector.grad is None
        assert relative_error(vector.main_grad, expected.grad) < TOLERANCES[dtype]


def test_accumulate():
    total, gradient = torch.randn(5000, device=DEVICE), torch.randn(5000, device=DEVICE, dtype=HALF)
    expected = total + gradient.float()
    accumulate_(total, gradient)
    assert torch.equal(total, expected)
    accumulate_(total.fill_(math.nan), gradient, torch.tensor(3.0, device=DEVICE), overwrite=True)
    assert torch.equal(total, 3 * gradient.float())


def test_adamw_matches_pytorch():
    master = torch.randn(5000, device=DEVICE)
    expected = master.double().requires_grad_()
    optimizer = torch.optim.AdamW([expected], lr=0.01, betas=(0.9, 0.95), eps=1e-8, weight_decay=0.1)
    working, moments = torch.empty_like(master, dtype=HALF), torch.zeros(2, 5000, device=DEVICE)
    for number in (1, 2, 3):
        grad = torch.randn_like(master)
        expected.grad = 0.25 * grad.double()
        optimizer.step()
        adamw_(master, working, grad, *moments, AdamWStep(number, 0.01, 0.9, 0.95, 1e-8, 0.1, 0.25))
        assert not grad.any()
    assert relative_error(master, expected) < 2e-7
    assert torch.equal(working, master.to(HALF))


@pytest.mark.parametrize(("dtype", "width"), [(torch.float32, 64), (HALF, 64), (HALF, 256)])
def test_decode_attention(dtype, width):
    """Two sequences share a prompt, each is at a token of its own, and the last is an idle slot's."""
    places = [(0, 70, 3), (0, 70, 67), (72, 5, 64), (72, 0, 1)]
    query, prompts, own = (random(*s, width, dtype=dtype).detach() for s in [(4, 6), (2, 80, 2), (2, 70, 4, 2)])
    prompts[:, 70:72] = prompts[:, 77:] = math.nan
    for number, (*_, filled) in enumerate(places):
        own[:, filled:, number] = math.nan
    starts, lengths, counts = (torch.tensor(column, dtype=torch.int32, device=DEVICE) for column in zip(*places))
    output = decode_attention(query, prompts, own, DecodeLayout(starts, lengths, counts.long() - 1))
    for number, (start, length, filled) in enumerate(places):
        key, value = torch.cat([prompts[:, start : start + length], own[:, :filled, number]], dim=1).double()
        expected = attended(query[number].double().expand(len(key), -1, -1), key, value, [len(key)], False)[0]
        assert relative_error(output[number], expected) < TOLERANCES[dtype]
