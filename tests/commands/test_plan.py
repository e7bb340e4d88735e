"""`qvltrain plan`, on model folders without weights."""

import json

import pytest
import torch

from qvltrain import UserError, load_config
from qvltrain.cli import main
from qvltrain.commands.plan.report import advisor_for, make_plan
from qvltrain.config.schema import ModelConfig
from qvltrain.models.blueprint import Blueprint
from qvltrain.models.flops import FlopCounter
from qvltrain.models.inputs import PassSize
from qvltrain.models.layers.block import Recompute
from qvltrain.parallel.sizing import Layout, run_footprint, run_memory
from tests.support import direct, make_config, read_jsonl
from tests.support.described import describe


@pytest.fixture(scope="module")
def described(tmp_path_factory):
    folder = tmp_path_factory.mktemp("described")
    for size in ("2b", "8b"):
        describe(folder / size, size)
    return folder


def plan(name, model, gpus=None, memory=None, *overrides):
    return make_plan(load_config(name, [f"model.path={model}", *overrides]), gpus, memory)


def test_published_parameter_counts(described):
    counts = [Blueprint(ModelConfig(str(described / size))).counts().total() for size in ("2b", "8b")]
    assert counts == [2_127_532_032, 8_767_123_696]


@pytest.mark.parametrize(
    ("gpus", "setting"), [(1, "model.recompute=none"), (1, "parallel.offload=all"), (4, "parallel.shard_devices=2")]
)
def test_the_recommended_overrides_give_the_recommended_plan(described, gpus, setting):
    job = "sft-8b-24gb", described / "8b", gpus, 24, "data.max_length=2048", "batch.micro_tokens=16384", setting
    best = plan(*job)["recommended"]
    followed = plan(*job, *best.pop("overrides").split())
    assert best["fits"] and {key: followed[key] for key in best} == best


def test_full_8b_tuning_needs_sharding(described):
    alone, sharded = (plan("sft-8b-full", described / "8b", gpus, 80, "parallel.strategy=auto") for gpus in (1, 8))
    assert (alone["fits"], alone["recommended"]) == (False, None)
    assert alone["memory_gib"]["weights and optimiser"] == pytest.approx((18 * 8.35e9 + 2 * 0.416e9) / 2**30, rel=0.01)
    assert (sharded["fits"], sharded["strategy"]) == (True, "fsdp")
    assert sharded["peak_gib"] == pytest.approx(sum(sharded["memory_gib"].values()), abs=0.02)
    assert "could not be read" in sharded["basis"]


def test_less_memory_means_more_recomputation_and_a_slower_step(described):
    plans = [plan("sft-8b-lora", described / "8b", 1, memory) for memory in (80, 48, 32)]
    assert all(one["fits"] and one["peak_gib"] < one["gpu_memory_gib"] for one in plans)
    assert plans[0]["recompute"].startswith("language none")
    assert plans[0]["step_seconds"] < plans[1]["step_seconds"] < plans[2]["step_seconds"]


@pytest.mark.parametrize(
    ("name", "size", "layout", "largest", "measured_gib"),
    [
        ("sft-2b-full", "2b", Layout("ddp", 1, 1), PassSize(16384, 31056), 62.4),
        ("sft-8b-lora", "8b", Layout("ddp", 1, 1), PassSize(8016, 18128), 47.6),
        ("sft-8b-2x8-zero3", "8b", Layout("fsdp", 16, 16), PassSize(11360, 22714), 67.3),
        ("sft-8b-2x8-zero3", "8b", Layout("zero3", 16, 16), PassSize(11360, 22714), 72.0),
    ],
)
def test_memory_is_within_a_tenth_above_a_gpus(described, name, size, layout, largest, measured_gib):
    """Peaks that were measured without recomputation; with several devices, on a simulated rank."""
    config = load_config(name, [f"model.path={described / size}"])
    blueprint = Blueprint(config.model)
    state, footprint = run_memory(config, blueprint, 2, layout), run_footprint(config, blueprint, 2)
    activations = footprint.peak(largest, footprint.uniform(Recompute.NONE))
    assert 1 <= (state.device + activations + state.above(activations)) / 2**30 / measured_gib < 1.1


