"""Weights come in, and checkpoints go out, through pinned memory and several threads."""

import pytest
import torch
from safetensors.torch import load_file

import qvltrain
from qvltrain.checkpoint import host_buffer, writer
from qvltrain.models import source
from tests.support import make_config, weights

pytestmark = pytest.mark.gpu

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.mark.parametrize(
    "settings",
    [[], ["model.lora.rank=4", "checkpoint.merge_lora=true"], ["parallel.strategy=fsdp"], ["parallel.strategy=zero2"]],
    ids=["ddp", "merged", "fsdp", "zero2"],
)
def test_a_background_save_resumes_to_the_same_export(tiny_model, sft_rows, tmp_path, monkeypatch, settings):
    monkeypatch.setattr(source, "PIECE_ELEMENTS", 5000)
    monkeypatch.setattr(host_buffer, "PAGE_BYTES", 2**14)
    monkeypatch.setattr(writer, "FILE_BYTES", 2**15)
    sections = {"trainer": {"accelerator": DEVICE, "devices": 1}, "checkpoint": {"every_n_steps": 2}}
    settings = [*settings, "data.workers=0", "optim.eps=1e-2"]

    def fit(name, *more):
        return qvltrain.fit(make_config(tiny_model, sft_rows, tmp_path / name, **sections), [*settings, *more]).final

    whole, saved = fit("whole"), tmp_path / "whole/checkpoints/step-2"
    assert sum(bool(load_file(file)) for file in saved.glob("rank-*")) > 1
    torch.testing.assert_close(weights(fit("resumed", f"resume={saved}")), weights(whole), rtol=0, atol=1e-6)
    exported = qvltrain.export(tmp_path / "whole", tmp_path / "export", merge_lora="model.lora.rank=4" in settings)
    torch.testing.assert_close(weights(whole), weights(exported), rtol=0, atol=0)
