"""`check`, `plan` and `predict` on preference rows, and the shipped demos."""

import shutil

import pytest
from safetensors.torch import load_file, save_file

import qvltrain
from qvltrain.cli import main
from qvltrain.commands.check import run_check
from qvltrain.commands.plan.report import make_plan
from qvltrain.config import to_yaml
from qvltrain.demo import write_demo
from tests.support import ROOT, chat, metrics, read_jsonl, write_picture, write_rows
from tests.support.described import describe
from tests.support.preference import preference_config

PROMPT = {"prompt": "And this?"}
ROWS = {
    "dpo": [chat("Hi", "Hello", rejected_response="Go"), PROMPT | {"chosen": "Yes", "rejected": "No"}, PROMPT],
    "kto": [chat("Hi", "Hello", label=True), PROMPT | {"completion": "No", "label": False}, PROMPT],
}


def solution_length(completions, solution):
    return list(map(len, solution))


@pytest.mark.parametrize("task", ROWS)
def test_check_shows_the_verdicts_and_names_bad_rows(task, tiny_model, tmp_path, capsys):
    config = preference_config(task, tiny_model, write_rows(tmp_path / "rows.jsonl", ROWS[task]), tmp_path / "run")
    (tmp_path / "run.yaml").write_text(to_yaml(qvltrain.load_config(config)))
    assert main(["check", "--config", str(tmp_path / "run.yaml"), "--html", str(tmp_path / "page.html")]) != 0
    assert f"rows.jsonl:3: no {'label' if task == 'kto' else 'rejected answer'}" in "".join(capsys.readouterr())
    assert all(f">{role} · " in (tmp_path / "page.html").read_text() for role in ("chosen", "rejected"))


def test_check_counts_the_good_and_bad_rows_that_train(tiny_model, tmp_path):
    good, bad, unusable = ROWS["kto"]
    rows = [good, bad, unusable, bad | {"images": [write_picture(tmp_path / "a.png", 64, 64)]}]
    train, val = write_rows(tmp_path / "train.jsonl", rows), write_rows(tmp_path / "val.jsonl", [good])
    data = {"val": [str(val)], "on_bad_row": "skip"}
    config = preference_config("kto", tiny_model, f"{train}#8", tmp_path / "run", data=data)
    tables = {table.title: table.rows for table in run_check(qvltrain.load_config(config)).tables}
    assert tables["Rows per kind (train)"] == [["desirable", "2", "33.3%"], ["undesirable", "4", "66.7%"]]
    assert tables["Rows per kind (val)"] == [["desirable", "1", "100.0%"], ["undesirable", "0", "0.0%"]]


@pytest.mark.parametrize(("task", "second", "length"), [("dpo", "Yes", 4), ("kto", "No", 5)])
def test_predict_scores_against_good_answers_alone(task, second, length, tiny_model, tmp_path):
    validation = {"max_new_tokens": 2, "metrics": [f"{__name__}:solution_length"]}
    config = preference_config(task, tiny_model, "unread", tmp_path / "run", validation=validation)
    scores = qvltrain.predict(config, input=ROWS[task], output=tmp_path / "out.jsonl")
    assert [line["labels"] for line in read_jsonl(tmp_path / "out.jsonl")] == ["Hello", second, None]
    assert list(scores.values()) == [length]


@pytest.mark.parametrize("task", ["dpo", "distill"])
def test_a_run_does_not_resume_against_an_adapter_that_has_changed(task, tiny_model, adapter, tmp_path):
    own = shutil.copytree(adapter, tmp_path / "adapter")
    rows = write_rows(tmp_path / "rows.jsonl", ROWS["dpo"][:1] if task == "dpo" else [chat("Hi", "Hello")])
    teacher = {"teacher": str(tiny_model), "teacher_adapter": str(own), "lmbda": 0}
    settings, model = ({}, {"adapter": str(own)}) if task == "dpo" else (teacher, {})
    config = preference_config(task, tiny_model, rows, tmp_path / "run", settings, model=model)
    qvltrain.fit(config, ["trainer.max_steps=1"])
    qvltrain.fit(config)
    file = own / "adapter_model.safetensors"
    save_file({name: 2 * weight for name, weight in load_file(file).items()}, file)
    with pytest.raises(qvltrain.UserError, match=r"adapter holds other weights"):
        qvltrain.fit(config, ["trainer.max_steps=3"])


def test_a_plan_has_a_second_model_only_without_lora(tmp_path):
    describe(tmp_path / "2b", "2b")

    def state(*overrides):
        config = qvltrain.load_config("dpo-2b-lora", [f"model.path={tmp_path / '2b'}", *overrides])
        return make_plan(config, 1, 80)["memory_gib"]["weights and optimiser"]

    assert state() == state("dpo.loss_type=orpo")
    added = state("model.lora=null") - state("model.lora=null", "dpo.loss_type=orpo")
    assert added == pytest.approx(2 * 2_127_532_032 / 2**30, abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(("task", "least"), [("dpo", 0.9), ("kto", 0.7)])
def test_the_tiny_model_learns_the_digits_in_one_epoch(task, least, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # As an earlier version left the folder.
    write_demo("runs/digits")
    (tmp_path / f"runs/digits/{task}-val.jsonl").unlink()
    overrides = ["trainer.max_epochs=1", "checkpoint.monitor=val/rewards/accuracies"]
    result = qvltrain.fit(ROOT / f"configs/digits-{task}.yaml", overrides)
    print(result.metrics)
    # A model that ignores the picture is right on half of the rows.
    assert result.metrics["val/rewards/accuracies"] > least
    assert metrics(result.output_dir)[0]["rewards/accuracies"] == 0