def test_a_reference_model_adds_its_share_of_the_weights(described):
    plans = [
        plan("grpo-2b", described / "2b", 4, 80, "parallel.strategy=fsdp", f"grpo.beta={beta}") for beta in (0, 0.04)
    ]
    without, with_reference = (one["memory_gib"] for one in plans)
    added = with_reference.pop("weights and optimiser") - without.pop("weights and optimiser")
    assert added == pytest.approx(2 * 2_127_532_032 / 4 / 2**30, abs=0.02)
    assert with_reference == without


def test_the_time_of_offload_and_of_fp8(described):
    """Of `sft-2b`, which measured 1.6 times as long with the optimiser on the host, and 20% less in FP8."""
    plain, offloaded, float8 = (
        plan("sft-2b-full", described / "2b", 1, None, "batch.tokens=32768", *overrides)
        for overrides in ([], ["parallel.offload=optimizer"], ["model.fp8=true"])
    )
    assert 1.4 < offloaded["step_seconds"] / plain["step_seconds"] < 1.8
    assert 0.79 < float8["step_seconds"] / plain["step_seconds"] < 0.87
    assert plain["offload_seconds"] == 0 < offloaded["offload_seconds"]


def test_a_job_that_does_not_fit_is_told_what_would(described):
    result = plan("sft-8b-lora", described / "8b", 1, 16)
    assert not result["fits"] and result["would_fit"][0].startswith("model.quantize=nf4 (")


def test_very_long_rows_are_advised_sequence_parallelism(described):
    result = plan("sft-8b-full", described / "8b", 8, 80, "data.max_length=1048576", "batch.rows=8")
    assert not result["fits"]
    assert result["recommended"]["fits"] and result["recommended"]["sequence"] > 1
    with pytest.raises(UserError, match=r"parallel\.sequence"):
        plan("sft-8b-full", described / "8b", 3, 80, "parallel.sequence=2")


def test_the_command_sizes_passes_from_the_data(tmp_path, tiny_model, sft_rows, capsys):
    (tmp_path / "run.yaml").write_text(json.dumps(make_config(tiny_model, sft_rows, tmp_path / "run")))
    assert main(["plan", "--config", str(tmp_path / "run.yaml"), "--json"]) == 0
    lengths = [len(sequence) for sequence in direct.sequences_of(tiny_model, read_jsonl(sft_rows))]
    padded = [-(-sum(lengths[start : start + 4]) // 16) * 16 for start in (0, 4, 8)]
    assert json.loads(capsys.readouterr().out)["largest_pass"]["tokens"] in padded
    assert main(["plan", "--config", str(tmp_path / "run.yaml"), "--gpus", "2", "--gpu-memory-gib", "24"]) == 0
    assert "fits in 24" in capsys.readouterr().out
    assert not (tmp_path / "run").exists()


def test_matrix_flops_match_pytorchs_counter(tiny_model, sft_rows):
    from torch.utils.flop_counter import FlopCounterMode

    blueprint, engine = Blueprint(ModelConfig(str(tiny_model), freeze=[])), direct.build_engine(tiny_model)
    batch = direct.pack(engine, direct.sequences_of(tiny_model, read_jsonl(sft_rows)[:1]))
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        engine.forward(batch, lambda hidden, head: hidden[batch.targets.index] @ head.t())
    counted = sum(count for op, count in counter.get_flop_counts()["Global"].items() if "mm" in str(op))
    arithmetic, patches = FlopCounter(blueprint), batch.size.patches
    ours = len(batch.ids) * arithmetic.per_token + len(batch.targets.index) * arithmetic.per_label
    patch_embedding = 2 * patches * 1536 * 64
    assert (ours + patches * arithmetic.per_patch) / 3 == counted - patch_embedding


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "size", "expert"), [("sft-30b-lora", "30b", 1), ("sft-30b-full", "30b", 8), ("sft-235b-full", "235b", 8)]
)
def test_the_shipped_mixtures_fit_their_cards(tmp_path, name, size, expert):
    result = advisor_for(load_config(name, [f"model.path={describe(tmp_path, size)}"]), None, None).forecast()
    assert result.fits and result.peak_bytes < 80 * 2**30 and result.layout.expert == expert
