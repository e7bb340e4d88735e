"""Which model folders load, and how the others are refused."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from qvltrain import UserError
from qvltrain.config.schema import LoraConfig, ModelConfig
from qvltrain.models import source as source_module
from qvltrain.models.blueprint import Blueprint
from qvltrain.models.source import Room, Source, fill
from tests.models.test_model import assert_matches_transformers
from tests.support import chat


@pytest.fixture
def folder(tmp_path, untied_model):
    return shutil.copytree(untied_model, tmp_path / "model")


def edit_config(folder, text=(), **top):
    config = json.loads((folder / "config.json").read_text()) | top
    config["text_config"].update(text)
    (folder / "config.json").write_text(json.dumps(config))


def test_both_spellings_of_rope(folder, untied_model):
    scaling = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [6, 5, 5]}
    edit_config(folder, {"rope_parameters": None, "rope_theta": 5000000, "rope_scaling": scaling})
    assert Source(str(folder)).architecture == Source(str(untied_model)).architecture


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"model_type": "mixtral"}, "mixtral is not supported"),
        ({"model_type": "qwen2_vl"}, "qwen2_vl"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
        ({"text": {"rope_scaling": {"rope_type": "yarn"}}}, "yarn"),
        ({"text": {"hidden_size": "64"}}, "hidden"),
        ({"vision_config": None}, "wrong kind"),
        ({"text": {"use_sliding_window": True}}, "use_sliding_window"),
    ],
)
def test_unsupported_models_are_refused_by_name(folder, change, name):
    edit_config(folder, **change)
    with pytest.raises(UserError, match=f"model.path.*{name}"):
        Source(str(folder))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lm_head.weight": None}, "lm_head.weight is missing"),
        ({"model.extra.weight": torch.ones(1)}, "model.extra.weight is unexpected"),
        ({"model.language_model.norm.weight": torch.ones(3)}, r"norm.weight has shape \[3\]"),
    ],
)
def test_weights_must_fit_the_config(folder, change, message):
    tensors = load_file(folder / "model.safetensors") | change
    save_file({name: value for name, value in tensors.items() if value is not None}, folder / "model.safetensors")
    with pytest.raises(UserError, match=message):
        Blueprint(ModelConfig(str(folder))).check()


def test_pickles_and_cut_files_are_refused(folder):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-8])
    with pytest.raises(UserError, match="cut short"):
        Blueprint(ModelConfig(str(folder))).check()
    file.rename(folder / "pytorch_model.bin")
    with pytest.raises(UserError, match="pickled"):
        Blueprint(ModelConfig(str(folder))).check()


def test_threads_put_every_piece_in_its_place(untied_model, monkeypatch):
    monkeypatch.setattr(source_module, "PIECE_ELEMENTS", 1000)
    source, stored = Source(str(untied_model)), load_file(untied_model / "model.safetensors")
    expected = {source.family.our_name(name): values.flatten()[7:].bfloat16() for name, values in stored.items()}
    rooms = [Room(torch.zeros_like(values), name, 7) for name, values in expected.items()]
    fill(rooms, source.read)
    assert all(torch.equal(room.tensor, expected[room.name]) for room in rooms)


def test_a_mistyped_lora_target_is_named(tiny_model):
    with pytest.raises(UserError, match=r"model\.lora\.targets.*Did you mean q_proj"):
        Blueprint(ModelConfig(str(tiny_model), lora=LoraConfig(targets=["qproj"])))


def test_a_runs_folder_points_to_its_export(tmp_path, tiny_model):
    (tmp_path / "final").mkdir()
    for config in (ModelConfig(str(tmp_path)), ModelConfig(str(tiny_model), adapter=str(tmp_path))):
        with pytest.raises(UserError, match=f"Did you mean the run's export, {tmp_path}/final"):
            Blueprint(config)


def test_an_adapter_that_changed_its_base_is_refused(tmp_path, tiny_model):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"r": 4, "init_lora_weights": "pissa_niter_4"}))
    (tmp_path / "adapter_model.safetensors").touch()
    with pytest.raises(UserError, match="pissa"):
        Blueprint(ModelConfig(str(tiny_model), adapter=str(tmp_path)))


@pytest.mark.slow
def test_pretrained_smollm2_from_the_hub():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    rows = [chat("What is the capital of France?", "Paris."), chat("Say hello.", "Hello!")]
    # Without one, its template writes a system prompt of its own, which the reference does not.
    system = {"role": "system", "content": "Be brief."}
    assert_matches_transformers(name, [{"messages": [system, *row["messages"]]} for row in rows])
