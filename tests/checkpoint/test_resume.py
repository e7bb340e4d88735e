"""Exact resume, damaged checkpoints, and who may write to a run's folder."""

import json
import logging
import os
import shutil
from pathlib import Path

import pytest
import torch

import qvltrain
from qvltrain import UserError
from qvltrain.data.batches import collate
from qvltrain.demo.tiny_model import write_tiny_model
from tests.support import chat, make_config, metrics, weights, write_rows
from tests.support.jobs import Crash, assert_same_run, crash, history, saved


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture
def said(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("qvltrain"), "propagate", True)
    caplog.set_level(logging.INFO, "qvltrain")
    return caplog


@pytest.fixture(scope="module")
def text_rows(tmp_path_factory):
    rows = [
        chat(f"say {number}", f"it is {number}" * (1 + number % 3), channel="ab"[number % 2]) for number in range(6)
    ]
    return write_rows(tmp_path_factory.mktemp("text") / "rows.jsonl", rows)


@pytest.fixture(scope="module")
def configure(tiny_model, text_rows):
    """Two epochs of three steps."""

    def config(output, **sections):
        defaults = {"trainer": {"max_steps": 6}, "batch": {"rows": 2}, "checkpoint": {"every_n_steps": 2}}
        sections = {name: defaults.get(name, {}) | value for name, value in (defaults | sections).items()}
        return make_config(tiny_model, text_rows, output, model={"freeze": ["vision", "aligner"]}, **sections)

    return config


@pytest.fixture(scope="module")
def whole(configure, tmp_path_factory):
    return qvltrain.fit(configure(tmp_path_factory.mktemp("whole"))).output_dir


@pytest.fixture(scope="module")
def _crashed(configure, tmp_path_factory):
    output = tmp_path_factory.mktemp("crashed")
    crash(configure(output), after=5)
    return output


@pytest.fixture
def crashed(_crashed, tmp_path):
    """Five steps logged; steps 2 and 4 saved."""
    return Path(shutil.copytree(_crashed, tmp_path / "run"))


@pytest.fixture
def finished(whole, tmp_path):
    return Path(shutil.copytree(whole, tmp_path / "run"))


@pytest.mark.parametrize(
    "sections",
    [
        {"data": {"shuffle": True}, "trainer": {"max_steps": -1, "max_epochs": 2}},
        {"model": {"lora": {"rank": 4, "dropout": 0.1}}, "trainer": {"max_steps": 6, "val_check_interval": 2}},
        {"batch": {"tokens": 500}, "model": {"freeze": ["vision"]}, "trainer": {"max_steps": 6, "precision": "bf16"}},
    ],
    ids=["epochs", "lora-dropout", "tokens-bf16"],
)
def test_a_resume_after_every_step_changes_no_bit(tiny_model, sft_rows, text_rows, tmp_path, sections):
    def config(name):
        data = {"val": [str(text_rows)]} | sections.get("data", {})
        common = {"data": data, "optim": {"warmup_steps": 2}, "checkpoint": {"every_n_steps": 1}}
        return make_config(tiny_model, sft_rows, tmp_path / name, **sections | common)

    assert qvltrain.fit(config("whole")).steps == 6
    for step in range(1, 6):
        crash(config("pieces"), after=step)
    qvltrain.fit(config("pieces"))
    assert_same_run(tmp_path / "pieces", tmp_path / "whole")


def test_a_resume_builds_no_step_that_it_skips(configure, crashed, monkeypatch):
    rows, collate_rows = [], collate.Collator.__call__

    def watched(self, sequences, keys, *arguments):
        rows.extend(row for row, _ in keys)
        return collate_rows(self, sequences, keys, *arguments)

    monkeypatch.setattr(collate.Collator, "__call__", watched)
    qvltrain.fit(configure(crashed))
    assert sorted(rows) == [2, 3, 4, 5]


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


