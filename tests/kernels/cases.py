"""Each Triton kernel against a float64 formula. test_kernels.py runs these in the interpreter, gpu/ on a GPU."""

import math

import pytest
import torch

from qvltrain_kernels import cross_entropy, pointwise
from qvltrain_kernels.accumulate import accumulate_, finish_sum, restart_sum
from qvltrain_kernels.adamw import AdamWStep, adamw_
from qvltrain_kernels.decode import DecodeLayout, KVCache, Rotation, decode_attention
from qvltrain_kernels.dispatch import triton_runs_on
from qvltrain_kernels.divergence import Divergence
from qvltrain_kernels.linear import Projection, adjoining, project, project_reference
from qvltrain_kernels.lora_mlp import lora_mlp
from qvltrain_kernels.rope import rope, rope_packed, rope_triple
from qvltrain_kernels.swiglu import swiglu
from tests.kernels.test_divergence import assert_is_the_formula
from tests.kernels.test_divergence import inputs_of as divergence_inputs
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


@pytest.mark.parametrize(
    ("tokens", "width", "rank", "hopper"),
    [(70, 136, 8, True), (33, 132, 20, True), (1, 64, 3, False), (70, 136, 32, False)],
)
def test_an_mlp_with_adapters(tokens, width, rank, hopper, monkeypatch):
    if not hopper:
        for module in ("tiles_triton", "lora_mlp_triton"):
            monkeypatch.setattr(f"qvltrain_kernels.{module}.takes_hopper_tiles", lambda _: False)
    tokens, width = (tokens * 43, width * 17) if DEVICE == "cuda" else (tokens, width)
    shapes = (width, 48), (width, 48), (48, width)
    frozen = [random(*shape, dtype=HALF, scale=shape[1] ** -0.5).detach() for shape in shapes]
    thin = [shape for outputs, inputs in shapes for shape in ((rank, inputs), (outputs, rank))]
    adapters = [random(*shape, dtype=HALF, scale=shape[1] ** -0.5) for shape in thin]

    def projections(matrices):
        return [Projection(w.to(a), None, a, b, 0.5) for w, a, b in zip(frozen, matrices[::2], matrices[1::2])]

    def formula(x, *matrices):
        gate, up, down = (p.weight + p.lora_scale * p.lora_b @ p.lora_a for p in projections(matrices))
        return (torch.nn.functional.silu(x @ gate.t()) * (x @ up.t())) @ down.t()

    inputs = [random(tokens, 48, dtype=HALF), *adapters]
    assert_same_function(lambda x, *matrices: lora_mlp(x, projections(matrices)), formula, inputs)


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


