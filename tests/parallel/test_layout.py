"""The choice of a layout and the settings that are refused, all before a device is used."""

import json

import lightning as L
import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, ModelParallelStrategy

import qvltrain
from qvltrain import SequenceParallelStrategy, UserError
from qvltrain.demo.tiny_model import write_model_description
from qvltrain.models.blueprint import Blueprint
from qvltrain.parallel.engines.zero_settings import zero_settings
from qvltrain.parallel.layout import engine_for, plan_layout
from qvltrain.parallel.mesh import Mesh
from qvltrain.parallel.sizing import Layout, run_memory, state_memory
from qvltrain.training.strategy import strategy_for
from tests.support import ROOT, make_config, metrics

GIB = 2**30
NF4 = ["model.quantize=nf4", "model.lora.rank=4"]


@pytest.fixture(scope="module")
def model_8b(tmp_path_factory):
    """The published dimensions, without weights."""
    folder = tmp_path_factory.mktemp("8b")
    text = {"vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36}
    text |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "tie_word_embeddings": False}
    vision = {"hidden_size": 1152, "intermediate_size": 4304, "depth": 27, "num_heads": 16}
    write_model_description(folder, text, vision | {"deepstack_visual_indexes": [8, 16, 24]})
    return folder


def described(model, *overrides):
    config = qvltrain.load_config({"model": {"path": str(model)}, "data": {"train": ["rows.jsonl"]}}, overrides)
    return config, Blueprint(config.model)


@pytest.mark.parametrize(
    ("overrides", "devices", "gib", "expected"),
    [
        (["model.lora.rank=16", "batch.micro_tokens=8192"], 8, 80, Layout("ddp", 8, 1)),
        (["model.lora.rank=16"], 8, 24, Layout("fsdp", 8, 8)),
        ([], 1, 80, Layout("ddp", 1, 1)),
        ([], 8, 80, Layout("fsdp", 8, 8)),
        (["batch.micro_tokens=8192"], 16, 80, Layout("fsdp", 16, 8)),
        (["batch.micro_tokens=8192"], 16, 40, Layout("fsdp", 16, 16)),
        (["parallel.offload=all"], 1, 80, Layout("fsdp", 1, 1, "all")),
        (["parallel.offload=optimizer", "batch.micro_tokens=8192"], 8, 80, Layout("zero2", 8, 8, "optimizer")),
        (["parallel.offload=optimizer"], 8, 24, Layout("zero3", 8, 8, "optimizer")),
    ],
)
def test_auto_shards_no_more_than_memory_demands(model_8b, overrides, devices, gib, expected):
    assert plan_layout(*described(model_8b, *overrides), devices, min(devices, 8), 2, gib * GIB)[0] == expected


def test_8b_in_nf4_takes_under_7_gib(model_8b):
    memory = state_memory(described(model_8b, *NF4)[1], None, 2, Layout("ddp", 1, 1))
    # The decoder's projections at 4.127 bits; the embedding, the head, the tower and the adapter at 16.
    projections = 36 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 12288)
    rest = described(model_8b, *NF4)[1].counts().total() - projections
    assert memory.resident + memory.host == pytest.approx(projections * 4.127 / 8 + 2 * rest, rel=1e-4)
    assert memory.host == 2 * 151936 * 4096  # the embedding
    assert memory.resident < 7 * GIB
    assert memory.transient == 4096 * 12288 * (2 + 4 / 64)


def test_auto_says_what_ddp_would_have_needed(model_8b):
    config, blueprint = described(model_8b)
    trained, total = blueprint.counts(trained_only=True).total(), blueprint.counts().total()
    why = plan_layout(config, blueprint, 8, 8, 2, 80 * GIB)[1]
    assert f"ddp would hold {(2 * total + 16 * trained) / GIB:.1f} GiB" in why