DAMAGE = {
    "flipped bit": lambda folder: flip_a_bit(folder / "rank-00000.safetensors"),
    "cut short": lambda folder: os.truncate(folder / "rank-00000.safetensors", 100_000),
    "missing file": lambda folder: (folder / "rank-00000.safetensors").unlink(),
    "no manifest": lambda folder: (folder / "manifest.json").unlink(),
    "empty manifest": lambda folder: (folder / "manifest.json").write_text(""),
    "changed manifest": lambda folder: edit(folder / "manifest.json", '"updates": 4', '"updates": 5'),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_newest_checkpoint_is_named_and_passed_over(configure, crashed, whole, said, damage):
    DAMAGE[damage](crashed / "checkpoints/step-4")
    with pytest.raises(UserError, match=r"resume: .*step-4 is damaged"):
        qvltrain.fit(configure(crashed) | {"resume": str(crashed / "checkpoints/step-4")})
    qvltrain.fit(configure(crashed, checkpoint={"every_n_steps": 0}))
    assert "step-4 is damaged" in said.text and f"falling back to {crashed}/checkpoints/step-2" in said.text
    assert sorted(os.listdir(crashed / "checkpoints")) == ["damaged-step-4", "step-2", "step-6"]
    assert_same_run(crashed, whole)


def test_without_a_whole_checkpoint_the_run_starts_again_and_says_so(configure, crashed, whole, said):
    for step in (2, 4):
        DAMAGE["cut short"](crashed / f"checkpoints/step-{step}")
    qvltrain.fit(configure(crashed))
    assert "starting from the beginning" in said.text
    assert_same_run(crashed, whole)


def test_what_a_kill_leaves_behind_is_cleared(configure, crashed, whole):
    for name in ("checkpoints/.step-5.partial", "checkpoints/.step-1.discarded", ".final.partial"):
        shutil.copytree(crashed / "checkpoints/step-2", crashed / name)
    with open(crashed / "metrics.jsonl", "ab") as file:
        file.write(b'\0\0\0\n{"step": 6, "lo')
    (crashed / "run.json").write_text("{")
    (crashed / "checkpoints/best.json").write_text("{")
    qvltrain.fit(configure(crashed))
    assert_same_run(crashed, whole)
    assert sorted(os.listdir(crashed / "checkpoints")) == ["step-4", "step-6"]
    assert [path.name for path in crashed.glob(".*")] == [".lock"]


def test_a_newer_format_is_refused_and_left_alone(configure, crashed):
    edit(crashed / "checkpoints/step-4/manifest.json", '"format": 1', '"format": 2')
    with pytest.raises(UserError, match="format 2; upgrade qvltrain"):
        qvltrain.fit(configure(crashed))
    assert saved(crashed) == [2, 4]


def test_a_finished_run_trains_and_writes_nothing_more(configure, finished, said):
    before = contents(finished / "final") | contents(finished / "checkpoints")
    log, exported = (finished / "metrics.jsonl").read_bytes(), (finished / "final").stat().st_ino
    assert qvltrain.fit(configure(finished)).steps == 6 and "The run is finished" in said.text
    assert contents(finished / "final") | contents(finished / "checkpoints") == before
    assert (finished / "metrics.jsonl").read_bytes() == log and (finished / "final").stat().st_ino == exported


def test_an_extended_run_has_no_stale_final(configure, finished, whole, said):
    longer = configure(finished, trainer={"max_steps": 9})
    crash(longer, after=8)
    assert "planned for 6 steps and now has 9" in said.text and not (finished / "final").exists()
    torch.testing.assert_close(weights(finished / "final.earlier"), weights(whole / "final"), rtol=0, atol=0)
    qvltrain.fit(longer)
    assert [line["step"] for line in metrics(finished)] == list(range(1, 10))
    assert not (finished / "final.earlier").exists()
    name = "model.language_model.norm.weight"
    assert (
        weights(finished / "final")[name] == weights(finished / "checkpoints/step-9")["weight/language.norm.weight@0"]
    ).all()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optim.lr=0.5", "optim.lr was 0.001 and is now 0.5"),
        ("seed=1", "seed was 42 and is now 1"),
        ("batch.rows=3", "batch.rows was 2 and is now 3"),
        ("model.lora.rank=4", "model.lora.rank was null and is now 4"),
        ("sft.channel_weights.a=2", "sft.channel_weights was {} and is now"),
        ("resume=never", "holds a run already"),
    ],
)
def test_a_different_run_is_refused_and_changes_nothing(configure, crashed, override, message):
    before = contents(crashed)
    with pytest.raises(UserError, match=f"output_dir: .*{message}"):
        qvltrain.fit(configure(crashed), [override])
    assert contents(crashed) == before


