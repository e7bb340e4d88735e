"""Each trainer's layout of a pair or a verdict gives the same tokens, and a bad row says what is wrong."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest

from qvltrain import UserError, load_config
from qvltrain.data.batches.index import load_indexes
from qvltrain.data.chat.encoder import encoder_for
from qvltrain.data.chat.sequence import TokenSequence
from qvltrain.data.files.rows import Row
from qvltrain.errors import RowError
from qvltrain.tasks.kto.steps import mismatched
from tests.support import chat, write_picture


def said(role, text):
    return {"role": role, "content": text}


EARLIER = [said("user", "Hi"), said("assistant", "Hello")]
PROMPT = [*EARLIER, said("user", "<image>What?")]
GOOD, BAD = said("assistant", "A cat."), said("assistant", "[a dog]")
SHARE_GPT = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]
SHARE_GPT.append({"from": "human", "value": "<image>What?"})
HISTORY = {"history": [["Hi", "Hello"]]}
PAIRS = {
    "swift": {"messages": [*PROMPT, GOOD], "rejected_response": "[a dog]"},
    "swift-list": {"messages": [*PROMPT, GOOD], "rejected_response": [BAD]},
    "swift-whole": {"messages": [*PROMPT, GOOD], "rejected_messages": [*PROMPT, BAD], "rejected_images": ["a.png"]},
    "swift-query": HISTORY | {"query": "<image>What?", "response": "A cat.", "rejected_response": "[a dog]"},
    "swift-response": {"messages": PROMPT, "response": "A cat.", "rejected_response": "[a dog]"},
    "trl": {"prompt": PROMPT, "chosen": [GOOD], "rejected": [BAD]},
    "trl-text": HISTORY | {"prompt": "<image>What?", "Chosen": "A cat.", "Rejected": "[a dog]"},
    "trl-implicit": {"chosen": [*PROMPT, GOOD], "rejected": [*PROMPT, BAD]},
    "trl-repeated": {
        "prompt": "What?",
        "messages": [*PROMPT, GOOD],
        "chosen": [*PROMPT, GOOD],
        "rejected": [*PROMPT, BAD],
    },
    "factory": {
        "conversations": SHARE_GPT,
        "chosen": {"from": "gpt", "value": "A cat."},
        "rejected": {"from": "gpt", "value": "[a dog]"},
    },
    "factory-alpaca": HISTORY | {"instruction": "<image>What?", "input": "", "chosen": "A cat.", "rejected": "[a dog]"},
    "openai": {"input": {"messages": PROMPT, "tools": []}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
}
VERDICTS = {
    "swift": {"messages": [*PROMPT, BAD], "label": False},
    "trl": {"prompt": PROMPT, "completion": [BAD], "label": "false"},
    "factory": HISTORY | {"instruction": "<image>What?", "output": "[a dog]", "kto_tag": 0},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("media")
    for number, name in enumerate("abcd"):
        write_picture(folder / f"{name}.png", 64, 64, number)
    return folder


def config_of(model, task, *overrides):
    return load_config({"task": task, "model": {"path": str(model)}, "data": {"train": ["unread"]}}, overrides)


@pytest.fixture(scope="module")
def encoders(tiny_model):
    return {task: encoder_for(config_of(tiny_model, task, "data.video_max_tokens=4")) for task in ("dpo", "kto")}


def labelled(encoder, sequence):
    return encoder.template.tokenizer.decode(sequence.ids[sequence.weights != 0].tolist()).strip()


def digests(sequences):
    return [sequence.digest() for sequence in sequences]


@pytest.mark.parametrize("layout", PAIRS)
def test_every_layout_of_a_pair_is_read_whole(layout, encoders, folder):
    encoder, row = encoders["dpo"], Row(PAIRS[layout] | {"images": ["a.png"]}, folder)
    chosen, rejected = pair = encoder.encode(row)
    assert (labelled(encoder, chosen), labelled(encoder, rejected)) == ("A cat.", "[a dog]")
    assert digests(pair) == digests(encoder.encode(Row(PAIRS["swift"] | {"images": ["a.png"]}, folder)))
    assert len(chosen.spans) == 1 and chosen.spans == rejected.spans
    assert not row.unread()


def test_a_table_holds_pairs_as_text(tiny_model, encoders, folder):
    rows = [PAIRS[name] | {"images": ["a.png"]} for name in ("trl", "trl-implicit", "swift-whole")]
    with open(folder / "pairs.csv", "w", newline="") as file:
        table = csv.DictWriter(file, sorted({name for row in rows for name in row}))
        table.writeheader()
        table.writerows({name: json.dumps(value) for name, value in row.items()} for row in rows)
    index, _ = load_indexes(encoder_for(config_of(tiny_model, "dpo", f"data.train=[{folder / 'pairs.csv'}]")))
    assert index.sequences["digest"].tolist() == digests(encoders["dpo"].encode(Row(rows[0], folder))) * 3


def test_a_table_of_whole_conversations_needs_no_other_column(tiny_model, tmp_path):
    with open(tmp_path / "pairs.csv", "w", newline="") as file:
        sides = [json.dumps([said("user", "What?"), answer]) for answer in (GOOD, BAD)]
        csv.writer(file).writerows([["chosen", "rejected"], sides])
    index, _ = load_indexes(encoder_for(config_of(tiny_model, "dpo", f"data.train=[{tmp_path / 'pairs.csv'}]")))
    assert len(index.sequences) == 2


def test_the_rejected_side_may_differ_in_its_media_alone(encoders, folder):
    frames = [f"{name}.png" for name in "abcd"]
    row = chat("<image><video>What?", "A cat.", image="a.png", videos=[frames])
    chosen, rejected = encoders["dpo"].encode(Row(row | {"rejected_images": ["b.png"]}, folder))
    assert [ours == theirs for ours, theirs in zip(chosen.spans, rejected.spans, strict=True)] == [False, True, True]
    chosen, rejected = encoders["dpo"].encode(Row(row | {"rejected_videos": [frames[::-1]]}, folder))
    assert [ours == theirs for ours, theirs in zip(chosen.spans, rejected.spans, strict=True)] == [True, False, False]


def test_tool_calls_count_in_an_answer_and_not_in_a_prompt(encoders):
    encoder = encoders["dpo"]
    call = [said("tool_call", '{"name": "look", "arguments": {}}'), said("tool_response", "fur")]
    row = {"messages": [said("user", "What?"), *call, GOOD], "rejected_response": "[a dog]"}
    chosen, rejected = encoder.encode(Row(row, Path()))
    assert "look" in labelled(encoder, chosen) and "fur" not in labelled(encoder, chosen)
    assert "look" not in encoder.template.tokenizer.decode(rejected.ids.tolist())
    row = {"messages": [said("user", "What?"), *call], "chosen": GOOD, "rejected": BAD}
    assert [labelled(encoder, side) for side in encoder.encode(Row(row, Path()))] == ["A cat.", "[a dog]"]


@pytest.mark.parametrize("column", ["prompt", "messages"])
def test_an_answer_of_several_rounds_keeps_its_prompt(column, encoders):
    encoder, rounds = encoders["dpo"], [said("assistant", "Which?"), said("user", "The left."), GOOD]
    row = {column: [said("user", "What?")], "chosen": rounds, "rejected": [BAD]}
    chosen, _ = encoder.encode(Row(row, Path()))
    assert "What?" in encoder.template.tokenizer.decode(chosen.ids.tolist())
    assert labelled(encoder, chosen).split() == ["Which?", "A", "cat."]


def test_a_whole_conversation_may_open_with_a_greeting(encoders):
    prompt = [said("assistant", "Welcome"), said("user", "What?")]
    whole = {"prompt": prompt, "chosen": [*prompt, GOOD], "rejected": [*prompt, BAD]}
    apart = {"prompt": prompt, "chosen": GOOD, "rejected": BAD}
    assert digests(encoders["dpo"].encode(Row(whole, Path()))) == digests(encoders["dpo"].encode(Row(apart, Path())))


@pytest.mark.parametrize(
    "text", ['{"name": "Ann", "role": "developer"}', '[{"role": "assistant"}]', '{"role": "user", "content": "Hi"}']
)
def test_an_answer_in_json_stays_text(text, encoders):
    chosen, _ = encoders["dpo"].encode(Row({"prompt": "Who?", "chosen": text, "rejected": "No"}, Path()))
    assert labelled(encoders["dpo"], chosen) == text


def test_what_a_request_holds_beside_messages_is_named(encoders):
    row = Row(PAIRS["openai"] | {"input": {"messages": PROMPT, "parallel_tool_calls": True}, "score": 3}, Path())
    encoders["dpo"].encode(row)
    assert set(row.unread()) == {("input key", "parallel_tool_calls"), ("column", "score")}


@pytest.mark.parametrize("layout", VERDICTS)
def test_every_layout_of_a_verdict_is_read_whole(layout, encoders, folder):
    encoder, row = encoders["kto"], Row(VERDICTS[layout] | {"images": ["a.png"]}, folder)
    (answer,) = encoder.encode(row)
    assert (labelled(encoder, answer), answer.role, len(answer.spans), row.unread()) == ("[a dog]", "rejected", 1, ())
    # A resumed run must notice a label that has changed.
    (praised,) = encoder.encode(Row(VERDICTS["swift"] | {"images": ["a.png"], "label": True}, folder))
    assert praised.ids.tolist() == answer.ids.tolist() and praised.digest() != answer.digest()


@pytest.mark.parametrize(
    ("task", "row", "message"),
    [
        ("dpo", chat("Hi", "Hello"), "no rejected answer: the columns rejected, .* are missing or empty"),
        ("dpo", chat("Hi", "Hello", rejected_response="Hello"), "have the same tokens"),
        ("dpo", chat("Hi", rejected_response="Hello"), "the chosen answer has no labelled token"),
        ("dpo", chat("Hi", "Hello", rejected="No", rejected_response="Go"), "rejected and rejected_response say"),
        ("dpo", chat("Hi", "Hello", chosen="Yes", rejected="No"), "both messages and chosen hold an answer"),
        ("dpo", {"prompt": "Hi", "chosen": "Yes", "rejected": {"text": "No"}}, "rejected: expected text"),
        ("dpo", {"chosen": "Yes", "rejected": "No"}, "rejected answers no prompt; the row has chosen, rejected"),
        ("dpo", PAIRS["swift-whole"] | {"images": ["a.png"], "rejected_images": None}, "column rejected_images"),
        ("kto", chat("Hi", "Hello"), "no label"),
        ("kto", {"prompt": "Hi", "chosen": "Yes", "rejected": "No"}, "chosen and rejected: .* task dpo"),
        ("kto", chat("Hi", "Hello", label="good"), "label: expected true or false, got 'good'"),
        ("kto", chat("Hi", "Hello", label=True, kto_tag=False), "label and kto_tag contradict"),
        ("kto", chat("Hi", "Hello", "And?", label=False), "the rejected answer has no labelled token"),
    ],
)
def test_bad_rows(task, row, message, encoders, folder):
    with pytest.raises(RowError, match=message):
        encoders[task].encode(Row(row, folder))


@pytest.mark.parametrize(
    ("task", "setting", "message"),
    [
        ("dpo", "dpo.loss_type=bco_pair", "dpo.loss_type: expected one of sigmoid, "),
        ("dpo", "dpo.loss_type=[]", "dpo.loss_type: name at least one"),
        ("dpo", "dpo.loss_weights=[1,2]", "dpo.loss_weights: expected one weight for each of the 1"),
        ("dpo", "dpo.loss_weights=[0]", "dpo.loss_weights: at least one must be above 0"),
        ("kto", "kto={desirable_weight: 0, undesirable_weight: 0}", "kto.undesirable_weight: at least one must be"),
        ("dpo", "dpo.beta=0", "dpo.beta: must be above 0"),
        ("dpo", "data.loss_scale=all", "data.loss_scale: task dpo judges answers"),
        ("kto", "batch.rows=1", "batch.rows: KTO gives each prompt another row's answer"),
    ],
)
def test_bad_settings(task, setting, message, tiny_model):
    with pytest.raises(UserError, match=message):
        encoder_for(config_of(tiny_model, task, setting))


def test_beta_and_the_reference_follow_the_loss_type(tiny_model):
    plain, simpo = (config_of(tiny_model, "dpo", *more) for more in ((), ("dpo.loss_type=simpo", "dpo.reference=base")))
    assert (plain.dpo.beta, plain.needs.reference, plain.dpo.idle_keys()) == (0.1, True, [])
    assert (simpo.dpo.beta, simpo.needs.reference) == (2.0, False)
    assert simpo.dpo.idle_keys() == ["dpo.reference has no effect with the loss type simpo"]


def test_a_mismatched_row_takes_the_last_answer_as_far_as_it_fits():
    own = TokenSequence(np.arange(6), np.array([0, 1, 0, 0, 1, 1], np.float32))
    other = TokenSequence(np.arange(10, 17), np.array([0, 1, 0, 1, 2, 1, 0], np.float32))
    assert mismatched(own, other, 99).ids.tolist() == [0, 1, 2, 3, 13, 14, 15]
    assert mismatched(own, other, 6).weights.tolist() == [0, 0, 0, 0, 1, 2]
