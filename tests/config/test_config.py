import random
import re
import subprocess
import sys

import pytest
import yaml

from qvltrain import Config, UserError, load_config
from qvltrain.config import to_dict, to_yaml
from qvltrain.config.fields import walk
from tests.support import ROOT, run_cli

BASE = {"model": {"path": "m"}, "data": {"train": ["t.jsonl"]}}
TEXT = "model: {path: m}\ndata:\n  train: [t.jsonl]\n  system: Größe\noptim:\n  lr: 2e-5\n"


def test_the_defaults_of_the_contract():
    values = to_dict(load_config(BASE))
    contract = {
        "model": {"freeze": ["vision", "aligner"], "lora": None, "adapter": None, "recompute": "auto"},
        "data": {"val": [], "max_length": 8192, "image_max_tokens": 16384, "shuffle": True, "on_bad_row": "error"},
        "batch": {"rows": 64, "tokens": None, "micro_tokens": "auto"},
        "optim": {"lr": 1e-5, "weight_decay": 0.1, "betas": [0.9, 0.95], "schedule": "cosine", "clip": 1.0},
        "parallel": {"strategy": "auto", "sequence": 1},
        "trainer": {"max_steps": -1, "max_epochs": 1, "devices": "auto", "precision": "auto", "log_every_n_steps": 1},
        "checkpoint": {"every_n_steps": 500, "keep": 2},
        "embedding": {"temperature": 0.1, "mrl_dims": {}},
        "grpo": {"num_generations": 8, "max_completion_length": 512, "temperature": 0.9, "beta": 0.04},
    }
    assert {name: {key: values[name][key] for key in keys} for name, keys in contract.items()} == contract


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optim.lrr=1", "optim.lrr: unknown key. Did you mean optim.lr?"),
        ("lr=1", "lr: unknown key. Did you mean optim.lr?"),
        ("model.lora.rnak=2", "Did you mean model.lora.rank?"),
        ("optim.lr=fast", "optim.lr: expected a number, got 'fast'"),
        ("optim.lr=.nan", "optim.lr: expected a number"),
        ("batch.rows=2.5", "batch.rows: expected a whole number"),
        ("batch.rows=true", "batch.rows: expected a whole number"),
        ("batch.rows=0", "batch.rows: must be at least 1"),
        ("model.freeze=[vit]", "model.freeze: expected a list, each item one of vision, aligner, language"),
        ("sft.channel_weights.a=-1", "sft.channel_weights: must be at least 0"),
        ("optim=3", "optim: expected a mapping"),
        ("model.path=", "model.path"),
        ("embedding.temperature=0.5", "embedding: this section is set, but task is sft"),
        ("optim.lr", "written key=value"),
        ("output_dir=${nowhere}", "output_dir: cannot resolve"),
    ],
)
def test_a_bad_value_names_its_key(override, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load_config(BASE, [override])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files_as_editors_save_them(tmp_path, encoding, newline):
    (tmp_path / "run.yaml").write_text(TEXT, encoding=encoding, newline=newline)
    config = load_config(tmp_path / "run.yaml")
    assert (config.optim.lr, config.data.system) == (2e-5, "Größe")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TEXT.encode("cp1252"), "run.yaml:4: not UTF-8"),
        (TEXT.replace("  lr", "\tlr").encode(), "run.yaml:6: not valid YAML.*Line 6 has a tab"),
        (f"{TEXT}optim: {{}}\n".encode(), "run.yaml:7: not valid YAML: the key optim stands twice"),
        (b"- a list", "run.yaml: expected keys"),
        (f"{TEXT}batch: &a {{rows: *a}}".encode(), "run.yaml:7: not valid YAML.*recursive"),
        (f"{TEXT}seed: !!int x".encode(), "run.yaml:7: not valid YAML: cannot read the value 'x'"),
        (f"{TEXT}---\n".encode(), "run.yaml:7: not valid YAML: expected a single document"),
        (f"{TEXT}\x1a".encode(), "run.yaml:7: not valid YAML: unacceptable character"),
    ],
)
def test_a_bad_file_names_its_line(tmp_path, content, message):
    (tmp_path / "run.yaml").write_bytes(content)
    with pytest.raises(UserError, match=message):
        load_config(tmp_path / "run.yaml")


def test_prose_stays_prose_and_other_keys_interpolate():
    prose = "Pay: ${price} # [now] ${"
    config = load_config(BASE, [f"data.system={prose}", "seed=7", "output_dir=runs/${seed}"])
    assert (config.data.system, config.output_dir) == (prose, "runs/7")
    assert load_config(config) == config == load_config(yaml.safe_load(to_yaml(config)))


