"""`predict` against transformers, and its file after a kill, a bad row or a change."""

import csv
import html
import json
import logging
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import jiwer
import pyarrow
import pyarrow.parquet
import pytest
import yaml
from PIL import Image
from safetensors.torch import load_file, save_file

import qvltrain
from qvltrain import UserError
from qvltrain.cli import main
from qvltrain.commands.predict import rounds
from qvltrain.generation import generate
from tests.support import ROOT, chat, mixed_rows, read_jsonl, reference, write_picture, write_rows
from tests.support.launch import launch, on_all_ranks
from tests.support.media_files import all_frames, write_video
from tests.support.vllm import vllm_environment  # noqa: F401

NEW_TOKENS = 8


def settings(model, folder, **sections):
    """There is no `data.train`."""
    trainer = {"accelerator": "cpu", "enable_progress_bar": False}
    least = {"output_dir": str(folder / "run"), "model": {"path": str(model)}, "trainer": trainer}
    return least | {"validation": {"max_new_tokens": NEW_TOKENS}} | sections


@pytest.fixture(scope="module")
def model(untied_model, tmp_path_factory):
    """With larger weights, its answers depend on the whole prompt; and some of them end early."""
    folder = shutil.copytree(untied_model, tmp_path_factory.mktemp("lively") / "model")
    tensors = load_file(folder / "model.safetensors")
    for name, value in tensors.items():
        value *= 6 if "language_model.layers" in name and value.ndim == 2 else 1
    tensors["lm_head.weight"][reference.load_processor(folder).tokenizer.convert_tokens_to_ids("<|im_end|>")] *= 2
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def job(model, tmp_path_factory):
    """Rows with text, pictures and video, with answers and without, and what transformers generates for each."""
    folder = tmp_path_factory.mktemp("job")
    rows = mixed_rows(folder, 8)
    for number, row in enumerate(rows):
        row["images"] = [write_picture(path, 64, 96, seed) for seed, path in enumerate(row["images"], 3 * number)]
    rows += [
        chat("What else?", id=7),
        chat("<video>What moves?", "a cat", videos=[write_video(folder / "a.mp4", 4, 2)]),
    ]
    return write_rows(folder / "rows.jsonl", rows), rows, list(greedy(model, rows))


def greedy(folder, rows):
    model, processor = reference.load_model(folder), reference.load_processor(folder)
    stops = processor.tokenizer.convert_tokens_to_ids(["<|im_end|>", "<|endoftext|>"])
    for row in rows:
        asked = row["messages"][: -1 if row["messages"][-1]["role"] == "assistant" else None]
        parts = {"<image>": {"type": "image"}, "<video>": {"type": "video"}}
        messages = [
            one | {"content": [parts.get(t, {"type": "text", "text": t}) for t in re.split("(<.*?>)", one["content"])]}
            for one in asked
        ]
        media = {"images": [Image.open(path) for path in row["images"]]} if row.get("images") else {}
        if row.get("videos"):
            metadata = {"fps": 2, "total_num_frames": 4, "frames_indices": [0, 1, 2, 3]}
            media = {"videos": [all_frames(row["videos"][0])], "video_metadata": [metadata], "do_sample_frames": False}
        text = processor.apply_chat_template(messages, add_generation_prompt=True)
        inputs = processor(text=[text], do_resize=False, return_tensors="pt", **media)
        ids = model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=stops)
        ids = ids[0, inputs["input_ids"].shape[1] :].tolist()
        text = processor.tokenizer.decode(ids)
        yield ids, re.sub(r"<\|(im_start|im_end|endoftext|vision_start|vision_end|image_pad|video_pad)\|>", "", text)


def config_of(model, folder):
    validation = {"max_new_tokens": NEW_TOKENS, "metrics": ["cer", "length"]}
    return settings(model, folder, data={"video_min_tokens": 1}, validation=validation)


def assert_as_transformers(output, job, metrics):
    _, rows, expected = job
    answers = [row["messages"][-1]["content"] if len(row["messages"]) > 1 else None for row in rows]
    lines = read_jsonl(output)
    assert lines == [
        row | {"response": text, "labels": known} for row, (_, text), known in zip(rows, expected, answers)
    ]
    assert [list(line)[-2:] for line in lines] == [["response", "labels"]] * len(rows)
    journal = read_jsonl(output.with_name(f".{output.name}.journal"))[1:]
    assert [ids for *_, ids in journal] == [ids for ids, _ in expected]
    scored = [(known, text, len(ids)) for known, (ids, text) in zip(answers, expected) if known is not None]
    known, given, lengths = map(list, zip(*scored))
    assert metrics["cer"] == pytest.approx(jiwer.cer(known, given))
    assert metrics["length"] == pytest.approx(-sum(lengths) / len(lengths) / NEW_TOKENS)


