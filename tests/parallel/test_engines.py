"""What each engine must do beyond plain training, on three ranks where that makes the pieces uneven."""

import json
import math
import os

import pytest
import torch

import qvltrain
from qvltrain.models.lora import adapter_disabled
from qvltrain.parallel.engines.engine import WEIGHT
from tests.support import metrics, relative_error
from tests.support.launch import launch, on_all_ranks
from tests.support.parallel import LORA, STRATEGIES, UnevenJob

ADAMW = {"name": "adamw", "lr": 1e-3, "clip": 0.5, "weight_decay": 0.1, "eps": 1e-4, "vision_lr": 3e-4}
VARIANTS = {
    "lora": {"model": {**LORA, "freeze": ["vision", "aligner"], "recompute": "full"}},
    "adamw": {"model": {"recompute": "cheap"}, "optim": ADAMW},
    "lora-everywhere": {"model": {**LORA, "recompute": "mlp"}},
    "frozen-tower": {"model": {"freeze": ["vision", "aligner"]}},
    "aligner-only": {"model": {"freeze": ["vision", "language"]}},
    "bf16": {"trainer": {"precision": "bf16-mixed"}},
    "fp16": {"trainer": {"precision": "16-mixed"}},
}
OFFLOADS = [("fsdp", "all"), ("zero1", "optimizer"), ("zero2", "optimizer"), ("zero3", "optimizer"), ("zero3", "all")]
KEPT = {
    "fsdp-keep": {"strategy": "fsdp", "keep": "all"},
    "zero3-keep": {"strategy": "zero3", "keep": "all", "offload": "optimizer"},
}
# The shape of the files that ms-swift and transformers ship.
USER_JSON = {
    "fp16": {"enabled": "auto", "loss_scale": 0, "loss_scale_window": 1000, "hysteresis": 2, "min_loss_scale": 1},
    "bf16": {"enabled": "auto"},
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": "auto", "eps": "auto", "weight_decay": "auto"}},
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
    "steps_per_print": 2000,
}
USER_ZERO = {
    "zero2": {"stage": 2, "reduce_bucket_size": 5e3, "round_robin_gradients": True, "overlap_comm": False},
    "zero3": {
        "stage": 3,
        "offload_optimizer": {"device": "cpu", "pin_memory": True},
        "offload_param": {"device": "none"},
        "reduce_bucket_size": "auto",
        "stage3_param_persistence_threshold": 0,
        "stage3_max_live_parameters": 1e9,
        "stage3_max_reuse_distance": 1e9,
    },
}


def logits(run, batch):
    return run(batch, lambda hidden, head: hidden @ head.t())


class Demanding(qvltrain.SFTModule):
    """Uses its engine as the embedding and GRPO tasks do, none of which may change the training."""

    def setup_task(self, training):
        super().setup_task(training)
        self.reference = self.runtime.reference().engine
        self.gaps = {"reference": [], "unsharded": [], "adapter off": []}

    def backward_pass(self, share, last):
        super().backward_pass(share, last)
        if not torch.is_grad_enabled():
            return
        with torch.no_grad():
            ours, reference = logits(self.engine.forward, self.batch), logits(self.reference.forward, self.batch)
            self.gaps["reference"].append(relative_error(ours, reference))
            if last:
                with self.engine.unsharded() as model:
                    self.gaps["unsharded"].append(relative_error(logits(model, self.batch), ours))
                with adapter_disabled(self.engine.model), self.engine.unsharded() as model:
                    self.gaps["adapter off"].append(relative_error(logits(model, self.batch), reference))

    def forward_pass(self, batch, head):
        self.batch = batch
        return super().forward_pass(batch, head)

    def on_fit_end(self):
        Demanding.found = self.gaps, self.reference.local_parameters(), self.engine.local_parameters()


class UnlikeRecomputation(qvltrain.SFTModule):
    def forward_pass(self, batch, head):
        self.runtime.recompute.setting = ("none", "mlp", "offload")[self.mesh.rank]
        return super().forward_pass(batch, head)