def test_the_shipped_two_node_config_has_room(model_8b):
    config = qvltrain.load_config(ROOT / "configs" / "sft-8b-2x8-zero3.yaml", [f"model.path={model_8b}"])
    blueprint = Blueprint(config.model)
    assert isinstance(strategy_for(config, blueprint), DeepSpeedStrategy)
    assert run_memory(config, blueprint, 2, plan_layout(config, blueprint, 16, 8, 2, 80 * GIB)[0]).device < 30 * GIB


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("strategy", "overrides"), [("ddp", []), ("fsdp", []), ("zero2", []), ("zero3", []), ("ddp", NF4), ("fsdp", NF4)]
)
def test_predicted_state_is_what_an_engine_allocates(tiny_model, strategy, overrides, dtype):
    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    config, blueprint = described(tiny_model, *overrides)
    layout = Layout(strategy, 1, 1)
    engine = engine_for(layout, config, blueprint, Mesh.create(), torch.device("cpu"), dtype)
    engine.setup(blueprint, blueprint.read, config.optim)
    storages = [tensor.untyped_storage() for tensor in (*engine.weight_memory(), *engine.optimizer_memory())]
    allocated = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
    predicted = state_memory(blueprint, config.optim, dtype.itemsize, layout)
    # ZeRO-3's bucket is the one thing predicted and not listed here.
    assert allocated == pytest.approx(predicted.resident, rel=0.06)
    # Only a GPU run asks for this, to size its recomputation as `plan` does.
    assert engine.transient_bytes() == predicted.transient


@pytest.mark.parametrize(
    ("sharding", "family"),
    [("auto", DDPStrategy), ("ddp", DDPStrategy), ("fsdp", ModelParallelStrategy), ("zero3", DeepSpeedStrategy)],
)
def test_the_strategy_is_of_its_engines_family(sharding, family):
    strategy = SequenceParallelStrategy(sharding=sharding, sequence=2)
    assert isinstance(strategy, family) and isinstance(strategy, SequenceParallelStrategy)
    assert L.Trainer(strategy=strategy, accelerator="cpu", devices=2, logger=False).world_size == 2


@pytest.mark.parametrize("arguments", [{"sharding": "zero4"}, {"sequence": 0}, {"sequence": "2"}])
def test_the_strategy_checks_its_arguments(arguments):
    with pytest.raises(UserError, match=f"^{next(iter(arguments))}: expected"):
        SequenceParallelStrategy(**arguments)


def plain_fit(config, **arguments):
    trainer = L.Trainer(accelerator="cpu", max_steps=1, logger=False, enable_progress_bar=False, **arguments)
    module = qvltrain.SFTModule(config)
    trainer.fit(module, qvltrain.DataModule(config))
    return module


def test_a_plain_trainer_follows_the_parallel_section(tiny_model, sft_rows, tmp_path):
    config = make_config(tiny_model, sft_rows, tmp_path, trainer={"max_steps": 1}, resume="never")
    with pytest.raises(UserError, match=r"parallel\.sequence: 2 does not divide the number of devices, 1"):
        plain_fit(config | {"parallel": {"sequence": 2}})
    assert plain_fit(config | {"parallel": {"strategy": "fsdp"}}).engine.name == "fsdp"
    config |= {"output_dir": str(tmp_path / "overridden"), "parallel": {"strategy": "fsdp"}}
    assert plain_fit(config, strategy=SequenceParallelStrategy("zero2")).engine.name == "zero2"
    assert len(metrics(tmp_path / "overridden")) == 1
    assert "strategy: zero2" in (tmp_path / "overridden" / "config.yaml").read_text()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("trainer.devices=3 parallel.sequence=2", "parallel.sequence: 2 does not divide the number of devices, 3"),
        ("trainer.devices=3 parallel.sequence=3", "parallel.sequence: 3 does not divide the model's 4 query heads"),
        ("trainer.devices=4 parallel.shard_devices=3", "parallel.shard_devices: 3 does not divide"),
        ("parallel.strategy=zero3 parallel.shard_devices=1", "parallel.shard_devices: only fsdp"),
        ("parallel.strategy=zero2 parallel.offload=all", "parallel.offload: all works with fsdp, zero3"),
        ("parallel.strategy=ddp parallel.offload=optimizer", "parallel.offload: optimizer works with zero1"),
        ("parallel.strategy=fsdp parallel.deepspeed=ds.json", "parallel.deepspeed: it has no use"),
        ("parallel.deepspeed=missing.json", "parallel.deepspeed: missing.json: No such file"),
    ],
)
def test_impossible_settings_are_refused(tiny_model, overrides, message):
    with pytest.raises(UserError, match=message):
        strategy_for(*described(tiny_model, "trainer.accelerator=cpu", *overrides.split()))