def test_predictions_are_transformers_token_for_token(model, job, tmp_path, monkeypatch):
    lengths, distinct = {len(ids) for ids, _ in job[2]}, {text for _, text in job[2]}
    assert len(lengths) > 1 and len(distinct) > 6, "the model must tell the rows apart"
    monkeypatch.setattr(generate, "MAX_SEQUENCES", 3)
    output = tmp_path / "new/out.jsonl"
    metrics = qvltrain.predict(config_of(model, tmp_path), ["data.workers=2"], input=job[0], output=output)
    assert_as_transformers(output, job, metrics)
    validated = qvltrain.validate(
        config_of(model, tmp_path),
        [f"data.{part}=[{job[0]}]" for part in ("train", "val")] + ["validation.generate=true", "data.on_bad_row=skip"],
    )
    assert {f"val/{name}": value for name, value in metrics.items()}.items() <= validated.items()


def on_a_rank(config, source, output, overrides=(), rows_ahead=4096):
    generate.MAX_SEQUENCES, rounds.SECONDS_PER_ROUND, rounds.MOST_ROWS_AHEAD = 2, 0.0, rows_ahead
    return qvltrain.predict(on_all_ranks(config), overrides, input=source, output=output)


def validating(config, source, overrides):
    sources = [f"data.{part}=[{source}]" for part in ("train", "val")]
    return qvltrain.validate(
        on_all_ranks(config), [*sources, "validation.generate=true", "data.on_bad_row=skip", *overrides]
    )


def test_two_ranks_give_the_same(model, job, tmp_path):
    config, (source, rows, _) = config_of(model, tmp_path), job
    broken = write_rows(tmp_path / "broken.jsonl", [*rows[:3], chat("<image>", images=["gone.png"]), *rows[4:]])
    cases = {
        "whole": (on_a_rank, config, source, tmp_path / "whole.jsonl"),
        "stopped": (on_a_rank, config, broken, tmp_path / "out.jsonl"),
        "continued": (on_a_rank, config, source, tmp_path / "out.jsonl", (), 0),
        "validated": (validating, config, source, ["parallel.strategy=fsdp", "parallel.sequence=2", "batch.rows=5"]),
    }
    results = launch(tmp_path, 2, cases)
    with pytest.raises(UserError, match=r"broken\.jsonl:4: .*gone\.png"):
        results["stopped"]
    for name, file in (("whole", "whole.jsonl"), ("continued", "out.jsonl")):
        assert results[name][0] == results[name][1]
        assert_as_transformers(tmp_path / file, job, results[name][0])
    assert "has 3 of 10 rows already" in results.log()
    assert {f"val/{name}": value for name, value in results["whole"][0].items()}.items() <= results["validated"][
        1
    ].items()


@pytest.fixture
def plain(model, tmp_path):
    """Five short rows, and a function that predicts them."""
    rows = [{"Question": f"Is {number} odd?", "answer": ["no", "yes"][number % 2]} for number in range(5)]
    source, output = write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "out.jsonl"

    def predict(*overrides, input=source, **options):
        return qvltrain.predict(settings(model, tmp_path), overrides, input=input, **{"output": output} | options)

    return rows, source, output, predict