class Spoiled(qvltrain.SFTModule):
    """The last rank's gradient is NaN in the first step, and its loss in the second."""

    def backward_pass(self, share, last):
        spoil = self.step == 0 and self.mesh.rank == self.mesh.size - 1
        super().backward_pass(share * (math.nan if spoil else 1.0), last)

    def run_step(self, step, tally):
        super().run_step(step, tally)
        if self.step == 1 and self.mesh.rank == self.mesh.size - 1:
            tally.add("loss", math.nan, 0)


class Overflowing(qvltrain.SFTModule):
    def on_fit_start(self):
        self.run.updater.loss_scale.value = 2.0**19


class Masters(qvltrain.SFTModule):
    def on_fit_start(self):
        read = self.blueprint.read
        Masters.found = all(
            torch.equal(shard.tensors[WEIGHT], read(shard.name, shard.start, shard.start + len(shard.tensors[WEIGHT])))
            for shard in self.engine.shards()
        ) and all(
            torch.equal(value.flatten(), read(name, 0, value.numel()).to(self.engine.dtype))
            for name, value in list(self.engine.full_weights())
        )


def fit_with(module, config):
    qvltrain.fit(on_all_ranks(config), module=module)
    return getattr(module, "found", None)


@pytest.fixture(scope="module")
def job(tmp_path_factory, tiny_model):
    return UnevenJob(tmp_path_factory.mktemp("engines"), tiny_model)


def alone(job, variant):
    """The name of the run in one process, made on first use."""
    name = f"alone-{variant}"
    if not (job.folder / name).exists():
        qvltrain.fit(job.config(name, **VARIANTS.get(variant, {})))
    return name


def case(job, name, variant, module=qvltrain.SFTModule, **parallel):
    return {name: (fit_with, module, job.config(name, parallel=parallel, **VARIANTS.get(variant, {})))}


@pytest.fixture(scope="module")
def quick(job):
    cases = {}
    for name in STRATEGIES:
        cases |= case(job, f"{name}-lora", "lora", Demanding, strategy=name)
    for name, parallel in KEPT.items():
        cases |= case(job, f"{name}-lora", "lora", Demanding, **parallel)
    for name in ("fsdp", "zero2", "zero3"):
        cases |= case(job, f"{name}-bf16", "bf16", Masters, strategy=name, keep="gradients")
    for name, offload in (OFFLOADS[0], OFFLOADS[2]):
        cases |= case(job, f"{name}-{offload}", "adamw", strategy=name, offload=offload, keep="all")
    return launch(job.folder, 3, cases | user_json_case(job, "zero3"))


def user_json_case(job, stage):
    path = job.folder / f"{stage}.json"
    path.write_text(json.dumps(USER_JSON | {"zero_optimization": USER_ZERO[stage]}))
    return case(job, f"{stage}-json", "adamw", deepspeed=str(path))


@pytest.mark.parametrize("strategy", [*STRATEGIES, *KEPT])
def test_lora_with_a_reference_model_and_passes_without_gradient(job, quick, strategy):
    results = quick[f"{strategy}-lora"]
    job.assert_same_run(f"{strategy}-lora", alone(job, "lora"))
    for gaps, stored_by_reference, stored in results:
        assert gaps["reference"][0] == 0 and gaps["reference"][-1] > 1e-4
        assert gaps["unsharded"] == gaps["adapter off"] == [0, 0, 0]
        assert stored_by_reference == stored


@pytest.mark.parametrize("strategy", ["fsdp", "zero2", "zero3"])
def test_bf16_starts_from_unrounded_masters(job, quick, strategy):
    assert quick[f"{strategy}-bf16"] == [True] * 3
    job.assert_same_16_bit_run(f"{strategy}-bf16", alone(job, "plain"))


@pytest.mark.parametrize("name", ["fsdp-all", "zero2-optimizer", "zero3-json"])
def test_clipped_adamw_with_offload(job, quick, name):
    assert quick[name]
    job.assert_same_run(name, alone(job, "adamw"))
    assert min(line["grad_norm"] for line in metrics(job.folder / name)) > ADAMW["clip"]


def test_the_users_json_decides_stage_and_offload(quick):
    assert "Parallel: zero3 on 3 devices, optimiser on the host" in quick.log()


