"""Which changes of the config keep a checkpoint from being used without training."""

import pytest

import qvltrain
from qvltrain.checkpoint.identity import _settings, difference, model_difference
from tests.support import make_config

LORA = "model.lora.rank=4"


def identity(*overrides):
    settings = _settings(qvltrain.load_config({"model": {"path": "m"}, "data": {"train": ["d"]}}, list(overrides)))
    return {"settings": settings, "model": "weights", "adapter": None, "data": []}


@pytest.mark.parametrize(
    ("shared", "change", "fits"),
    [
        ([], "model.router_loss=0.01", True),
        ([LORA], "model.router_loss=0.01", True),
        ([LORA], "model.lora.dropout=0.1", True),
        ([], "model.freeze_parameters=[mlp]", True),
        ([], "model.trainable_parameters_regex=merger", True),
        (["model.adapter=a"], "model.full=[aligner]", True),
        ([LORA], "model.freeze=[]", False),
        ([LORA], "model.lora.alpha=1", False),
        ([LORA], "model.quantize=nf4", False),
        (["model.new_tokens=[x]"], "model.freeze=[language]", False),
        (["task=dpo"], "model.freeze=[]", False),
    ],
)
def test_what_only_shapes_training_matters_only_to_training(shared, change, fits):
    trained, now = identity(*shared, change), identity(*shared)
    assert (model_difference(trained, now) is None) == fits
    assert change.partition("=")[0] in difference(trained, now)


def test_a_trained_tower_is_loaded_though_the_config_now_freezes_it(tiny_model, sft_rows, tmp_path):
    config = make_config(tiny_model, sft_rows, tmp_path, trainer={"max_steps": 1}, data={"val": [str(sft_rows)]})
    trained = qvltrain.fit(config, ["model.freeze=[language]"]).metrics["val/loss"]
    assert qvltrain.validate(config, ["model.freeze=[vision,aligner]"])["val/loss"] == pytest.approx(trained, abs=1e-6)
