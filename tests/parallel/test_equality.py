"""Two nodes of two ranks give the numbers of one process, under every strategy and sequence-parallel size."""

import pytest
import torch

import qvltrain
from tests.support import metrics
from tests.support.launch import launch, on_all_ranks
from tests.support.parallel import STRATEGIES, UnevenJob

pytestmark = pytest.mark.slow

LAYOUTS = {f"{name}-sp{size}": {"strategy": name, "sequence": size} for name in STRATEGIES for size in (1, 2, 4)}
LAYOUTS["hybrid-sp2"] = {"strategy": "fsdp", "sequence": 2, "shard_devices": 2}
for name in ("fsdp-sp1", "zero1-sp4", "zero2-sp1", "zero3-sp2"):
    LAYOUTS[name]["keep"] = "all"


class Recorder(qvltrain.SFTModule):
    """Notes what each pass of this rank holds."""

    passes = None

    def forward_pass(self, batch, head):
        pictures = batch.pictures
        self.passes.append(
            {
                "training": torch.is_grad_enabled(),
                "rows": len(batch.keys),
                "tokens": batch.local_tokens,
                "labels": len(batch.targets.index),
                "encoded": 0 if pictures is None else len(pictures.sources),
                "received": 0 if pictures is None else len(pictures.slots),
            }
        )
        return super().forward_pass(batch, head)


def record(config):
    Recorder.passes = []
    qvltrain.fit(config, module=Recorder)
    return Recorder.passes


def record_on_all_ranks(config):
    return record(on_all_ranks(config))


@pytest.fixture(scope="module")
def job(tmp_path_factory, untied_model):
    return UnevenJob(tmp_path_factory.mktemp("equality"), untied_model)


@pytest.fixture(scope="module")
def alone(job):
    return record(job.config("alone"))


@pytest.fixture(scope="module")
def passes(job, alone):
    cases = {name: (record_on_all_ranks, job.config(name, parallel=layout)) for name, layout in LAYOUTS.items()}
    return launch(job.folder, 4, cases, nodes=2)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_run_equals_one_process(job, passes, layout):
    """zero3-sp2 is ms-swift#7204: two nodes, packing and channel losses. SP 4 has more ranks than key heads."""
    assert len({len(rank) for rank in passes[layout]}) == 1
    job.assert_same_run(layout, "alone")
    assert {"loss/text", "loss/image", "loss/video"} <= metrics(job.folder / layout)[0].keys()
    assert "val/loss/video" in metrics(job.folder / layout)[-1]


@pytest.mark.parametrize("training", [True, False])
def test_the_job_holds_the_cases_that_hang_other_trainers(passes, training):
    def some_pass_mixes(layout, one, other):
        together = [ranks for ranks in zip(*passes[layout]) if ranks[0]["training"] == training]
        return any(any(map(one, ranks)) and any(map(other, ranks)) for ranks in together)

    assert some_pass_mixes("zero3-sp1", lambda p: p["rows"] and not p["encoded"], lambda p: p["encoded"])
    assert some_pass_mixes("zero3-sp1", lambda p: not p["rows"], lambda p: p["rows"])
    assert some_pass_mixes("zero3-sp2", lambda p: p["tokens"] and not p["labels"], lambda p: p["labels"])
    assert some_pass_mixes("zero3-sp2", lambda p: p["encoded"] > p["received"], lambda p: p["encoded"] < p["received"])


def test_the_job_packs_rows(passes):
    assert any(one["rows"] > 1 and one["received"] for rank in passes["zero3-sp2"] for one in rank)


@pytest.mark.parametrize("layout", ["fsdp-sp2", "zero3-sp4"])
def test_a_sequence_parallel_group_divides_tokens_and_pictures(passes, alone, layout):
    for work in ("tokens", "encoded"):
        by_rank = [sum(one[work] for one in rank) for rank in passes[layout]]
        assert sum(by_rank) == sum(one[work] for one in alone)
        assert sorted(by_rank)[-2] > 0


def test_sharded_ranks_store_their_share_of_the_weights(job, passes):
    whole = metrics(job.folder / "alone")[0]["local_params"]
    stored = {name: metrics(job.folder / f"{name}-sp2")[0]["local_params"] for name in (*STRATEGIES, "hybrid")}
    shares = {"ddp": 1, "zero1": 1, "zero2": 1, "fsdp": 1 / 4, "zero3": 1 / 4, "hybrid": 1 / 2}
    assert stored == {name: whole * share for name, share in shares.items()}
