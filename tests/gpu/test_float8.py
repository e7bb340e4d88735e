"""`model.fp8`, from its casts to a whole model. The option refuses a CPU, so there the tests mark the layers."""

import functools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

import qvltrain
from qvltrain.config.schema import LoraConfig
from qvltrain.models.layers import linear
from qvltrain.models.layers.block import Recompute, blocks_of
from qvltrain_kernels import float8_casts
from qvltrain_kernels.accumulate import restart_sum
from qvltrain_kernels.float8 import project_float8, swiglu_mlp_float8
from qvltrain_kernels.float8_casts import FLOAT8, TOKEN_MULTIPLE
from qvltrain_kernels.linear import Projection, project_reference
from qvltrain_kernels.swiglu import swiglu
from tests.support import SGD, direct, make_config, metrics, mixed_rows, relative_error, write_rows
from tests.support.launch import launch, on_all_ranks

# Rounding to e4m3 costs 2.7% for each factor of each matmul on the way.
ONE_MATMUL, WHOLE_MLP = 0.045, 0.075


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch.manual_seed(0)
    return request.param


def random(device, *shape, scale=1.0):
    return (scale * torch.randn(shape, device=device)).bfloat16().requires_grad_()


def uneven(device, rows, width):
    """Rows whose sizes span more than e4m3's whole range."""
    return random(device, rows, width, scale=2 ** torch.linspace(-30, 0, rows, device=device)[:, None])


def errors_of(ours, formula, inputs):
    """Of the output and of each gradient, against float64."""
    wide = [tensor.detach().double().requires_grad_() for tensor in inputs]
    output, expected = ours(*inputs), formula(*wide)
    grad = 1e-6 * torch.randn_like(output)
    results = [output, *torch.autograd.grad(output, inputs, grad)]
    references = [expected, *torch.autograd.grad(expected, wide, grad.double())]
    return [relative_error(result, reference) for result, reference in zip(results, references)]


def mlp(x, gate, up, down):
    return (F.silu(x @ gate.t()) * (x @ up.t())) @ down.t()


def mlp_inputs(device, tokens=80):
    return [random(device, tokens, 64), *(random(device, *s, scale=0.1) for s in [(96, 64), (96, 64), (64, 96)])]


@pytest.mark.gpu
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(("tokens", "inputs", "outputs"), [(16, 8208, 32), (1040, 272, 16416)])
def test_the_cast_kernels_equal_their_references(tokens, inputs, outputs, gated):
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("before Hopper, Triton rounds to FP8 by way of fp16")
    from qvltrain_kernels import float8_casts_triton

    x, weight = uneven("cuda", tokens, inputs * (1 + gated)), random("cuda", outputs, inputs)
    grad, gate_up = uneven("cuda", tokens, outputs // (1 + gated)), random("cuda", tokens, outputs) if gated else None

    @torch.no_grad()
    def results(casts):
        grad[3] = 0
        operands = casts.cast_operands(x, weight, gated)
        cast = casts.cast_gradient(grad, gate_up, operands.x.scales, operands.peaks)
        return tree_leaves([operands, cast, casts.transpose(weight, operands.x, cast, operands.peaks, True)])

    for ours, expected in zip(results(float8_casts_triton), results(float8_casts), strict=True):
        # The two sigmoids differ in their last bits, which tips a few roundings.
        assert (ours.float() != expected.float()).float().mean() <= 1e-3 * gated


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "inputs", "outputs"), [(16, 48, 32), (16400, 2064, 4112)])
def test_hoppers_weight_gradient_sums_many_small_terms(tokens, inputs, outputs):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    from qvltrain_kernels.float8_gluon import add_weight_gradient_

    # The mean makes the sum outgrow its terms.
    grad, x = ((torch.randn(tokens, width, device="cuda") + 0.3).to(FLOAT8) for width in (outputs, inputs))
    x_t = F.pad(x.float(), (0, 0, 0, -tokens % TOKEN_MULTIPLE)).t().contiguous().to(FLOAT8)
    buffer, scale = torch.full((outputs + 1, inputs), torch.nan, device="cuda"), torch.tensor(0.25, device="cuda")
    for terms in (1, 2):
        add_weight_gradient_(grad, x_t, scale, buffer[:-1], overwrite=terms == 1)
        assert relative_error(buffer[:-1], terms / 4 * grad.double().t() @ x.double()) < 0.01
    assert buffer[-1].isnan().all()


