"""The built-in scorers against public implementations, and as metrics of a validation."""

import json
import random
import re

import jiwer
import pytest
import torch
from anls import anls_score
from torchvision.ops import box_iou

import qvltrain
from qvltrain import UserError
from qvltrain.generation.generate import Completion, Generator
from qvltrain.generation.rewards.builtin import accuracy, anls, cer, exact_match, iou
from qvltrain.tasks.grpo.lookup import Lookup
from tests.support import chat, make_config, metrics, read_jsonl, write_rows
from tests.support.jobs import saved
from tests.support.media_files import make_encoder


def texts(seed, count=300):
    """Pairs, of which the first is a damaged copy of the second."""
    rng, letters = random.Random(seed), "abAB é猫9.\n"
    for _ in range(count):
        known = "x" + "".join(rng.choices(letters, k=rng.randint(0, 12)))
        damage = rng.random()
        yield "".join(rng.choice(["", *letters, "ab"]) if rng.random() < damage else c for c in known), f" {known}"


def test_cer_is_jiwers():
    given, known = zip(*texts(0))
    assert cer(given, known) == pytest.approx(list(map(jiwer.cer, known, given)))
    assert cer(["abc", "abc", "ab"], [["xyz", "abd"], None, ""]) == [pytest.approx(1 / 3), None, 2.0]


def test_an_exact_match_is_where_jiwer_finds_no_edit():
    given, known = zip(*texts(3))
    scores = exact_match(given, known)
    assert scores == [jiwer.cer(one, other) == 0 for one, other in zip(known, given)] and set(scores) == {0, 1}


def test_accents_count_alike_however_they_are_stored():
    given, known = ["Vi\u1ec7t", "Viet"], [["x", "Vie\u0323\u0302t"]] * 2
    assert exact_match(given, known) == accuracy(given, known) == [1, 0]
    assert anls(given, known) == [1, 0.75] and cer(given, known) == [0, 0.25]


def test_anls_is_that_of_the_package():
    given, first = zip(*texts(1))
    known = [[one, other] for one, (_, other) in zip(first, texts(2))]
    scores = anls(given, known)
    assert scores == pytest.approx(list(map(anls_score, given, known)))
    assert {0.0, 1.0} < set(scores) and anls(["ab"], ["ax"]) == [anls_score("ab", ["ax"])] == [0.0]


def test_iou_is_torchvisions():
    corners = torch.randint(0, 500, (2, 200, 4), generator=torch.Generator().manual_seed(0))
    corners[..., 2:] += corners[..., :2] + 1
    given = [f'[{{"bbox_2d": {box}}}]' for box in corners[0].tolist()]
    known = ["<|box_start|>({},{}),({},{})<|box_end|>".format(*box) for box in corners[1].tolist()]
    assert iou(given, known) == pytest.approx(box_iou(*corners.double()).diagonal().tolist())


def test_no_thought_counts():
    reply = "<think>Lyon?</think>\n\nParis "
    assert exact_match([reply, reply, reply, "7"], ["Paris", "paris", ["Nice", "Paris"], 7]) == [1, 0, 1, 1]
    assert cer(["a</think>"], ["a</think>b"]) == [0.1]
    tagged = "<think>Lyon?</think><answer>Paris</answer>"
    assert anls([reply, tagged], ["paris"] * 2) == [1, 1] and cer([reply, tagged], ["Paris"] * 2) == [0, 0]


def test_as_a_reward_fewer_errors_earn_more():
    config = {"task": "grpo", "model": {"path": "m"}, "data": {"train": ["t"]}, "grpo": {"rewards": ["cer", "anls"]}}
    as_reward, _ = Lookup(qvltrain.load_config(config)).found
    assert as_reward(["abcd", "abxx"], solution=["abcd"] * 2) == [0, -0.5]
    with pytest.raises(UserError, match=r"grpo\.reward_weights: the reward cer"):
        Lookup(qvltrain.load_config(config, ["grpo.reward_weights=[-1, 1]"]))


OWN = """
def hinted(completions, solution, hint, **columns):
    return [word and float(word in text + known) for text, known, word in zip(completions, solution, hint)]

def cer(completions, **columns):
    return [1 / 0 for _ in completions]
"""
ROWS = [
    (chat("Q0", "one", channel="a", hint="ne"), "one"),
    (chat("Q1", "a much longer answer", channel="a", hint="?"), "a much l0nger answer"),
    (chat("Q2", "first", "Q3", "two", "Thanks", channel="b"), "twenty"),
    ({"query": "Q4", "answers": ["4", "four"]}, "four"),
    (chat("Q5", "cafe\u0301"), "café"),
]