def test_every_format_gives_the_same_lines(plain, tmp_path):
    rows, _, output, predict = plain
    predict()
    assert [line["Question"] for line in read_jsonl(output)] == [row["Question"] for row in rows]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    with open(tmp_path / "rows.csv", "w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    for number, source in enumerate([tmp_path / "rows.parquet", tmp_path / "rows.csv", rows]):
        predict(input=source, output=tmp_path / f"{number}.jsonl")
        assert (tmp_path / f"{number}.jsonl").read_bytes() == output.read_bytes()


@pytest.mark.parametrize("cut", [1, 100, -1, None])
def test_a_file_that_was_cut_anywhere_is_finished(plain, monkeypatch, cut):
    _, _, output, predict = plain
    metrics, whole = predict("validation.metrics=[cer]"), output.read_bytes()
    output.write_bytes(whole[:cut])
    started, start = [], generate.Request
    monkeypatch.setattr(generate, "Request", lambda prompt, row: started.append(row) or start(prompt, row=row))
    assert predict("validation.metrics=[cer]") == metrics and output.read_bytes() == whole
    assert started == list(range(whole[:cut].count(b"\n"), 5))


def test_what_is_not_this_jobs_file_is_left_alone(plain, tmp_path, untied_model):
    rows, source, output, predict = plain
    predict()
    written = output.read_bytes()
    (other := tmp_path / "other.jsonl").write_bytes(written)
    for overrides, options, message in [
        ([f"model.path={untied_model}"], {}, "made with another model"),
        (["data.system=Be brief."], {}, "made with another data.system"),
        ([], {"input": rows[::-1]}, r"out\.jsonl:1 is of another row than --input:1"),
        ([], {"input": rows[:2]}, "has more rows than the input"),
        ([], {"output": other}, "has no record of how it was written"),
        ([], {"output": source}, "--output: .* is read or written"),
        ([], {"output": tmp_path / "out.csv"}, "--output: .* name a .jsonl file"),
        ([], {"html": other}, "--html: .* name a .html file"),
        ([], {"output": tmp_path / "both", "html": tmp_path / "both"}, "--html: .* is read or written"),
        ([], {"output": tmp_path}, "is a folder"),
        ([], {"input": tmp_path / "none.jsonl"}, "--input: .* no such file"),
        (["predict.tensor_parallel=2"], {}, "predict.tensor_parallel: has no effect"),
    ]:
        with pytest.raises(UserError, match=message):
            predict(*overrides, **options)
    assert output.read_bytes() == other.read_bytes() == written and read_jsonl(source) == rows
    output.write_bytes(written.replace(b"Is 1", b"Is I"))
    with pytest.raises(UserError, match=r"out\.jsonl:2 is not as it was written"):
        predict()


def test_a_bad_row_is_named_and_keeps_its_line(plain, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("qvltrain"), "propagate", True)
    rows, source, output, predict = plain
    (tmp_path / "cut.png").write_bytes(Path(write_picture(tmp_path / "cut.png", 64, 64)).read_bytes()[:200])
    write_rows(source, [rows[0], {"query": "<image>", "image": "cut.png"}, rows[2] | {"labels": "mine"}])
    source.write_text(source.read_text() + "\n{oops\n")
    with pytest.raises(UserError, match=r"rows\.jsonl:2: .*cut\.png.*data\.on_bad_row=skip"):
        predict()
    assert len(read_jsonl(output)) == 1
    assert predict("data.on_bad_row=skip") == {"exact_match": 0}
    lines = read_jsonl(output)
    assert [("error" in line, line["response"] is None) for line in lines] == [(False, False), (True, True)] * 2
    assert lines[1]["image"] == "cut.png" and f"Skipped {source}:5" in caplog.text
    assert "the input's column labels gives way" in caplog.text


def test_columns_that_the_model_does_not_see_are_named_once(model, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("qvltrain"), "propagate", True)
    caplog.set_level(logging.INFO, "qvltrain")
    rows = [{"question": "Hi"}, *[{"question": "Which?", "imgs": ["a.png"], "gold": "1"}] * 2]
    assert qvltrain.predict(settings(model, tmp_path), input=rows, output=tmp_path / "out.jsonl") == {}
    assert re.findall(r"\S+ the model does not see [^.]*", caplog.text) == [
        "--input:2: the model does not see the column 'imgs', the column 'gold'"
    ]
    assert "validation.metrics scored no row" in caplog.text


def test_a_solution_is_named_only_where_nothing_is_scored_against_it(model, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("qvltrain"), "propagate", True)
    rows = [chat("Which?", solution="1"), chat("Which?", "2", solution="1")]
    qvltrain.predict(settings(model, tmp_path), input=rows, output=tmp_path / "out.jsonl")
    assert re.findall(r"(\S+) the model does not see the column 'solution'", caplog.text) == ["--input:2:"]


def test_the_page_has_the_worst_rows_first_with_their_boxes_and_no_markup(model, tmp_path, monkeypatch):
    picture, attack = write_picture(tmp_path / "a.png", 200, 100), '<script>alert("&")</script>'
    objects = {"ref": ["cat"], "bbox": [[20, 10, 120, 60]]}
    rows = [chat(f"<image>Where is <ref-object>? {attack}", "<bbox>", images=[picture], objects=objects)] * 3
    replies = ["(100,100),(600,600)", f"(100,100),(600,350) {attack}", "(100,100),(600,500)"]
    tokenizer = reference.load_processor(model).tokenizer

    def scripted(self, requests, sampling):
        yield [(n, [generate.Completion(tokenizer.encode(replies[n]), [], False)]) for n, _ in enumerate(requests)]

    monkeypatch.setattr(generate.Generator, "stream", scripted)
    config = settings(model, tmp_path, validation={"metrics": ["iou"]})
    metrics = qvltrain.predict(config, input=rows, output=tmp_path / "out.jsonl", html=tmp_path / "page.html")
    assert metrics == {"iou": pytest.approx((1 + 0.5 + 0.8) / 3)}
    assert read_jsonl(tmp_path / "out.jsonl")[0]["labels"] == "<|box_start|>(100,100),(600,600)<|box_end|>"
    page = (tmp_path / "page.html").read_text()
    assert re.findall(r"<h3>--input:(\d)", page) == ["2", "3", "1"]
    assert "<script" not in page and page.count(html.escape(attack)) == 4 and page.count("data:image/jpeg") == 3
    assert re.findall(r'class="(box[^"]*)" style="left:10%;top:10%;width:50%;height:(\d+)%', page)[:2] == [
        ("box known", "50"),
        ("box", "25"),
    ]


def test_the_command_serves_a_grpo_run_from_its_checkpoint(model, tmp_path, capsys):
    (tmp_path / "own.py").write_text(
        "def size(completions, solution, level):\n    return [n * len(s) for n, s in zip(level, solution)]"
    )
    rows = write_rows(tmp_path / "rows.jsonl", [chat(f"Say {n}", solution="x" * n, level=n) for n in (1, 2, 3)])
    grpo = {"rewards": ["cer"], "num_generations": 4, "max_completion_length": 3, "rollout": {"engine": "builtin"}}
    config = settings(model, tmp_path, task="grpo", grpo=grpo, optim={"lr": 0.1})
    config["model"]["lora"] = {"rank": 2}
    final = qvltrain.fit(
        config, [f"data.train=[{rows}]", "checkpoint.merge_lora=true", "grpo.rewards=[anls,cer]"]
    ).final
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(config))
    arguments = ["--config", tmp_path / "run.yaml", "--input", rows, "--output", tmp_path / "out.jsonl"]
    assert main(["predict", *map(str, arguments), f"validation.metrics=[{tmp_path}/own.py:size]"]) == 0
    assert json.loads(capsys.readouterr().out) == {"size": pytest.approx(14 / 3)}
    lines = read_jsonl(tmp_path / "out.jsonl")
    trained, untrained = ([text for _, text in greedy(folder, lines)] for folder in (final, model))
    assert [line["response"] for line in lines] == trained != untrained and lines[0]["labels"] is None


