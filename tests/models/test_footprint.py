"""The estimate of a pass's memory, against the tensors that the real modules keep alive."""

import random

import pytest

from qvltrain.config.schema import LoraConfig, ModelConfig
from qvltrain.models.blueprint import Blueprint
from qvltrain.models.footprint import Footprint
from qvltrain.models.inputs import PassSize
from qvltrain.models.layers.block import Recompute
from tests.support.described import describe

live_bytes = pytest.importorskip("tests.support.live_bytes", reason="needs Triton")
TRAINED = {"lora": {"lora": LoraConfig(rank=32)}, "all": {"freeze": []}}
PARTS = {
    "dora": {"lora": LoraConfig(rank=32, use_dora=True)},
    "whole": {"lora": LoraConfig(rank=32), "full": ["aligner", "lm_head"]},
    "tokens": {"lora": LoraConfig(rank=32), "new_tokens": ["<cell>"]},
    "fp8": {"fp8": True},
    "fp8-lora": {"fp8": True, "lora": LoraConfig(rank=32)},
    "top": {"freeze_parameters": ["embed_tokens", "layers.0-3"]},
}
PACK, ROW = PassSize(8192, 16000), PassSize(41008, 80000)


@pytest.fixture(scope="module")
def shallow(tmp_path_factory):
    """The 8B model's widths."""
    vision = {"depth": 4, "deepstack_visual_indexes": [0, 1, 2]}
    return str(describe(tmp_path_factory.mktemp("shallow"), "8b", {"num_hidden_layers": 6}, vision))


@pytest.mark.parametrize(
    ("trained", "size", "level"),
    [
        *((trained, PACK, level) for trained in TRAINED for level in list(Recompute)[:4]),
        *((trained, ROW, level) for trained in TRAINED for level in list(Recompute)[4:]),
        *((trained, PACK, level) for trained in PARTS for level in (Recompute.NONE, Recompute.CHEAP, Recompute.FULL)),
        ("lora", PassSize(41008, 0), Recompute.OFFLOAD),
        ("lora", ROW, None),
        ("lora", PassSize(12288, 0), None),
    ],
)
def test_the_estimate_is_within_a_twentieth_of_the_live_bytes(shallow, monkeypatch, trained, size, level):
    live_bytes.pretend_gpu(monkeypatch)
    blueprint = Blueprint(ModelConfig(shallow, **(TRAINED | PARTS)[trained]))
    footprint = Footprint(blueprint, 2)
    plan = None if level is None else footprint.uniform(level)
    estimate = footprint.forward_peak(size) if plan is None else footprint.peak(size, plan)
    assert estimate == pytest.approx(live_bytes.peak_bytes(blueprint, size, size.tokens, plan), rel=0.05)


@pytest.mark.parametrize(
    ("expansion", "level"), [(4, Recompute.NONE), (4, Recompute.FULL), (1.25, Recompute.TILED), (4, None)]
)
def test_the_estimate_covers_a_pass_that_shares_prefixes(shallow, monkeypatch, expansion, level):
    live_bytes.pretend_gpu(monkeypatch)
    blueprint, size = Blueprint(ModelConfig(shallow, **TRAINED["lora"])), PassSize(16384, 0, int(expansion * 16384))
    footprint = Footprint(blueprint, 2)
    plan = None if level is None else footprint.uniform(level)
    estimate = footprint.forward_peak(size) if plan is None else footprint.peak(size, plan)
    # By then the mixer has freed some of what it kept for the stream, which the estimate still counts.
    assert 1 <= estimate / live_bytes.peak_bytes(blueprint, size, size.tokens, plan) < 1.15


@pytest.mark.parametrize("trained", TRAINED)
def test_auto_takes_the_first_plan_that_fits(shallow, trained):
    footprint, rng = Footprint(Blueprint(ModelConfig(shallow, **TRAINED[trained])), 2), random.Random(0)
    for _ in range(200):
        tokens = rng.randint(16, 60000)
        size = PassSize(tokens, rng.randint(0, 4 * tokens))
        peaks = [footprint.peak(size, plan) for plan in footprint.ladder]
        budget = rng.uniform(0.9 * min(peaks), 1.1 * peaks[0])
        fitting = [plan for plan, peak in zip(footprint.ladder, peaks) if peak <= budget]
        assert footprint.choose("auto", size, budget) == (fitting or footprint.ladder[-1:])[0]


@pytest.mark.parametrize(
    ("trained", "level"),
    [("lora", level) for level in (Recompute.NONE, Recompute.CHEAP, Recompute.FULL, Recompute.TILED, None)]
    + [("all", Recompute.NONE)],
)
def test_the_estimate_of_a_mixture(tmp_path, monkeypatch, trained, level):
    live_bytes.pretend_gpu(monkeypatch)
    folder = describe(tmp_path, "30b", {"num_hidden_layers": 3}, {"depth": 4, "deepstack_visual_indexes": [0, 1, 2]})
    blueprint, size = Blueprint(ModelConfig(str(folder), **TRAINED[trained])), PassSize(16384, 0)
    footprint = Footprint(blueprint, 2)
    plan = None if level is None else footprint.uniform(level)
    estimate = footprint.forward_peak(size) if plan is None else footprint.peak(size, plan)
    assert estimate == pytest.approx(live_bytes.peak_bytes(blueprint, size, size.tokens, plan), rel=0.05)
