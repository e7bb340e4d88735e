"""The trials that compile a run's kernels ahead of its first step."""

import gc

import pytest
import torch

import qvltrain
from qvltrain.demo.tiny_model import write_tiny_model
from qvltrain.models.blueprint import Blueprint
from qvltrain.models.layers.sublayer import Sublayer
from qvltrain.runtime import warm_up
from qvltrain_kernels import pointwise
from qvltrain_kernels.dispatch import is_hopper
from tests.support import make_config, metrics, qwen2_5_vl
from tests.support.mixtures import write_mixture
from tests.support.qwen3_5 import MIXTURE, describe_qwen3_5

FUSED_DELTA_NET = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_value_head_dim": 128}
MODELS = {
    "dense": lambda folder, dense: dense,
    "mixture": write_mixture,
    "hybrid": lambda folder, _: describe_qwen3_5(folder, FUSED_DELTA_NET | MIXTURE),
    "windows": lambda folder, _: qwen2_5_vl.write_model(folder),
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", MODELS)
def test_every_kind_of_sublayer_runs_forward_and_backward(tiny_model, tmp_path, monkeypatch, name, device):
    model = MODELS[name](tmp_path / "model", tiny_model)
    config, tried = qvltrain.load_config(make_config(model, "rows", tmp_path, trainer={"accelerator": device})), []
    with_zeros = warm_up._with_zeros
    monkeypatch.setattr(warm_up, "_with_zeros", lambda *a: tried.append(part := with_zeros(*a)) or part)
    if device == "cuda":
        config.trainer.precision = "bf16-mixed"
        with warm_up.warming_up(config):
            pass
    else:
        monkeypatch.setattr(pointwise, "fused", pointwise.Pointwise)
        for trial in warm_up.trials_for(config, torch.device("cpu"), torch.float32):
            trial()
    blocks = Blueprint(config.model).skeleton.blocks()
    assert set(map(type, tried)) == {type(part) for block in blocks for part in block.parts()}
    assert sum(isinstance(part, Sublayer) for part in tried) >= 4
    assert all(value.grad is not None for part in tried for value in part.parameters())


@pytest.mark.gpu
def test_the_first_step_compiles_none_of_the_slow_kernels(sft_rows, tmp_path, monkeypatch):
    # Sizes that no other test has compiled for.
    text = {"num_attention_heads": 6, "num_key_value_heads": 3, "intermediate_size": 384}
    model = write_tiny_model(tmp_path / "model", text)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    settings = {"accelerator": "cuda", "devices": 1, "precision": "bf16-mixed"}
    config = qvltrain.load_config(make_config(model, sft_rows, tmp_path / "run", trainer=settings))
    gc.collect()
    blocks = torch.cuda.memory_stats().get("allocation.small_pool.current", 0)
    with warm_up.warming_up(config):
        pass
    assert torch.cuda.memory_stats()["allocation.small_pool.current"] <= blocks + 8  # cuBLAS keeps its workspaces.
    ahead = set(tmp_path.glob("triton/*/*.cubin"))
    qvltrain.fit(config)
    late = set(tmp_path.glob("triton/*/*.cubin")) - ahead
    slow = {"_rotate", "_rotate_normed_backward", "_swiglu", "_swiglu_backward"}
    slow |= {"_forward", "_query_gradient", "_key_value_gradients"} if is_hopper(torch.device("cuda")) else set()
    assert slow <= {path.stem for path in ahead} and slow.isdisjoint(path.stem for path in late)
    assert not any("skipped" in line for line in metrics(tmp_path / "run"))
