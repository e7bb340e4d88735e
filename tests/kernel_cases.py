"""Each Triton kernel against a float64 formula. test_kernels.py runs these in the interpreter, gpu/ on a GPU."""

import math

import pytest
import torch

from qvltrain_kernels import cross_entropy
from qvltrain_kernels.accumulate import accumulate_
from qvltrain_kernels.adamw import AdamWStep, adamw_
from qvltrain_kernels.attention import Segments
from qvltrain_kernels.decode import DecodeLayout, decode_attention
from qvltrain_kernels.linear import Projection, project, project_reference
from qvltrain_kernels.rope import rope, rope_packed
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


@pytest.mark.parametrize(
    ("heads", "key_heads", "head_dim", "causal"), [(4, 2, 128, True), (2, 2, 64, False), (2, 2, 72, False)]
)
def test_attention(heads, key_heads, head_dim, causal):
    from qvltrain_kernels.attention_triton import triton_attention

    lengths = [1, 150, 64, 7] + [128, 777, 513] * (DEVICE == "cuda")
    assert_same_function(
        lambda *inputs: triton_attention(*inputs, Segments(lengths), causal),
        lambda *inputs: attended(*inputs, lengths, causal),
        [random(sum(lengths), count, head_dim, dtype=HALF) for count in (heads, key_heads, key_heads)],
    )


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


def test_accumulate():
    total, gradient = torch.randn(5000, device=DEVICE), torch.randn(5000, device=DEVICE, dtype=HALF)
    expected = total + gradient.float()
    accumulate_(total, gradient)
    assert torch.equal(total, expected)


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


@pytest.mark.parametrize("dtype", [torch.float32, HALF])
def test_decode_attention(dtype):
    places, filled = [(0, 70), (0, 70), (70, 5)], 3
    query, prompts, own = (random(*s, dtype=dtype).detach() for s in [(3, 6, 64), (2, 75, 2, 64), (2, 8, 3, 2, 64)])
    own[:, filled:] = math.nan
    starts, lengths = (torch.tensor(column, dtype=torch.int32, device=DEVICE) for column in zip(*places))
    output = decode_attention(
        query, prompts, own, DecodeLayout(starts, lengths, torch.tensor([filled - 1], device=DEVICE))
    )
    for number, (start, length) in enumerate(places):
        key, value = torch.cat([prompts[:, start : start + length], own[:, :filled, number]], dim=1).double()
        expected = attended(query[number].double().expand(len(key), -1, -1), key, value, [len(key)], False)[0]
        assert relative_error(output[number], expected) < TOLERANCES[dtype]