@pytest.mark.slow
def test_a_killed_job_goes_on(model, tmp_path):
    source = write_rows(tmp_path / "rows.jsonl", [chat(f"What is {number} squared?") for number in range(3000)])
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(settings(model, tmp_path)))
    output = tmp_path / "out.jsonl"
    command = [sys.executable, "-m", "qvltrain", "predict", "--config", tmp_path / "run.yaml", "--input", source]
    command += ["--output", output, "trainer.enable_progress_bar=true"]
    with subprocess.Popen(command, cwd=ROOT) as process:
        while process.poll() is None and not (output.exists() and output.stat().st_size):
            time.sleep(0.01)
        process.send_signal(signal.SIGKILL)
    assert 0 < output.read_bytes().count(b"\n") < 3000
    again = subprocess.run([*command, "trainer.devices=2"], cwd=ROOT, capture_output=True, text=True)
    assert (again.returncode, again.stdout) == (0, "") and "3,000/3,000 rows" in again.stderr, again.stderr
    qvltrain.predict(tmp_path / "run.yaml", input=source, output=tmp_path / "whole.jsonl")
    assert read_jsonl(output) == read_jsonl(tmp_path / "whole.jsonl")


@pytest.mark.vllm
@pytest.mark.usefixtures("vllm_environment")
def test_vllm_predicts_the_same(model, job, tmp_path):
    config, source = config_of(model, tmp_path) | {"predict": {"engine": "vllm", "max_model_len": 256}}, job[0]
    metrics = qvltrain.predict(config, input=source, output=tmp_path / "one.jsonl")
    assert_as_transformers(tmp_path / "one.jsonl", job, metrics)
    cases = {"split": (on_a_rank, config, source, tmp_path / "two.jsonl", ["predict.tensor_parallel=2"])}
    assert_as_transformers(tmp_path / "two.jsonl", job, launch(tmp_path, 2, cases)["split"][0])
