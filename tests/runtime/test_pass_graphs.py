"""Replayed passes give what ordinary ones give. On a CPU, a "graph" runs its padded work again."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import qvltrain
from qvltrain.config.schema import LoraConfig
from qvltrain.errors import UserError
from qvltrain.models.inputs import PassSize
from qvltrain.runtime import runtime
from qvltrain.runtime.pass_graphs import PassGraphs, padded_tokens
from qvltrain.runtime.recorder import Recorder
from qvltrain.runtime.replay import FixedSegments
from qvltrain_kernels.attention import Segments
from tests.support import SGD, direct, make_config, metrics, mixed_rows, relative_error, write_picture, write_rows
from tests.support.preference import verdict_rows
from tests.support.tuning import EVERYTHING

GPU, SLOW = pytest.mark.gpu, pytest.mark.slow
LORA = {"freeze": ["vision", "aligner"], "lora": {"rank": 4}}
CASES = {
    "lora": {"model": LORA},
    "whole": {"batch": {"rows": 4, "micro_tokens": 400}},
    "parts": {"model": EVERYTHING},
    "varlen": {"model": LORA | {"attention": "varlen", "quantize": "nf4"}},
    "kto": {"task": "kto", "model": LORA},
    "gradient cache": {"task": "embedding", "model": LORA, "batch": {"rows": 4, "micro_tokens": 2000}},
}
ROWS = {
    "sft": lambda folder: mixed_rows(folder, 12),
    "kto": lambda folder: verdict_rows(folder, 12),
    "embedding": lambda folder: [
        {"anchor": f"word {n} " * 50, "positive": {"image": write_picture(folder / f"{n}.png", 700, 500, n)}}
        for n in range(12)
    ],
}


def run_again(work):
    work()
    return work


class Spy(qvltrain.SFTModule):
    def on_train_start(self):
        self.calls = []
        self.model.language.layers[0].register_forward_hook(lambda *_: self.calls.append(self.step))

    def on_train_end(self):
        assert self.calls == [0, 1, 2]


@pytest.fixture
def fit(tmp_path, tiny_model, monkeypatch):
    """Returns the run's records and its recordings."""

    def fit(device, graphs, module=None, **sections):
        made, graphs_for = [], runtime.graphs_for

        def noted(config, engine):
            on_cpu = PassGraphs(engine.model, run_again) if graphs else None
            made.append(on_cpu if device == "cpu" else graphs_for(config, engine))
            return made[0]

        rows = write_rows(tmp_path / "rows.jsonl", ROWS[sections.get("task", "sft")](tmp_path))
        trainer = {"accelerator": device, "devices": 1, "precision": "32-true" if device == "cpu" else "bf16-mixed"}
        output = tmp_path / f"run-{len(list(tmp_path.glob('run-*')))}"
        sections |= {"trainer": trainer, "optim": SGD, "checkpoint": {"enabled": False}, "data": {"workers": 0}}
        with monkeypatch.context() as patch:
            patch.setattr(runtime, "graphs_for", noted)
            config = make_config(tiny_model, rows, output, **sections)
            qvltrain.fit(config, [f"model.cuda_graphs={graphs}"], module=module)
        return metrics(output), made[0] and made[0].replays

    return fit


@pytest.mark.parametrize(
    ("device", "case"),
    [
        ("cpu", "lora"),
        *(pytest.param("cpu", case, marks=SLOW) for case in CASES if case not in ("lora", "varlen")),
        *(pytest.param("cuda", case, marks=GPU) for case in CASES),
    ],
)
def test_replayed_steps_equal_ordinary_ones(fit, device, case):
    (found, replays), (expected, _) = (fit(device, graphs, **CASES[case]) for graphs in (True, False))
    assert replays
    for key, on_gpu in (("loss", 5e-3), ("grad_norm", 3e-2)):
        sides = [[record[key] for record in side] for side in (found, expected)]
        assert relative_error(*sides) < (1e-5 if device == "cpu" else on_gpu), key


@pytest.mark.parametrize("device", [pytest.param("cpu", marks=SLOW), pytest.param("cuda", marks=GPU)])
def test_a_users_hook_fires_in_every_pass(fit, device):
    assert not fit(device, True, Spy, model=LORA)[1]


@pytest.mark.parametrize("device", [pytest.param("cpu", marks=SLOW), pytest.param("cuda", marks=GPU)])
def test_dropout_depends_on_the_seed_and_not_on_when_a_size_was_recorded(tiny_model, tmp_path, device):
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    engine = direct.build_engine(tiny_model, f"{device}:0", dtype, lora=LoraConfig(rank=4, dropout=0.5))
    engine.optimizer.working.normal_(std=0.1)
    graphs = PassGraphs(engine.model, run_again if device == "cpu" else Recorder(engine.device).record)
    graphs.limit = PassSize(4096, 4 * 4096)
    batch = direct.pack(engine, direct.sequences_of(tiny_model, mixed_rows(tmp_path, 2)))

    def hidden(seed, with_gradients):
        torch.manual_seed(seed)
        with torch.set_grad_enabled(with_gradients):
            return graphs.forward(batch, lambda hidden, head: hidden.detach())

    first = hidden(0, False)
    assert relative_error(hidden(1, False), first) > 0.1
    assert torch.equal(hidden(0, False), first)
    assert relative_error(hidden(0, True), first) < 0.02


def test_true_is_refused_where_no_pass_can_be_replayed(tmp_path, tiny_model):
    rows = write_rows(tmp_path / "rows.jsonl", mixed_rows(tmp_path, 1))
    with pytest.raises(UserError, match=r"model\.cuda_graphs: true needs a GPU"):
        qvltrain.fit(make_config(tiny_model, rows, tmp_path / "run", model={"cuda_graphs": True}))


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 600), min_size=1, max_size=7), st.sampled_from([32, 64, 128]))
def test_fixed_tables_stay_in_place_and_hold_every_block(lengths, size):
    tokens, cpu = padded_tokens(sum(lengths)), torch.device("cpu")
    assert sum(lengths) < tokens <= max(sum(lengths) + 128, sum(lengths) * 1.125)
    fixed, plain = FixedSegments(tokens, 8), Segments([*lengths, tokens - sum(lengths)])
    blocks, offsets = fixed.blocks(cpu, size, "before"), fixed.offsets(cpu)
    fixed.set(lengths)
    assert set(map(tuple, blocks.tolist())) - {(0, 0, 0, 0)} == set(
        map(tuple, plain.blocks(cpu, size, "before").tolist())
    )
    assert offsets.unique().tolist() == plain.offsets(cpu).tolist()