def test_changed_data_and_weights_are_named(configure, crashed, text_rows, tmp_path):
    lines = text_rows.read_text().splitlines(keepends=True)
    changes = {
        "gives 5 rows, where it gave 6": lines[:-1],
        "differs in its text": [lines[0].replace("it is 0", "it is 9"), *lines[1:]],
        "differs in its text, its order": lines[::-1],
    }
    for number, (message, changed) in enumerate(changes.items()):
        (tmp_path / f"{number}.jsonl").write_text("".join(changed))
        for output, resume in ((crashed, "auto"), (tmp_path / "new", crashed / "checkpoints/step-4")):
            with pytest.raises(UserError, match=f"data.train changed: .*{number}.jsonl {message}"):
                qvltrain.fit(configure(output), [f"data.train={tmp_path}/{number}.jsonl", f"resume={resume}"])
    with pytest.raises(UserError, match=r"model\.path holds other weights"):
        qvltrain.fit(configure(crashed), [f"model.path={write_tiny_model(tmp_path / 'other', seed=1)}"])


def test_checkpoints_data_and_model_may_all_move(configure, _crashed, whole, tiny_model, text_rows, tmp_path):
    shutil.copytree(_crashed / "checkpoints", tmp_path / "run/checkpoints")
    moved = [
        f"model.path={shutil.copytree(tiny_model, tmp_path / 'm')}",
        f"data.train={shutil.copy(text_rows, tmp_path)}",
    ]
    qvltrain.fit(configure(tmp_path / "run"), moved)
    assert history(tmp_path / "run") == history(whole)[4:]