@pytest.mark.parametrize(
    ("dtype", "heads", "width", "rotation", "multiprocessors"),
    [(torch.float32, 10, 48, "normed", 1), (HALF, 4, 128, "plain", 6), (HALF, 16, 256, None, 1)],
)
def test_decode_attention(dtype, heads, width, rotation, multiprocessors, monkeypatch):
    """Prompts are shared within and across teams, each sequence is at a token of its own, and one slot is idle."""
    if triton_runs_on(torch.device(DEVICE)):
        monkeypatch.setattr("qvltrain_kernels.decode_triton.multiprocessors", lambda _: multiprocessors)
    places = [(0, 70, 2), (72, 2, 32), (0, 70, 36), (0, 0, 0), (72, 2, 1), (0, 70, 0)]
    query, key, value = random(6, heads + 4, width, dtype=dtype).detach().split([heads, 2, 2], dim=1)
    prompts, own = (random(*shape, width, dtype=dtype).detach() for shape in [(2, 80, 2), (2, 6, 2, 40)])
    prompts[:, 70:72] = prompts[:, 74:] = math.nan
    for number, (*_, newest) in enumerate(places):
        own[:, number, :, newest:] = math.nan
    starts, lengths, newests = (torch.tensor(column, dtype=torch.int32, device=DEVICE) for column in zip(*places))
    angles, given, turned = 6 * torch.rand(6, width // 2, device=DEVICE), None, [query.double(), key.double()]
    norms = [random(width, dtype=dtype).detach() if rotation == "normed" else None for _ in range(2)]
    if rotation == "normed":
        turned = [torch.rms_norm(x, [width], norm.double(), 0.01) for x, norm in zip(turned, norms)]
    if rotation:
        given, turned = Rotation(angles.cos(), angles.sin(), *norms, 0.01), [rotated(x, angles) for x in turned]
    cache, expected_own = KVCache(prompts, own), own.to(torch.float64, copy=True)
    output = decode_attention(query, key, value, cache, DecodeLayout(starts, lengths, newests.long()), given)
    for number, (start, length, newest) in enumerate(places):
        expected_own[:, number, :, newest] = torch.stack([turned[1][number], value[number]])
        seen = [prompts[:, start : start + length], expected_own[:, number, :, : newest + 1].transpose(1, 2)]
        keys, values = torch.cat(seen, dim=1)
        expected = attended(turned[0][number].expand(len(keys), -1, -1), keys, values, [len(keys)], False)[0]
        assert relative_error(output[number], expected) < TOLERANCES[dtype]
    assert torch.equal(own.isnan(), expected_own.isnan())
    assert relative_error(own.nan_to_num(), expected_own.nan_to_num()) < TOLERANCES[dtype]


@pytest.mark.parametrize(("tokens", "ranks", "biased"), [(3, (0, 0, 0), False), (70, (4, 0, 24), True)])
def test_decode_linears(tokens, ranks, biased, monkeypatch):
    from qvltrain_kernels import decode_linear_triton as ours

    def matrix(*shape):
        return random(*shape, dtype=HALF, scale=shape[-1] ** -0.5).detach()

    def exact(x, projection):
        wide = [None if part is None else part.double() for part in projection[:4]]
        return project_reference(x.double(), [Projection(*wide, projection.lora_scale)])[0]

    monkeypatch.setattr(ours, "multiprocessors", lambda _: 8)
    x, projections = random(tokens, 256, dtype=HALF).detach(), []
    for outputs, rank in zip((256, 128, 128), ranks):
        adapter = (matrix(rank, 256), matrix(outputs, rank), 0.5) if rank else ()
        projections.append(Projection(matrix(outputs, 256), 10 * matrix(outputs) if biased else None, *adapter))
    expected = [exact(x, projection) for projection in projections]
    parts, gain = ours.project_in_parts(x, projections[2]), matrix(128)
    residual = random(tokens, 128, dtype=HALF).detach()
    total = residual + expected[2]
    normed = torch.rms_norm(total, [128], 1 + gain.double(), 0.1)
    pairs = [
        *zip(ours.project(x, projections), expected),
        (ours.project_swiglu(x, *projections[1:]), torch.nn.functional.silu(expected[1]) * expected[2]),
        *zip(ours.add_rms_norm(residual, parts, gain, 0.1, 1.0), (total, normed)),
    ]
    assert len(parts) > 1 and max(relative_error(*pair) for pair in pairs) < TOLERANCES[HALF]


@pytest.mark.parametrize(("temperature", "banned"), [(0.0, []), (0.0, [4100]), (0.7, []), (1.3, [0, 4100, 4999])])
def test_sampler_inverts_the_cumulative_distribution(temperature, banned):
    from qvltrain_kernels.sampling_triton import sample

    logits = random(8, 5000, dtype=HALF, scale=2.0).detach()
    logits[::2, [4100, 4102, 4500]] = 9
    uniform = torch.tensor([0, 1 - 1e-16, *torch.rand(6).tolist()], dtype=torch.float64, device=DEVICE)
    tokens, log_probs = sample(logits, uniform, temperature, torch.tensor(banned, dtype=torch.long, device=DEVICE))
    expected = (logits.double() / (temperature or 1)).log_softmax(1)
    assert (log_probs - expected[range(8), tokens]).abs().max() < 1e-5
    expected[:, banned] = -math.inf
    if temperature == 0:
        assert torch.equal(tokens, expected.argmax(1))
    else:
        mass, running = (values[range(8), tokens] for values in (expected.softmax(1), expected.softmax(1).cumsum(1)))
        assert ((mass > 0) & (running - mass - 1e-6 < uniform) & (uniform < running + 1e-6)).all()


@pytest.mark.parametrize(
    ("settings", "teacher_rows", "dtype"),
    [
        (Divergence(0.0, 0.9), 150, torch.float32),
        (Divergence(0.3, 1.4, 0.5), 141, torch.float32),
        (Divergence(1.0, 0.9), 141, torch.float32),
        (Divergence(0.5, 0.9), 155, HALF),
    ],
    ids=str,
)
def test_divergence(settings, teacher_rows, dtype, monkeypatch):
    """Over several blocks. In float32, also with probabilities that underflow."""
    monkeypatch.setattr("qvltrain_kernels.divergence_triton.BLOCK", 32)
    hidden, _, teacher_hidden, *_ = inputs = divergence_inputs(4, 150, teacher_rows, dtype, DEVICE)
    assert_is_the_formula(inputs, settings, 1e-5 if dtype == torch.float32 else 2e-2)
    if dtype == torch.float32:
        hidden.data[:2] *= 40
        teacher_hidden[1:3] *= 40
        assert_is_the_formula(inputs, settings, 1e-4)