def test_projections_with_biases_and_some_adapters(device):
    def through(function):
        def apply(x, *tensors):
            weights, biases, (a, b, other_a, other_b) = tensors[:3], tensors[3:6], tensors[6:]
            adapters = [(a, b, 0.5), (), (other_a, other_b, 2.0)]
            return torch.cat(function(x, [Projection(w, c, *rest) for w, c, rest in zip(weights, biases, adapters)]), 1)

        return apply

    shapes = [(80, 64), (48, 64), (16, 64), (32, 64), (48,), (16,), (32,), (4, 64), (48, 4), (8, 64), (32, 8)]
    inputs = [random(device, *shape, scale=0.2) for shape in shapes]
    errors = errors_of(through(project_float8), through(project_reference), inputs)
    assert all(0.01 < error < ONE_MATMUL for error in errors[:5]), errors
    assert all(error < 0.01 for error in errors[5:]), "biases and adapters stay in bf16"


@pytest.mark.parametrize("fused", [True, False])
def test_the_mlp(device, fused):
    def apart(x, gate, up, down):
        return project_float8(swiglu(*project_float8(x, [Projection(gate), Projection(up)])), [Projection(down)])[0]

    errors = errors_of(swiglu_mlp_float8 if fused else apart, mlp, mlp_inputs(device))
    assert all(error < WHOLE_MLP for error in errors), errors


def test_small_tokens_keep_their_precision_beside_large_ones(device):
    """And each token counts in the weight's gradient, as the large inputs get the small gradients."""
    x, weight, grad = uneven(device, 80, 64), random(device, 48, 64), uneven(device, 80, 48).detach().flip(0)
    (output,) = project_float8(x, [Projection(weight)])
    output.backward(grad)
    for ours, expected in [(output, x.double() @ weight.double().t()), (x.grad, grad.double() @ weight.double())]:
        assert ((ours - expected).norm(dim=1) / expected.norm(dim=1)).max() < 2 * ONE_MATMUL
    assert relative_error(weight.grad, grad.double().t() @ x.double()) < ONE_MATMUL


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_reaches_the_gradients(device, bad):
    inputs, grad = mlp_inputs(device), random(device, 80, 64).detach()
    grad[5, 7] = bad
    assert not any(one.isfinite().all() for one in torch.autograd.grad(swiglu_mlp_float8(*inputs), inputs, grad))


@pytest.mark.gpu
def test_the_weight_gradient_of_other_gpus_than_hopper(monkeypatch):
    monkeypatch.setattr("qvltrain_kernels.float8._hopper_kernel", lambda _: None)
    test_the_mlp("cuda", fused=True)
    test_weight_gradients_are_summed_in_main_grad("cuda", "adjoining")


@pytest.mark.parametrize("layout", ["adjoining", "apart", "frozen gate"])
def test_weight_gradients_are_summed_in_main_grad(device, layout):
    x, *weights = mlp_inputs(device)
    grad = torch.randn_like(x)
    expected = torch.autograd.grad(swiglu_mlp_float8(x, *weights), weights, grad)
    sums = torch.full((3, 96 * 64), torch.nan, device=device)
    first = int(layout == "frozen gate")
    weights[0].requires_grad_(not first)
    for weight, total in zip(weights[first:], sums[first:]):
        weight.main_grad = (total.clone() if layout == "apart" else total).view(weight.shape)
        restart_sum(weight)
    for _ in range(2):
        swiglu_mlp_float8(x, *weights).backward(grad)
    for weight, term in zip(weights[first:], expected[first:]):
        assert weight.grad is None
        assert relative_error(weight.main_grad, 2 * term) < 3e-3


