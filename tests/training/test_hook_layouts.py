"""Research code on several ranks equals one process, and resumes at another layout; or it is refused by name."""

import lightning as L
import pytest

import qvltrain
from qvltrain import UserError
from tests.support import metrics, research
from tests.support.launch import launch, on_all_ranks
from tests.support.parallel import UnevenJob

LAYOUTS = {
    "ddp": {"strategy": "ddp"},
    "fsdp": {"strategy": "fsdp"},
    "fsdp-sp2": {"strategy": "fsdp", "sequence": 2, "keep": "all"},
    "fsdp-groups": {"strategy": "fsdp", "shard_devices": 2},
}
NO_VALIDATION = {"val": []}  # A stop would add one.
MUON = {"name": "muon", "lr": 1e-3, "eps": 1e-4}
REFUSED = {
    "configure_optimizers: SGD": (research.OwnOptimizer, {"strategy": "zero2"}, {}),
    "EveryHook.extra_loss": (research.EveryHook, {"strategy": "fsdp", "offload": "all"}, {}),
    "optim.name: muon": (None, {"strategy": "zero3"}, MUON),
}


def fit(config, module, stop_after=None):
    qvltrain.fit(on_all_ranks(config), module=module, callbacks=[StopAfter(stop_after)])


class StopAfter(L.Callback):
    def __init__(self, after):
        self.after = after

    def on_train_batch_end(self, trainer, module, *_):
        trainer.should_stop |= module.step == self.after


@pytest.fixture(scope="module")
def job(tmp_path_factory, tiny_model):
    job = UnevenJob(tmp_path_factory.mktemp("hooks"), tiny_model)
    qvltrain.fit(job.config("hooks"), module=research.EveryHook)
    qvltrain.fit(job.config("whole", data=NO_VALIDATION), module=research.EveryHook)
    qvltrain.fit(job.config("hidden"), module=research.HiddenLoss)
    qvltrain.fit(job.config("muon", optim=MUON))
    qvltrain.fit(job.config("handed", data=NO_VALIDATION), module=research.EveryHook, callbacks=[StopAfter(1)])
    cases = {
        f"hooks-{name}": (fit, job.config(f"hooks-{name}", parallel=layout), research.EveryHook)
        for name, layout in LAYOUTS.items()
    }
    cases |= {
        f"muon-{name}": (fit, job.config(f"muon-{name}", parallel=LAYOUTS[name], optim=MUON), None) for name in LAYOUTS
    }
    cases["hidden-zero3"] = (
        fit,
        job.config("hidden-zero3", parallel={"strategy": "zero3", "sequence": 2}),
        research.HiddenLoss,
    )
    cases["handed"] = (fit, job.config("handed", data=NO_VALIDATION, parallel=LAYOUTS["fsdp"]), research.EveryHook, 2)
    for name, (module, parallel, optim) in REFUSED.items():
        cases[name] = (fit, job.config("refused", parallel=parallel, optim=optim), module)
    job.results = launch(job.folder, 4, cases)
    return job


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_hook(job, layout):
    job.results[f"hooks-{layout}"]
    job.assert_same_run(f"hooks-{layout}", "hooks")


def test_hidden_loss_under_zero(job):
    job.results["hidden-zero3"]
    job.assert_same_run("hidden-zero3", "hidden")


def test_an_optimisers_state_passes_from_one_process_to_four_shards_and_back(job):
    job.results["handed"]
    assert len(metrics(job.folder / "handed")) == 2
    qvltrain.fit(job.config("handed", data=NO_VALIDATION), module=research.EveryHook)
    job.assert_same_run("handed", "whole")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_muon(job, layout):
    """Within the rounding of its orthogonalisation, which runs in bf16."""
    job.results[f"muon-{layout}"]
    job.assert_same_16_bit_run(f"muon-{layout}", "muon")


@pytest.mark.parametrize("name", REFUSED)
def test_what_a_layout_cannot_do_is_refused(job, name):
    with pytest.raises(UserError, match=f"^{name} does not work under parallel.strategy"):
        job.results[name]