def settings_with(model, folder, user, *overrides):
    path = folder / "ds.json"
    path.write_text(user if isinstance(user, str) else json.dumps({"zero_optimization": {"stage": 2}} | user))
    config, blueprint = described(model, f"parallel.deepspeed={path}", *overrides)
    layout = plan_layout(config, blueprint, 2, 2, 2, GIB)[0]
    return layout, zero_settings(config, blueprint, layout, torch.bfloat16)


def test_a_users_json_is_laid_over_ours(tiny_model, tmp_path):
    zero = {"stage": 3, "offload_param": {"device": "cpu", "pin_memory": False}, "sub_group_size": 7}
    user = {
        "zero_optimization": zero | {"reduce_bucket_size": "auto"},
        "gradient_clipping": 1,
        "bf16": {"enabled": True},
    }
    layout, settings = settings_with(tiny_model, tmp_path, user)
    assert layout == Layout("zero3", 2, 2, "all")
    assert settings["zero_optimization"].items() >= zero.items()
    assert settings["zero_optimization"]["offload_optimizer"]["device"] == "cpu"
    assert settings["zero_optimization"]["reduce_bucket_size"] > 0


@pytest.mark.parametrize(
    ("user", "message"),
    [
        ("{", "is not JSON"),
        ("[]", "must hold a JSON object"),
        ({"zero_optimization": True}, "zero_optimization in .* must be a JSON object"),
        ({"zero_optimization": {"stage": 0}}, "stage in .* must be 1, 2 or 3"),
        ({"zero_optimization": {"stage": 1}}, "conflicts with parallel.strategy: zero2"),
        ({"zero_optimization": {"offload_optimizer": {"device": "nvme"}}}, "offload_optimizer in .* to the CPU"),
        ({"zero_optimization": {"offload_param": {"device": "cpu"}}}, "must be 3 to offload the weights"),
        ({"zero_optimization": {"zero_quantized_gradients": True}}, "zero_quantized_gradients in .* not supported"),
        ({"zero_optimisation": {}}, "Did you mean zero_optimization"),
        ({"train_batch_size": 8}, "train_batch_size in .* is decided by batch.rows"),
        ({"optimizer": {"type": "AdamW", "params": {"lr": 0.1}}}, "optimizer in .* is decided by optim"),
        ({"optimizer": {"type": "Lamb"}}, "optimizer in .* is decided by optim"),
        ({"gradient_clipping": 0.3}, "conflicts with optim.clip: 1.0"),
        ({"fp16": {"enabled": True}}, "fp16.enabled in .* is decided by trainer.precision"),
        ({"bf16": {"bf16_optimizer_states": True}}, "bf16.bf16_optimizer_states in"),
    ],
)
def test_a_json_that_conflicts_is_refused(tiny_model, tmp_path, user, message):
    with pytest.raises(UserError, match=f"^parallel.deepspeed: .*{message}"):
        settings_with(tiny_model, tmp_path, user, "parallel.strategy=zero2")


def test_a_key_that_deepspeed_does_not_know_is_the_users_error(tiny_model, sft_rows, tmp_path):
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": {"stage": 2, "overlap_com": True}}))
    with pytest.raises(UserError, match=r"parallel\.deepspeed: .*overlap_com"):
        qvltrain.fit(make_config(tiny_model, sft_rows, tmp_path / "run", parallel={"deepspeed": tmp_path / "ds.json"}))