@pytest.mark.gpu
def test_a_cuda_graph_replays_the_mlp_on_new_values():
    inputs = mlp_inputs("cuda")

    def run():
        output = swiglu_mlp_float8(*inputs)
        return output.detach(), *torch.autograd.grad(output, inputs, output.detach())

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        run()
    with torch.cuda.graph(graph, stream=stream):
        replayed = run()
    for _ in range(2):
        with torch.no_grad():
            for tensor in inputs:
                tensor.copy_(tensor.flip(0) / 3)
        graph.replay()
        assert all(map(torch.equal, replayed, run()))


@pytest.fixture
def train(device, tiny_model, tmp_path):
    """(FP8 or not, settings) -> the model, its loss and its gradients"""
    sequences = direct.sequences_of(tiny_model, mixed_rows(tmp_path, 8))

    def train(fp8, level=Recompute.NONE, **settings):
        engine = direct.build_engine(tiny_model, device, torch.bfloat16, fp8=fp8 and device == "cuda", **settings)
        if fp8 and device == "cpu":
            engine.model.language.use_float8()
        for block in blocks_of(engine.model.language):
            block.recompute = level
        return engine.model, *direct.loss_and_gradients(engine, direct.pack(engine, sequences))

    return train


@pytest.mark.parametrize("lora", [None, LoraConfig(rank=8)], ids=["whole", "lora"])
def test_a_model_keeps_every_gradient_near_bf16s_at_any_recomputation(train, monkeypatch, lora):
    monkeypatch.setattr(linear, "SMALL_STREAM", 0)
    monkeypatch.setattr("qvltrain.models.layers.tiles.TILE_ELEMENTS", 1)
    train = functools.partial(train, lora=lora)
    (_, expected_loss, expected), (model, loss, gradients) = train(False), train(True)

    marked = {name for name, layer in model.named_modules() if getattr(layer, "float8", False)}
    names = [*(f"self_attn.{name}" for name in "qkvo"), *(f"mlp.{name}" for name in ("gate", "up", "down"))]
    assert marked == {f"language.layers.2.{name}_proj" for name in names}
    assert loss.item() == pytest.approx(expected_loss.item(), rel=2e-3)
    errors = [relative_error(gradients[name], exact) for name, exact in expected.items() if exact.any()]
    assert 0.04 < max(errors) < 0.1
    for level in (Recompute.CHEAP, Recompute.TILED):
        again = train(True, level)[2]
        assert all(relative_error(again[name], kept) < 0.03 for name, kept in gradients.items() if kept.any())


def test_a_small_pass_stays_in_bf16(train):
    assert train(True)[1] == train(False)[1]


def fit_in_float8(config):
    linear.SMALL_STREAM = 0
    with mock.patch("qvltrain.runtime.kernels._check_float8"):
        qvltrain.fit(on_all_ranks(config))


@pytest.mark.parametrize(
    ("accelerator", "ranks"),
    [pytest.param("cpu", 2, marks=pytest.mark.slow), pytest.param("cuda", 1, marks=pytest.mark.gpu)],
)
def test_sharded_runs_equal_ddps(tiny_model, tmp_path, accelerator, ranks):
    rows, strategies = write_rows(tmp_path / "rows.jsonl", mixed_rows(tmp_path, 12)), ("ddp", "fsdp", "zero3")
    sections = {
        "model": {"fp8": True, "recompute": "full"},
        "batch": {"micro_tokens": 200},
        "data": {"workers": 0},
        "optim": SGD,
        "trainer": {"accelerator": accelerator, "precision": "bf16-mixed"},
        "checkpoint": {"enabled": False},
    }
    configs = {s: make_config(tiny_model, rows, tmp_path / s, parallel={"strategy": s}, **sections) for s in strategies}
    results = launch(tmp_path, ranks, {name: (fit_in_float8, config) for name, config in configs.items()})
    for strategy in strategies:
        assert len(results[strategy]) == ranks
        for ours, expected in zip(metrics(tmp_path / strategy), metrics(tmp_path / "ddp"), strict=True):
            assert ours["loss"] == pytest.approx(expected["loss"], rel=2e-3)
            assert ours["grad_norm"] == pytest.approx(expected["grad_norm"], rel=2e-2)
