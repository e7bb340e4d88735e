"""Two nodes over real NCCL, both on one GPU, against one rank. The same code runs on a CPU, as a slow test."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import qvltrain
from tests.support import ROOT, metrics
from tests.support.launch import as_its_own_node, free_port, launch, on_all_ranks
from tests.support.parallel import LORA, UnevenJob
from tests.support.research import EveryHook

SECONDS = 600
TWO_NODES = {
    "zero3-sp2": {"strategy": "zero3", "sequence": 2, "keep": "all"},  # with packing and channel losses: ms-swift#7204
    "fsdp-sp2": {"strategy": "fsdp", "sequence": 2, "keep": "all"},
}
# Streams, pinned memory and the compiler take paths on a GPU that no CPU test reaches.
TWO_NODES_ON_A_GPU = {
    "ddp": {"strategy": "ddp"},
    "zero2": {"strategy": "zero2", "keep": "none"},
    "zero1": {"strategy": "zero1", "keep": "all"},
    "fsdp-offload": {"strategy": "fsdp", "offload": "all", "keep": "none"},
    "zero3-offload": {"strategy": "zero3", "offload": "all", "keep": "none"},
    "zero2-offload": {"strategy": "zero2", "offload": "optimizer", "keep": "none"},
    "fsdp-offload-keep": {"strategy": "fsdp", "offload": "all", "keep": "all"},
    "zero3-offload-keep": {"strategy": "zero3", "offload": "optimizer", "keep": "all"},
    "zero2-offload-keep": {"strategy": "zero2", "offload": "optimizer", "keep": "all"},
}
MUON = {"optim": {"name": "muon", "lr": 1e-3, "eps": 1e-2, "schedule": "constant"}}
# The other values of model.compile, each with its strategy.
ONE_RANK = {
    f"{strategy}-compile-{value}": (strategy, value) for strategy in ("fsdp", "zero3") for value in (True, False)
}


def fit_every_hook(config):
    return qvltrain.fit(on_all_ranks(config), module=EveryHook)


class Runs:
    """All launches side by side."""

    def __init__(self, job, accelerator):
        self.job, self.accelerator = job, accelerator
        on_gpu = accelerator == "cuda"
        two_nodes = {name: self.config(name, layout) for name, layout in (TWO_NODES | TWO_NODES_ON_A_GPU).items()}
        two_nodes = two_nodes if on_gpu else {name: two_nodes[name] for name in TWO_NODES}
        muon = {name: self.config(name, {"strategy": name[5:]}) | MUON for name in ("muon-ddp", "muon-fsdp")}
        two_nodes |= muon | {
            name: (fit_every_hook, self.config(name, {"strategy": name[6:]})) for name in ("hooks-ddp", "hooks-fsdp")
        }
        one_rank = {name: self.config(name, {"strategy": s}, compile=value) for name, (s, value) in ONE_RANK.items()}
        script_config = job.folder / "script.json"
        script_config.write_text(json.dumps(self.config("script", {}, **LORA)))
        with ThreadPoolExecutor(4) as pool:
            self.two_nodes = pool.submit(launch, job.folder, 2, two_nodes, 2, SECONDS, as_its_own_node)
            self.one_rank = pool.submit(launch, job.folder, 1, one_rank, 1, SECONDS) if on_gpu else None
            port = free_port()
            self.scripts = [pool.submit(self.run_script, script_config, rank, port) for rank in range(2)]
            qvltrain.fit(self.config("alone", {}), ["data.workers=0"])
            qvltrain.fit(self.config("muon", {}) | MUON, ["data.workers=0"])
            qvltrain.fit(self.config("hooks", {}), ["data.workers=0"], module=EveryHook)
            qvltrain.fit(self.config("lora-alone", {}, **LORA), ["data.workers=0", "trainer.precision=16-mixed"])

    def config(self, name, parallel, **model):
        trainer = {"accelerator": self.accelerator, "devices": 1, "precision": "bf16-mixed"}
        parallel = parallel | {"timeout": 90 if self.accelerator == "cuda" else SECONDS}
        return self.job.config(name, model=model, parallel=parallel, trainer=trainer)

    def run_script(self, config, rank, port):
        # Lightning turns 16-mixed into bf16 on a CPU.
        precision = "16-mixed" if self.accelerator == "cuda" else "16-true"
        arguments = {"accelerator": self.accelerator, "devices": 1, "num_nodes": 2, "precision": precision}
        place = {"NODE_RANK": str(rank), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
        command = [sys.executable, ROOT / "tests/support/plain_script.py", config, json.dumps(arguments)]
        variables = os.environ | place | as_its_own_node(rank)
        return subprocess.run(command, env=variables, capture_output=True, text=True, timeout=SECONDS)


@pytest.fixture(
    scope="module", params=[pytest.param("cuda", marks=pytest.mark.gpu), pytest.param("cpu", marks=pytest.mark.slow)]
)
def runs(request, tmp_path_factory, untied_model):
    return Runs(UnevenJob(tmp_path_factory.mktemp("nodes"), untied_model), request.param)


@pytest.mark.parametrize("name", TWO_NODES)
def test_two_nodes_in_bf16_equal_one_rank(runs, name):
    assert [result.steps for result in runs.two_nodes.result()[name]] == [3, 3]
    runs.job.assert_same_16_bit_run(name, "alone")


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_research_hooks_on_two_nodes(runs, strategy):
    runs.two_nodes.result()[f"hooks-{strategy}"]
    runs.job.assert_same_16_bit_run(f"hooks-{strategy}", "hooks")


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_muon_on_two_nodes(runs, strategy):
    """By its losses: orthogonalising raises the gradient's smallest directions, in which bf16's noise lies."""
    runs.two_nodes.result()[f"muon-{strategy}"]
    ours, alone = (metrics(runs.job.folder / name) for name in (f"muon-{strategy}", "muon"))
    assert [line["loss"] for line in ours] == pytest.approx([line["loss"] for line in alone], rel=5e-3)
    assert ours[-1]["val/loss"] == pytest.approx(alone[-1]["val/loss"], rel=5e-3)


def test_two_rank_lora_in_fp16_from_a_plain_script(runs):
    """ms-swift#1882"""
    for rank, script in enumerate(runs.scripts):
        assert script.result().returncode == 0, script.result().stderr
        assert f"rank {rank} of 2 trained with ddp in torch.float16" in script.result().stdout
    runs.job.assert_same_16_bit_run("script", "lora-alone")


@pytest.mark.parametrize("name", TWO_NODES_ON_A_GPU | ONE_RANK)
def test_other_layouts_on_a_gpu(runs, name):
    if runs.accelerator != "cuda":
        pytest.skip("tests/parallel/test_engines.py has these on a CPU")
    assert (runs.two_nodes if name in TWO_NODES_ON_A_GPU else runs.one_rank).result()[name][0].steps == 3
    runs.job.assert_same_16_bit_run(name, "alone")
