"""The live tensors of a simulated rank, against the plan, which is worked out by other code."""

import pytest

import qvltrain
from benchmarks.counted_rank import count
from tests.support import chat, write_rows
from tests.support.described import describe
from tests.support.launch import launch

RANKS, TOKENS = 8, 8192


@pytest.mark.slow
def test_the_plan_of_a_mixture_covers_its_simulated_rank(tmp_path):
    model = describe(tmp_path / "model", "30b", {"num_hidden_layers": 3}, {"depth": 3, "deepstack_visual_indexes": [0]})
    rows = write_rows(tmp_path / "rows.jsonl", [chat("?", "!" * (TOKENS - 64))] * 2 * RANKS)
    job = [f"model.path={model}", f"data.train={rows}", "batch.tokens=null", "trainer.max_steps=2"]
    alone = qvltrain.load_config("sft-30b-lora", [*job, "batch.rows=1"])
    divided = qvltrain.load_config("sft-30b-full", [*job, f"batch.rows={RANKS}"])
    # In a process of its own, as it makes a process group.
    results = launch(tmp_path, 1, {"alone": (count, alone, 1), "divided": (count, divided, RANKS)})
    (alone,), (divided,) = results["alone"], results["divided"]
    assert alone["plan"]["peak_gib"] == pytest.approx(alone["counted_gib"], rel=0.05)
    # These ranks route evenly, so the plan's 2 GiB for uneven routing must be spare.
    assert divided["counted_gib"] + 2 < divided["plan"]["peak_gib"]
