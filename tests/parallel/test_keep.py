"""`parallel.keep`: what `auto` chooses, and the tasks whose steps are more than forward and backward by turns."""

import logging

import pytest
import torch

import qvltrain
from benchmarks.traffic import write_job
from qvltrain.commands.plan.report import advisor_for
from qvltrain.config.schema import LoraConfig, ModelConfig, OptimConfig
from qvltrain.models.blueprint import Blueprint
from qvltrain.parallel import sizing
from qvltrain.parallel.engines.gradient_sums import GradientSums
from qvltrain.parallel.mesh import Mesh
from qvltrain.runtime import runtime
from qvltrain.runtime.memory import GIB
from tests.runtime.test_advice import index_of
from tests.support import SGD, assert_close_tensors, make_config, metrics, mixed_rows, weights, write_rows
from tests.support.described import describe
from tests.support.preference import pair_rows
from tests.support.retrieval import retrieval_rows


@pytest.mark.parametrize(
    ("gib", "passes", "overrides", "kept"),
    [
        (140, 4, [], (True, True)),
        (80, 4, [], (True, False)),
        (140, 1, [], (True, False)),
        (64, 4, [], (False, False)),
        (52, 4, ["model.lora.rank=16"], (False, True)),
        (140, 4, ["parallel.keep=gradients"], (False, True)),
    ],
)
def test_auto_keeps_what_fits_and_pays(tmp_path, gib, passes, overrides, kept):
    job = write_job(tmp_path, "8b") | {"data": {"train": ["absent.jsonl"], "max_length": 8192}}
    config = qvltrain.load_config(job, ["parallel.strategy=fsdp", f"batch.rows={16 * passes}", *overrides])
    result = advisor_for(config, 16, gib).forecast()
    assert result.fits
    assert (result.layout.keeps_weights, result.layout.keeps_gradients) == kept


def test_kept_nf4_weights_count_twice_where_fsdp2_widens_their_bytes(tmp_path, monkeypatch):
    blueprint = Blueprint(ModelConfig(str(describe(tmp_path, "8b")), lora=LoraConfig(rank=8), quantize="nf4"))
    transients = []
    for widens in (False, True):
        monkeypatch.setattr(sizing, "FSDP_WIDENS_BYTES", widens)
        layout = sizing.Layout("fsdp", 8, 8, keeps_weights=True)
        transients.append(sizing.state_memory(blueprint, OptimConfig(), 2, layout).transient)
    # All 36 blocks are kept, and two more are in flight.
    packed = sum(weight.nbytes for weight in blueprint.quantized.values())
    assert transients[1] - transients[0] == pytest.approx(packed * 38 / 36, rel=1e-3)


@pytest.fixture
def place(tmp_path, monkeypatch):
    """As the first of 8 ranks with so many GiB each."""
    model, index = describe(tmp_path, "2b"), index_of([2048] * 256)
    monkeypatch.setattr(Mesh, "gather", lambda mesh, value: [value])

    def choose(device, gib, *overrides):
        values = {"model": {"path": str(model)}, "data": {"train": ["rows.jsonl"]}, "batch": {"rows": 256}}
        advisor = advisor_for(qvltrain.load_config(values, overrides), 8, gib, index)
        monkeypatch.setattr(runtime, "card_bytes", lambda *_: gib * GIB)
        where = Mesh(0, 8), torch.device(device), torch.bfloat16, 8
        return runtime.Placement.choose(advisor.config, advisor.blueprint, *where, index, training=True)

    return choose


def test_a_cpus_passes_are_those_for_keeping_nothing(place):
    job = 32, "parallel.strategy=fsdp"
    plain = place("cpu", *job, "parallel.keep=none")
    assert place("cuda", *job).micro_tokens != plain.micro_tokens
    assert place("cpu", *job) == plain


@pytest.mark.parametrize(
    ("gib", "overrides", "warning"),
    [
        (80, ["parallel.keep=all"], "parallel.keep: all has no effect under ddp"),
        (80, ["parallel.keep=weights", "parallel.strategy=zero2"], "parallel.keep: weights has no effect under zero2"),
        (32, ["parallel.keep=weights"], ""),
        (80, [], ""),
    ],
)
def test_a_setting_without_effect_is_named(place, caplog, monkeypatch, gib, overrides, warning):
    monkeypatch.setattr(logging.getLogger("qvltrain"), "propagate", True)
    place("cuda", gib, *overrides)
    assert warning in caplog.text and ("no effect" in caplog.text) == bool(warning)


def test_a_sum_is_not_lost_in_silence():
    sums, (used, unused) = GradientSums(torch.device("cpu"), torch.float32), torch.ones(2, 3).unbind()
    for weight in (used, unused):
        sums.watch(weight.requires_grad_(), weight.shape)
    for last in (False, True):
        sums.begin_pass(last)
        (2 * used).sum().backward()
    sums.end_step()
    assert used.grad.tolist() == [4, 4, 4] and unused.grad is None
    sums.begin_pass(last=False)
    used.sum().backward()
    with pytest.raises(RuntimeError, match="left out a weight"):
        sums.end_step()


ROWS = {
    "embedding": lambda folder: retrieval_rows(folder)[:4],
    "dpo": lambda folder: pair_rows(folder, 4),
    "distill": lambda folder: mixed_rows(folder, 4),
}


@pytest.mark.slow
@pytest.mark.parametrize("task", ROWS)
def test_replays_references_and_teachers(tmp_path, tiny_model, untied_model, task):
    rows = write_rows(tmp_path / "rows.jsonl", ROWS[task](tmp_path))
    sections = {"distill": {"teacher": str(untied_model), "lmbda": 0.0}} if task == "distill" else {}
    sections |= {"optim": SGD | {"lr": 0.01}, "batch": {"rows": 4, "micro_tokens": 64}, "data": {"workers": 0}}

    def run(name, **parallel):
        trainer = {"max_steps": 2}
        config = make_config(
            tiny_model, rows, tmp_path / name, task=task, trainer=trainer, parallel=parallel, **sections
        )
        qvltrain.fit(config)
        return [line["grad_norm"] for line in metrics(tmp_path / name)], weights(tmp_path / name / "final")

    expected_norms, expected_weights = run("alone")
    for strategy in ("fsdp", "zero3"):
        norms, final = run(strategy, strategy=strategy, keep="all")
        assert norms == pytest.approx(expected_norms, rel=1e-4)
        assert_close_tensors(final, expected_weights, 1e-5)
