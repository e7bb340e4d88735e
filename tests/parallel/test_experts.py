"""A mixture of experts on four ranks gives the numbers of one process, with and without expert parallelism."""

import shutil

import pytest

import qvltrain
from tests.support import assert_close_tensors, metrics, weights
from tests.support.grpo import grpo_config
from tests.support.launch import launch, on_all_ranks
from tests.support.mixtures import write_mixture
from tests.support.parallel import LORA, UnevenJob

pytestmark = pytest.mark.slow

MODELS = {
    "full": {},
    "lora": LORA | {"full": ["mlp.gate"]},
    "nf4": LORA | {"quantize": "nf4"},
    "two experts": {},  # Of four ranks, two then hold nothing of them.
}
CASES = {
    "ddp": ("full", {"strategy": "ddp", "sequence": 2}),
    "fsdp": ("full", {"strategy": "fsdp"}),
    "zero2": ("full", {"strategy": "zero2"}),
    "zero3": ("full", {"strategy": "zero3"}),
    "ep4": ("full", {"expert": 4}),
    "ep2-sp4": ("full", {"expert": 2, "sequence": 4, "keep": "all"}),
    "ep2-hybrid": ("full", {"expert": 2, "shard_devices": 2, "keep": "gradients"}),
    "ep2-lora": ("lora", {"expert": 2, "sequence": 2}),
    "ep2-empty": ("two experts", {"expert": 2}),
    "fsdp-nf4": ("nf4", {"strategy": "fsdp", "keep": "weights"}),
}


class Cramped(qvltrain.SFTModule):
    """The larger passes recompute everything and the smallest nothing, so ranks would choose differently."""

    def on_train_start(self):
        chooser = self.runtime.recompute
        chooser.budget = chooser.footprint.peak(self.runtime.placement.largest_pass, chooser.footprint.ladder[-1])


def fit_cramped(config):
    qvltrain.fit(on_all_ranks(config), module=Cramped)


@pytest.fixture(scope="module")
def jobs(tmp_path_factory, untied_model):
    def job(**settings):
        model = write_mixture(tmp_path_factory.mktemp("mixture"), untied_model, mlp_only_layers=[1], **settings)
        return UnevenJob(tmp_path_factory.mktemp("experts"), model)

    return dict.fromkeys(MODELS, job()) | {"two experts": job(num_experts=2, num_experts_per_tok=2)}


@pytest.fixture(scope="module")
def runs(jobs, sft_rows):
    def configure(kind, name, parallel):
        saves = {"every_n_steps": 1, "keep": 3}
        return jobs[kind].config(name, model=MODELS[kind] | {"router_loss": 0.1}, parallel=parallel, checkpoint=saves)

    def grpo(name, parallel):
        model = {"router_loss": 0.1, "adapter": str(job.folder / "lora" / "final")}
        settings = {"beta": 0.1, "reference": "start"}
        return grpo_config(job.model, sft_rows, job.folder / name, settings, model=model, parallel=parallel)

    job = jobs["full"]
    for kind in MODELS:
        qvltrain.fit(configure(kind, kind, {}))
    qvltrain.fit(grpo("grpo", {}))
    cases = {name: configure(kind, name, parallel) for name, (kind, parallel) in CASES.items()}
    cases["ep2-grpo"] = grpo("ep2-grpo", {"expert": 2})
    cases["cramped"] = fit_cramped, configure("full", "cramped", {"expert": 4})
    copy_first_step(job, "full", "onto-ep2")
    cases["onto-ep2"] = configure("full", "onto-ep2", {"expert": 2})
    results = launch(job.folder, 4, cases, nodes=2, timeout=400)
    for name, kind in (("ep4", "full"), ("ep2-empty", "two experts")):
        results[name]
        copy_first_step(jobs[kind], name, f"from-{name}")
        qvltrain.fit(configure(kind, f"from-{name}", {}))
    return results


def copy_first_step(job, run, name):
    shutil.copytree(job.folder / run, job.folder / name, ignore=shutil.ignore_patterns("final", "step*[23]"))


@pytest.mark.parametrize("case", CASES)
def test_run_equals_one_process(jobs, runs, case):
    runs[case]
    kind = CASES[case][0]
    jobs[kind].assert_same_run(case, kind)
    for line, expected in zip(metrics(jobs[kind].folder / case), metrics(jobs[kind].folder / kind)):
        assert line["experts/max_load"] == pytest.approx(expected["experts/max_load"])


def test_ranks_agree_on_what_to_recompute(jobs, runs):
    runs["cramped"]
    jobs["full"].assert_same_run("cramped", "full")


@pytest.mark.parametrize(
    ("run", "kind"), [("onto-ep2", "full"), ("from-ep4", "full"), ("from-ep2-empty", "two experts")]
)
def test_a_run_resumes_at_another_layout(jobs, runs, run, kind):
    runs["onto-ep2"]
    jobs[kind].assert_same_run(run, kind)


def test_grpo_equals_one_process(jobs, runs):
    runs["ep2-grpo"]
    ours, alone = jobs["full"].folder / "ep2-grpo", jobs["full"].folder / "grpo"
    for line, expected in zip(metrics(ours), metrics(alone), strict=True):
        keys = ("loss", "grad_norm", "reward", "router_loss")
        assert [line[key] for key in keys] == pytest.approx([expected[key] for key in keys], rel=1e-4)
        assert line["rollout/logprob_gap"] < 1e-4
        assert line["kl"] == pytest.approx(expected["kl"], rel=1e-2, abs=1e-9)
    assert_close_tensors(weights(ours / "final"), weights(alone / "final"), 1e-5)
