"""Mixtures of experts in bf16: the layer's kernels, a whole model, decoding, and expert parallelism over NCCL."""

from pathlib import Path

import pytest
import torch

import qvltrain
import qvltrain_kernels
from tests.gpu.waits import no_waits_in
from tests.kernels.expert_cases import *  # noqa: F403  (collected here, they test the kernels on a GPU)
from tests.kernels.expert_cases import assert_matches_formula, build, draw, results
from tests.support import direct, metrics, read_jsonl, reference, relative_error
from tests.support.grpo import grpo_config
from tests.support.launch import as_its_own_node, launch
from tests.support.mixtures import write_mixture
from tests.support.parallel import LORA, UnevenJob

pytestmark = pytest.mark.gpu

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BF16 = {"accelerator": DEVICE, "devices": 1, "precision": "bf16-mixed"}


@pytest.fixture(scope="module")
def mixture(tmp_path_factory, untied_model):
    return write_mixture(tmp_path_factory.mktemp("mixture"), untied_model)


@pytest.fixture(scope="module")
def steady_mixture(tmp_path_factory, untied_model):
    """Every token picks every expert, so rounding cannot change a pick."""
    return write_mixture(tmp_path_factory.mktemp("steady"), untied_model, num_experts=4, num_experts_per_tok=4)


@pytest.mark.parametrize(("hopper", "rank"), [(True, 0), (True, 4), (True, 16), (True, 80), (False, 0), (False, 16)])
def test_the_30b_models_widths(monkeypatch, hopper, rank):
    """With this card's kernels, and with those of the cards that are no Hopper."""
    for module in () if hopper else ("tiles", "grouped", "grouped_gradient"):
        monkeypatch.setattr(f"qvltrain_kernels.{module}_triton.takes_hopper_tiles", lambda _: False)
    layer, (x, picks, weights) = build(2048, 768, rank, experts=16), draw(1500, 2048, experts=16, picks=8)
    assert_matches_formula(layer, x, picks, weights)
    grad = torch.randn_like(x)
    first, second = (results(layer(x, picks, weights, None), layer, x, weights, grad) for _ in range(2))
    assert all(map(torch.equal, first, second))


def test_a_graph_of_the_layer_follows_new_picks():
    layer, inputs, graph = build(64, 24, 8), draw(150, 64), torch.cuda.CUDAGraph()
    with torch.no_grad():
        layer(*inputs, None)
        with torch.cuda.graph(graph):
            output = layer(*inputs, None)
        inputs[1].copy_((inputs[1] + 1) % layer.count)
        graph.replay()
        assert output.equal(layer(*inputs, None))


def test_bf16_gradients_are_those_of_transformers_and_a_pass_never_waits(steady_mixture, sft_rows):
    rows, theirs = read_jsonl(sft_rows)[:3], reference.load_model(steady_mixture)
    expected = reference.step_loss(theirs, reference.load_processor(steady_mixture), rows)
    expected.backward()
    engine = direct.build_engine(steady_mixture, DEVICE, torch.bfloat16)
    batch = direct.pack(engine, direct.sequences_of(steady_mixture, rows))
    direct.loss_and_gradients(engine, batch)
    with no_waits_in(Path(qvltrain_kernels.__file__).parent, "models"):
        loss, gradients = direct.loss_and_gradients(engine, batch)
    assert relative_error(loss.cpu(), expected) < 1e-2
    for kind in ("experts.gate_up_proj", "experts.down_proj", "mlp.gate.weight"):
        pairs = [(gradients[name].cpu(), value.grad) for name, value in theirs.named_parameters() if kind in name]
        assert relative_error(*map(torch.stack, zip(*pairs))) < 5e-2, kind


@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_graphed_decoding_samples_from_the_policy(mixture, sft_rows, tmp_path, monkeypatch, quantize):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    grpo = {"max_completion_length": 20, "router_replay_mode": "R3"}
    qvltrain.fit(grpo_config(mixture, sft_rows, tmp_path, grpo, model=LORA | {"quantize": quantize}, trainer=BF16))
    assert replays
    assert all(line["rollout/logprob_gap"] < 0.03 and line["grad_norm"] > 0 for line in metrics(tmp_path))


def test_mapped_memory_takes_no_device_memory():
    from qvltrain_kernels.mapped import mapped_empty

    values, before = torch.randn(1000, 64, device=DEVICE), torch.cuda.memory_allocated()
    mapped = mapped_empty(values.numel(), values.dtype, values.device).view_as(values).copy_(values)
    assert torch.cuda.memory_allocated() == before
    assert mapped.equal(values)
    assert mapped.cpu().equal(values.cpu())


MODELS = {"full": {"router_loss": 0.1}, "lora": LORA}
LAYOUTS = {
    "ep4": ("full", {"expert": 4}),
    "ep2-sp4": ("full", {"expert": 2, "sequence": 4, "keep": "all"}),
    "ep2-hybrid": ("full", {"expert": 2, "shard_devices": 2}),
    "ep2-lora": ("lora", {"expert": 2}),
    "ddp": ("full", {"strategy": "ddp"}),
    "fsdp": ("full", {"strategy": "fsdp"}),
    "zero2": ("full", {"strategy": "zero2"}),
    "zero3": ("full", {"strategy": "zero3"}),
}


@pytest.fixture(scope="module")
def four_ranks(mixture, tmp_path_factory):
    job = UnevenJob(tmp_path_factory.mktemp("nodes"), mixture)
    for kind, model in MODELS.items():
        qvltrain.fit(job.config(kind, model=model, trainer=BF16), ["data.workers=0"])
    cases = {
        name: job.config(name, model=MODELS[kind], parallel=parallel | {"timeout": 90}, trainer=BF16)
        for name, (kind, parallel) in LAYOUTS.items()
    }
    return job, launch(job.folder, 4, cases, 4, 400, as_its_own_node)


@pytest.mark.parametrize("name", LAYOUTS)
def test_four_ranks_over_nccl_equal_one_process(four_ranks, name):
    job, runs = four_ranks
    assert [result.steps for result in runs[name]] == [3] * 4
    job.assert_same_16_bit_run(name, LAYOUTS[name][0])