@pytest.mark.parametrize("strategy", ["fsdp", "zero1", "zero3"])
def test_one_rank_needs_no_launcher_and_leaves_the_environment_alone(job, strategy, monkeypatch):
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    qvltrain.fit(job.config(f"{strategy}-one", parallel={"strategy": strategy}, **VARIANTS["adamw"]))
    job.assert_same_run(f"{strategy}-one", alone(job, "adamw"))
    assert "LOCAL_RANK" not in os.environ
    assert torch.nn.functional.linear is torch._C._nn.linear


FROZEN = ["lora-everywhere", "frozen-tower", "aligner-only"]


@pytest.fixture(scope="module")
def thorough(job):
    cases = user_json_case(job, "zero2") | case(job, "unlike", "plain", UnlikeRecomputation, strategy="zero2")
    for name in STRATEGIES:
        for variant in FROZEN:
            cases |= case(job, f"{name}-{variant}", variant, strategy=name)
    for name, offload in OFFLOADS:
        cases |= case(job, f"{name}-{offload}-bf16", "bf16", Masters, strategy=name, offload=offload)
        if offload == "all":
            cases |= case(job, f"{name}-{offload}-lora", "lora", strategy=name, offload=offload)
    for name in ("ddp", "zero1"):
        cases |= case(job, f"{name}-none-bf16", "bf16", Masters, strategy=name)
    return launch(job.folder, 3, cases)


@pytest.fixture(scope="module")
def faulty(job):
    cases = {}
    for name in STRATEGIES:
        cases |= case(job, f"{name}-fp16", "fp16", Overflowing, strategy=name)
        cases |= case(job, f"{name}-spoiled", "adamw", Spoiled, strategy=name)
    kept = {"strategy": "zero2", "offload": "optimizer", "keep": "all"}
    cases |= case(job, "kept-fp16", "fp16", Overflowing, **kept) | case(job, "kept-spoiled", "adamw", Spoiled, **kept)
    return launch(job.folder, 2, cases)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("variant", FROZEN)
def test_variant_equals_one_process(job, thorough, strategy, variant):
    assert thorough[f"{strategy}-{variant}"]
    job.assert_same_run(f"{strategy}-{variant}", alone(job, variant))


@pytest.mark.slow
@pytest.mark.parametrize("strategy", [*STRATEGIES, "kept"])
class TestFaults:
    def test_fp16_backs_off_from_overflow_and_loses_no_step(self, job, faulty, strategy):
        name = f"{strategy}-fp16"
        assert faulty[name]
        job.assert_same_16_bit_run(name, alone(job, "plain"))
        manifest = json.loads((job.folder / name / "checkpoints" / "step-3" / "manifest.json").read_text())
        assert manifest["state"]["updates"] == 3 and 1 < manifest["state"]["loss_scale"][0] < 2**19

    def test_nan_on_one_rank_skips_the_step_and_leaves_no_trace(self, job, faulty, strategy):
        assert faulty[f"{strategy}-spoiled"]
        assert [line.get("skipped") for line in metrics(job.folder / f"{strategy}-spoiled")] == [1, 1, None]
        if not (job.folder / "spoiled").exists():
            qvltrain.fit(job.config("spoiled", **VARIANTS["adamw"]), module=Spoiled)
        job.assert_same_run(f"{strategy}-spoiled", "spoiled")


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["fsdp", "zero3"])
def test_lora_with_frozen_weights_offloaded(job, thorough, strategy):
    assert thorough[f"{strategy}-all-lora"]
    job.assert_same_run(f"{strategy}-all-lora", alone(job, "lora"))


@pytest.mark.slow
@pytest.mark.parametrize(("strategy", "offload"), [*OFFLOADS, ("ddp", "none"), ("zero1", "none")])
def test_bf16_under_every_offload(job, thorough, strategy, offload):
    assert thorough[f"{strategy}-{offload}-bf16"] == [True] * 3
    job.assert_same_16_bit_run(f"{strategy}-{offload}-bf16", alone(job, "plain"))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "variant"), [("zero2-json", "adamw"), ("unlike", "plain")])
def test_zero2_buckets_hold_the_same_weights_on_every_rank(job, thorough, name, variant):
    assert thorough[name]
    job.assert_same_run(name, alone(job, variant))