def test_limits_and_batch_sizes_replace_each_other():
    assert load_config(BASE, ["trainer.max_steps=5"]).trainer.max_epochs == -1
    assert load_config(BASE, ["trainer.max_steps=5", "trainer.max_epochs=1"]).trainer.max_epochs == 1
    by_tokens = load_config(BASE, ["batch.tokens=100"])
    assert (by_tokens.batch.rows, load_config(by_tokens, ["batch.rows=3"]).batch.tokens) == (None, None)


def test_a_typed_config_takes_overrides_as_its_source_would():
    assert load_config(load_config(BASE), ["trainer.max_steps=5"]) == load_config(BASE, ["trainer.max_steps=5"])


def test_dot_lists_reach_into_lists_and_defaults():
    overrides = ["optim.betas[1]=0.99", "data.train.0=2026_01_31", "output_dir=s${seed}", "model.path=0123"]
    config = load_config(BASE, [*overrides, "batch.micro_tokens=16_000"])
    assert (config.optim.betas, config.data.train, config.output_dir) == ([0.9, 0.99], ["2026_01_31"], "s42")
    assert (config.model.path, config.batch.micro_tokens) == ("0123", 16000)


def test_any_override_loads_or_is_refused_cleanly():
    rng, keys = random.Random(0), [key for key, _ in walk(Config)]
    values = [
        "",
        "null",
        "0",
        "-1",
        "3",
        "0.5",
        "1e400",
        "true",
        "x",
        "[]",
        "[1, x]",
        "{}",
        "{a: 1}",
        "{1: [",
        "${",
        "1:30",
    ]
    loaded = 0
    for _ in range(400):
        try:
            config = load_config(BASE, [f"{rng.choice(keys)}={rng.choice(values)}"])
        except UserError:
            continue
        assert load_config(yaml.safe_load(to_yaml(config))) == config
        loaded += 1
    assert loaded > 20


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda path: path.stem)
def test_shipped_configs_load_by_name(path):
    assert load_config(path.stem) == load_config(path)
    assert not load_config(path).idle_keys()


@pytest.mark.parametrize(
    ("setting", "idle", "in_use"),
    [
        ("data.loss_scale=last_round", "task=grpo", "task=sft"),
        ("optim.vision_lr=0", "model.freeze=[vision]", "model.freeze=[aligner]"),
        ("optim.aligner_lr=1e-6", "model.freeze=[aligner]", "model.freeze=[vision]"),
        ("optim.betas=[0.8,0.9]", "optim.name=sgd", "optim.name=adamw"),
        ("optim.eps=1e-6", "optim.name=sgd", "optim.name=adamw"),
        ("optim.min_lr_ratio=0.1", "optim.schedule=constant", "optim.schedule=linear"),
        ("trainer.val_check_interval=5", "data.val=[]", "data.val_ratio=0.1"),
        ("checkpoint.mode=max", "checkpoint.monitor=null", "checkpoint.monitor=val/loss"),
        ("validation.max_new_tokens=4", "validation.generate=false", "validation.generate=true"),
    ],
)
def test_a_key_that_another_leaves_idle_is_named(setting, idle, in_use):
    least = {"model": {"path": "model"}, "data": {"train": ["rows.jsonl"]}}
    (remark,) = load_config(least, [setting, idle]).idle_keys()
    assert remark.startswith(f"{setting.partition('=')[0]} has no effect")
    assert not load_config(least, [setting, in_use]).idle_keys()
    assert not load_config(least, [idle]).idle_keys()


def test_every_key_is_documented():
    manual = "".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    keys = [key for key, _ in walk(Config)]
    leaves = [key for key in keys if not any(other.startswith(f"{key}.") for other in keys)]
    assert not [key for key in leaves if not re.search(rf"`([\w.]*\.)?{key.rpartition('.')[2]}\b", manual)]


def test_the_command_gives_one_line_and_status_2():
    result = run_cli("fit", "optim.lr=1", "--config", "quickstart", "optim.lrr=1")
    assert (result.returncode, result.stderr) == (2, "qvltrain: optim.lrr: unknown key. Did you mean optim.lr?\n")


def test_help_imports_no_torch():
    imports = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "qvltrain", "--help"], capture_output=True, text=True
    )
    assert all(word in imports.stdout for word in ("from-swift", "DPO", "KTO", "distillation", "Llama"))
    assert "torch" not in imports.stderr