@pytest.mark.parametrize("name", ["metrics.jsonl", "config.yaml", "final/model.bin", "checkpoints/last.ckpt"])
def test_another_programs_folder_is_refused(configure, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("theirs")
    with pytest.raises(UserError, match="of an unknown run"):
        qvltrain.fit(configure(tmp_path))
    assert contents(tmp_path) == {tmp_path / name: b"theirs"}


def test_a_finished_run_without_checkpoints_is_not_trained_over(configure, finished, tmp_path):
    shutil.rmtree(finished / "checkpoints")
    unsaved = configure(tmp_path / "unsaved", checkpoint={"enabled": False})
    crash(unsaved, after=1)
    assert qvltrain.fit(unsaved).final is None and saved(tmp_path / "unsaved") == []
    for config in (configure(finished), unsaved):
        before = contents(config["output_dir"])
        with pytest.raises(UserError, match="holds a finished run and no checkpoint"):
            qvltrain.fit(config)
        assert contents(config["output_dir"]) == before


@pytest.mark.parametrize("resume", ["never", "path"])
def test_a_requeued_job_goes_on_from_its_own_checkpoints(configure, _crashed, whole, tmp_path, monkeypatch, resume):
    start = resume if resume == "never" else str(_crashed / "checkpoints/step-2")
    config = configure(tmp_path) | {"resume": start}
    crash(config, after=5)
    with pytest.raises(UserError, match="set resume=auto"):
        qvltrain.fit(config)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    qvltrain.fit(config, callbacks=[Crash(after=3)])
    assert history(tmp_path) == history(whole)[0 if resume == "never" else 2 :]


def test_a_wrong_resume_path_says_what_is_wanted(configure, _crashed, tmp_path):
    for path, message in ((_crashed, "name one checkpoint, such as .*step-4"), ("nowhere", "expected auto, never or")):
        with pytest.raises(UserError, match=f"resume: {message}"):
            qvltrain.fit(configure(tmp_path), [f"resume={path}"])


def test_an_export_in_resume_is_told_its_key(configure, whole, tmp_path):
    (adapter := tmp_path / "adapter").mkdir()
    (adapter / "adapter_config.json").write_text("{}")
    for key, folder in (("path", whole / "final"), ("adapter", adapter)):
        with pytest.raises(UserError, match=f"is an export, not a checkpoint. Set model.{key}={folder} and"):
            qvltrain.fit(configure(tmp_path / "run"), [f"resume={folder}"])


def test_a_checkpoint_without_optimiser_state_exports_but_does_not_resume(configure, tmp_path):
    config = configure(tmp_path / "run", checkpoint={"optimizer": False})
    crash(config, after=2)
    assert all(key.startswith("weight/") for key in weights(tmp_path / "run/checkpoints/step-2"))
    assert weights(qvltrain.export(tmp_path / "run", tmp_path / "out"))
    with pytest.raises(UserError, match="has no optimiser state"):
        qvltrain.fit(config)


class ScriptedScores(qvltrain.SFTModule):
    def finish_validation(self):
        return {"score": [0.1, 0.7, 0.3, 0.7, 0.2, 0.0][self.step - 1]}


@pytest.mark.parametrize(("mode", "best"), [("max", 2), ("min", 6)])
def test_the_best_checkpoint_is_kept_across_a_resume(configure, text_rows, tmp_path, mode, best):
    checkpoint = {"monitor": "val/score", "mode": mode, "keep": 1, "every_n_steps": 3}
    data, trainer = {"val": [str(text_rows)]}, {"val_check_interval": 1}
    config = configure(tmp_path, checkpoint=checkpoint, data=data, trainer=trainer)
    with pytest.raises(InterruptedError):
        qvltrain.fit(config, module=ScriptedScores, callbacks=[Crash(after=3)])
    (tmp_path / "checkpoints/best.json").write_text("damaged")
    qvltrain.fit(config, module=ScriptedScores)
    assert saved(tmp_path) == sorted({best, 6})
    value = metrics(tmp_path)[best - 1]["val/score"]
    named = json.loads((tmp_path / "checkpoints/best.json").read_text())
    assert named == {"step": best, "metric": "val/score", "value": value}


def test_only_a_run_that_began_without_being_asked_goes_on_so(configure, text_rows, tmp_path, monkeypatch):
    data, trainer = {"val": [str(text_rows)]}, {"val_check_interval": 1}
    config = configure(tmp_path, checkpoint={"monitor": "val/score", "every_n_steps": 1}, data=data, trainer=trainer)
    with pytest.raises(UserError, match=r"checkpoint\.mode: it is not known whether more of val/score is better"):
        qvltrain.fit(config, module=ScriptedScores)
    with monkeypatch.context() as as_released, pytest.raises(InterruptedError):
        as_released.setattr("qvltrain.training.callbacks.best._has_known_direction", lambda *_: True)
        qvltrain.fit(config, module=ScriptedScores, callbacks=[Crash(after=1)])
    with pytest.raises(UserError, match=r"checkpoint\.mode"):
        qvltrain.fit(config, ["checkpoint.monitor=val/other"], module=ScriptedScores)
    qvltrain.fit(config, module=ScriptedScores)
    assert json.loads((tmp_path / "checkpoints/best.json").read_text())["step"] == 2


def test_the_lowest_validation_loss_is_best(configure, text_rows, tmp_path):
    data, trainer = {"val": [str(text_rows)]}, {"val_check_interval": 2}
    qvltrain.fit(configure(tmp_path, checkpoint={"monitor": "val/loss/a"}, data=data, trainer=trainer))
    lowest = min((line["val/loss/a"], line["step"]) for line in metrics(tmp_path) if "val/loss" in line)
    assert json.loads((tmp_path / "checkpoints/best.json").read_text())["step"] == lowest[1]


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        ("loss", "Did you mean val/loss"),
        ("val/los", r"logs no val/los\. Did you mean val/loss"),
        ("val/loss/c", "logs no val/loss/c"),
        ("val/exact_match", "needs validation.generate"),
    ],
)
def test_a_metric_that_cannot_exist_is_refused_before_anything_is_written(
    configure, text_rows, tmp_path, metric, message
):
    with pytest.raises(UserError, match=f"checkpoint.monitor: .*{message}"):
        qvltrain.fit(configure(tmp_path, checkpoint={"monitor": metric}, data={"val": [str(text_rows)]}))
    assert not contents(tmp_path)


def test_a_subclass_learns_of_a_wrong_metric_with_its_steps_saved(configure, text_rows, tmp_path):
    config = configure(tmp_path, checkpoint={"monitor": "val/scor", "mode": "max"}, data={"val": [str(text_rows)]})
    with pytest.raises(UserError, match="Did you mean val/score"):
        qvltrain.fit(config, module=ScriptedScores)
    assert saved(tmp_path)[-1] == 3


def test_a_stray_lightning_checkpoint_is_not_loaded_under_slurm(configure, tmp_path, monkeypatch):
    place = {"NTASKS": "1", "PROCID": "0", "LOCALID": "0", "NODEID": "0", "JOB_NAME": "train"}
    for name, value in place.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    (tmp_path / "hpc_ckpt_1.ckpt").write_text("a pickle")
    with pytest.raises(UserError, match=r"hpc_ckpt_1\.ckpt: under SLURM"):
        qvltrain.fit(configure(tmp_path))
