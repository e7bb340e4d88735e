"""The count of a step's traffic, against arithmetic on the number of weights."""

import pytest

import qvltrain
from benchmarks.traffic import count, write_job
from qvltrain.models.blueprint import Blueprint
from tests.support.launch import launch

RANKS, PASSES = 16, 2
LAYOUTS = {
    "ddp": {"strategy": "ddp"},
    "fsdp": {"strategy": "fsdp", "keep": "none"},
    "kept": {"strategy": "fsdp", "keep": "all"},
}


def counted(folder, parallel):
    sections = {"parallel": parallel, "batch": {"rows": RANKS * PASSES, "micro_tokens": 128}}
    config = qvltrain.load_config(write_job(folder, "tiny", 128) | sections)
    return count(config, RANKS), Blueprint(config.model).counts(trained_only=True).total()


@pytest.mark.slow
def test_weights_and_gradients_travel_once_a_step_where_they_are_whole_and_otherwise_in_every_pass(tmp_path):
    # In a process of its own, as it makes a process group.
    results = launch(tmp_path, 1, {name: (counted, tmp_path / name, layout) for name, layout in LAYOUTS.items()})
    (ddp, weights), (fsdp, _), (kept, _) = (results[name][0] for name in LAYOUTS)
    once_round_the_ring = 4 * weights * (RANKS - 1) / RANKS
    assert ddp["sent"] == {"all-reduce": pytest.approx(2 * once_round_the_ring, rel=1e-3)}
    assert fsdp["sent"]["reduce-scatter"] == pytest.approx(PASSES * once_round_the_ring, rel=1e-3)
    # Four blocks and the root.
    assert fsdp["calls"]["reduce-scatter"] == PASSES * 5
    # The tower has four blocks too.
    assert kept["calls"] == {"all-gather": 9, "reduce-scatter": 5}
    assert kept["sent"]["reduce-scatter"] == pytest.approx(once_round_the_ring, rel=1e-3)
    for counts in (fsdp, kept):
        assert sum(counts["sent"].values()) == pytest.approx(counts["sent_by_plan"], rel=1e-2)