@pytest.fixture
def config(tiny_model, tmp_path, monkeypatch):
    """The model gives each row's scripted reply."""
    tokenizer, replies = make_encoder(tiny_model).template.tokenizer, [reply for _, reply in ROWS]
    (tmp_path / "own.py").write_text(OWN)

    def scripted(self, requests, sampling):
        assert not any(re.search("two|Thanks|one", tokenizer.decode(one.prompt.ids.tolist())) for one in requests)
        return [[Completion(tokenizer.encode([replies[request.row]])[0], [], False)] for request in requests]

    monkeypatch.setattr(Generator, "generate", scripted)
    monkeypatch.chdir(tmp_path)
    rows = write_rows(tmp_path / "rows.jsonl", [row for row, _ in ROWS])
    validation = {"generate": True, "metrics": ["exact_match", "cer", "own.py:hinted"]}
    return make_config(
        tiny_model, rows, "run", data={"val": [str(rows)]}, validation=validation, trainer={"max_steps": 1}
    )


@pytest.mark.parametrize("rows", [1, 4])
def test_validation_gives_ratios_of_sums_and_writes_its_generations(config, tmp_path, rows):
    found = qvltrain.validate(config, [f"batch.rows={rows}"])
    known, given = ["one", "a much longer answer", "two", "four", "café"], [reply for _, reply in ROWS]
    assert {name: value for name, value in found.items() if "loss" not in name} == pytest.approx(
        {"val/exact_match": 3 / 5, "val/exact_match/a": 1 / 2, "val/exact_match/b": 0}
        | {"val/cer": jiwer.cer(known, given), "val/cer/a": jiwer.cer(known[:2], given[:2]), "val/cer/b": 4 / 3}
        | {"val/hinted": 1 / 2, "val/hinted/a": 1 / 2}
    )
    lines = read_jsonl(tmp_path / "run/generations/validate-step-0.jsonl")
    assert [line["response"] for line in lines] == given
    assert lines[1] == {
        **{"row": f"{tmp_path}/rows.jsonl:2", "response": given[1], "labels": known[1]},
        "metrics": {"exact_match": 0, "cer": 1 / 20, "hinted": 0},
    }


def test_the_lowest_error_rate_is_best(config, tmp_path):
    class Scripted(qvltrain.SFTModule):
        def finish_validation(self):
            return {"cer": [0.5, 0.1, 0.3][self.step - 1]}

    qvltrain.fit(
        config, ["checkpoint.monitor=val/cer", "trainer.max_steps=3", "trainer.val_check_interval=1"], module=Scripted
    )
    assert json.loads((tmp_path / "run/checkpoints/best.json").read_text())["step"] == 2
    assert len(read_jsonl(tmp_path / "run/generations/step-3.jsonl")) == len(ROWS)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["checkpoint.monitor=val/hinted"], "checkpoint.mode: it is not known whether more of val/hinted is better"),
        (["checkpoint.monitor=val/cer", "validation.metrics=[own.py:cer]"], "checkpoint.mode: it is not known"),
        (["checkpoint.monitor=val/anls"], "checkpoint.monitor: validation logs no val/anls"),
        (["validation.metrics=[anl]"], "validation.metrics: anl is unknown. Did you mean anls"),
        (["validation.metrics=[cer, own.py:cer]"], "validation.metrics: two metrics would both be val/cer"),
        (["data.columns={hint: _}"], "validation.metrics: own.py:hinted needs the column hint"),
    ],
)
def test_what_cannot_work_is_refused_before_the_run(config, tmp_path, overrides, message):
    with pytest.raises(UserError, match=message):
        qvltrain.fit(config, overrides)
    assert not (tmp_path / "run").exists()


def test_a_metric_that_fails_is_named_and_loses_no_step(config, tmp_path):
    with pytest.raises(
        UserError, match=r"validation.metrics: cer raised ZeroDivisionError.*rows.jsonl:1. Step 1 is saved"
    ):
        qvltrain.fit(config, ["validation.metrics=[own.py:cer]"])
    assert saved(tmp_path / "run") == [1] and len(metrics(tmp_path / "run")) == 1
