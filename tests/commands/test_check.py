"""`qvltrain check`: its list of bad rows, its figures and its page."""

import base64
import io
import json
import re
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

import qvltrain
from qvltrain.cli import main
from qvltrain.commands.check import run_check
from tests.support import chat, make_config, metrics, read_jsonl, reference, write_picture, write_rows
from tests.support.media_files import write_video

MARKUP = '</div><script>alert("1")</script><img src=x onerror=alert(1)>'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.marked, self.open = [], "", "", None
        self.feed(path.read_text(encoding="utf-8").partition("</style>")[2])

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        self.open = tag

    def handle_endtag(self, tag):
        self.open = None

    def handle_data(self, data):
        self.text += data
        self.marked += data * (self.open == "mark")


def tables(report):
    return {table.title: {row[0]: row[1:] for row in table.rows} for table in report.tables}


def check_command(tmp_path, config, *more):
    (tmp_path / "run.yaml").write_text(json.dumps(config))
    return main(["check", "--config", str(tmp_path / "run.yaml"), *more])


@pytest.mark.parametrize("name", ["rows.txt", "run.yaml"])
def test_the_page_replaces_no_input(tiny_model, tmp_path, capsys, name):
    config = make_config(tiny_model, write_rows(tmp_path / "rows.txt", [chat("a", "b")]), tmp_path / "run")
    assert check_command(tmp_path, config, "--html", str(tmp_path / name)) == 2
    assert capsys.readouterr().err.startswith("qvltrain: --html: ")
    assert [*read_jsonl(tmp_path / "rows.txt"), *read_jsonl(tmp_path / "run.yaml")] == [chat("a", "b"), config]


def test_every_bad_row_is_listed_before_status_2(tiny_model, tmp_path, capsys):
    write_picture(tmp_path / "whole.webp", 200, 200)
    write_picture(tmp_path / "whole.bmp", 200, 200)
    # Its header is sound, so only decoding shows the fault.
    (tmp_path / "cut.bmp").write_bytes((tmp_path / "whole.bmp").read_bytes()[:5000])
    rows = [chat("a", "b", images=["whole.webp"]), chat("a"), chat("a", "b", images=["cut.bmp"]), chat("a", "b" * 999)]
    train = write_rows(tmp_path / "train.jsonl", rows)
    train.write_text(train.read_text() + "\n{broken\n")
    val = write_rows(tmp_path / "val.jsonl", [chat("a", "b"), chat("a", "b", images=["gone\x1b[2J.png"])])
    config = make_config(tiny_model, train, tmp_path / "run", data={"val": [str(val)], "max_length": 500})

    assert check_command(tmp_path, config) == 2
    out, error = capsys.readouterr()
    expected = [(train, 2, "no labelled token"), (train, 3, "picture cut.bmp: image file is truncated")]
    expected += [(train, 4, "1010 tokens exceed"), (train, 6, "not valid JSON"), (val, 2, r"picture gone\x1b[2J.png")]
    listed = out.partition("Bad rows\n")[2].partition("\n\n")[0].splitlines()
    assert len(listed) == len(expected)
    assert all(line.startswith(f"  {file}:{number}: {why}") for line, (file, number, why) in zip(listed, expected))
    assert error.startswith("qvltrain: 5 bad rows") and error.count("\n") == 1
    assert f"{train}:6" in Page(tmp_path / "run" / "check.html").text
    assert check_command(tmp_path, config, "data.on_bad_row=skip") == 0


def test_the_figures_are_those_of_transformers_and_of_training(tiny_model, sft_rows, tmp_path):
    config = make_config(tiny_model, sft_rows, tmp_path, batch={"rows": 5}, trainer={"max_steps": -1})
    found = tables(run_check(qvltrain.load_config(config)))
    processor, rows = reference.load_processor(tiny_model), read_jsonl(sft_rows)
    labels = [reference.encode(processor, row)[1] for row in rows]
    for channel in ("text", "single", "multi"):
        own = [item for item, row in zip(labels, rows) if row["channel"] == channel]
        counts = len(own), sum(map(len, own)), sum(int((item != -100).sum()) for item in own)
        assert found["Tokens per channel (train)"][channel] == [f"{count:,}" for count in counts]
    assert found["Pictures per row (train)"] == {"0": ["4"], "1": ["4"], "2-3": ["4"]}
    assert sum(int(count) for (count,) in found["Picture sizes (train)"].values()) == 14
    for name, (count,) in found["Lengths (train)"].items():
        edges = list(map(int, name.split("-")))
        assert int(count) == sum(edges[0] <= len(item) <= edges[-1] for item in labels)

    qvltrain.fit(config)
    tokens = np.array([record["tokens"] for record in metrics(tmp_path)])
    assert found["Steps"]["steps"] == [str(len(tokens))]
    assert found["Steps"]["packing efficiency"][0].startswith(f"{tokens.sum() / (-(-tokens // 16) * 16).sum():.1%}")


def test_the_page_shows_pictures_boxes_and_labels_and_escapes_text(tiny_model, tmp_path):
    Image.new("RGB", (640, 480), (200, 30, 90)).save(tmp_path / "<b>.png")
    objects = {"ref": ["dog"], "bbox": [[64, 48, 320, 240]]}
    rows = [
        chat(f"{MARKUP} <ref-object>", "猫<bbox>", images=["<b>.png"], objects=objects, channel=MARKUP),
        chat("<video><image>", MARKUP, videos=[write_video(tmp_path / "a.mp4")]),
        chat("a", "b", images=[f"{MARKUP}.png"]),
    ]
    path = write_rows(tmp_path / "<u>.jsonl", rows)
    config = qvltrain.load_config(make_config(tiny_model, path, tmp_path / "run", data={"on_bad_row": "skip"}))
    report = run_check(config, tmp_path / "page.html")
    assert report.warnings == [f"{path}:2: the model reads <image> as plain text (rows: 1)"]

    page = Page(tmp_path / "page.html")
    assert not {"script", "b", "u", "a", "link"} & {tag for tag, _ in page.tags}
    assert page.text.count(MARKUP) == 5
    ending = "<|im_end|>↵\n"
    assert page.marked.endswith(f"1猫<|box_start|>(100,100),(500,500)<|box_end|>{ending}{MARKUP}{ending}")
    assert [found["style"] for _, found in page.tags if found.get("class") == "box"] == [
        "left:10%;top:10%;width:40%;height:40%"
    ]
    sources = [re.fullmatch("data:image/jpeg;base64,(.*)", found["src"])[1] for tag, found in page.tags if tag == "img"]
    assert len(sources) == 3
    assert np.abs(np.asarray(Image.open(io.BytesIO(base64.b64decode(sources[0])))) - (200, 30, 90)).max() < 4


@pytest.mark.parametrize("task", ["embedding", "reranker", "grpo"])
def test_the_other_tasks(tiny_model, tmp_path, task):
    documents = {f"{side}_messages": [chat(side)["messages"]] for side in ("positive", "negative")}
    rows = write_rows(tmp_path / "rows.jsonl", [chat(f"q{n}", solution="1", **documents) for n in range(6)])
    sections = {"grpo": {"num_iterations": 2}} if task == "grpo" else {}
    config = make_config(tiny_model, rows, tmp_path, task=task, trainer={"max_steps": -1}, **sections)
    assert tables(run_check(qvltrain.load_config(config)))["Steps"]["steps"] == ["4" if task == "grpo" else "2"]
    assert ("negative ·" in Page(tmp_path / "check.html").text) == (task != "grpo")


def test_data_without_a_usable_row_fails_even_when_skipping(tiny_model, tmp_path, capsys):
    rows = write_rows(tmp_path / "rows.jsonl", [chat("a"), chat("b")])
    assert check_command(tmp_path, make_config(tiny_model, rows, tmp_path), "data.on_bad_row=skip") == 2
    out, error = capsys.readouterr()
    assert f"{rows}:2" in out and "data.train: no usable row" in error


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("checkpoint.monitor=loss", "Did you mean val/loss?"),
        ("sft.channel_weights={pets: 2}", "sft.channel_weights"),
    ],
)
def test_a_setting_that_fit_refuses_gives_status_2_after_the_report(tiny_model, tmp_path, capsys, setting, message):
    rows = write_rows(tmp_path / "rows.jsonl", [chat("a", "b")])
    assert check_command(tmp_path, make_config(tiny_model, rows, tmp_path, data={"val": [str(rows)]}), setting) == 2
    out, error = capsys.readouterr()
    assert "Sample rows" in out and message in error


def test_thoughts_that_the_template_strips_are_counted(tiny_model, tmp_path):
    turns = ["q", "<think>one</think>a", "q", "<think>two</think>a", "q", "<think>three</think>a"]
    rows = write_rows(tmp_path / "rows.jsonl", [chat(*turns[:count]) for count in (2, 4, 6)])

    def warnings(**data):
        return run_check(qvltrain.load_config(make_config(tiny_model, rows, tmp_path, data=data))).warnings

    (warning,) = warnings(thinking=True)
    assert "rows.jsonl:2: the chat template strips thoughts" in warning and warning.endswith("(thoughts: 3, rows: 2)")
    assert warnings() == warnings(thinking=True, loss_scale="last_round") == []


def test_settings_and_boxes_that_do_not_fit_the_data_are_pointed_out(tiny_model, tmp_path):
    write_picture(tmp_path / "a.png", 64, 64)
    boxes = [0, 0, 65, 64], [100, 100, 500, 500], [0.1, 0.1, 0.5, 0.5]
    rows = [{"Frage": "<bbox>", "img": "a.png", "hint": "x", "objects": {"bbox": [box]}} for box in boxes]
    data = {"columns": {"frage": "query", "img": "images", "hints": "solution"}}
    config = make_config(tiny_model, write_rows(tmp_path / "rows.jsonl", rows), tmp_path, task="grpo", data=data)
    rename, reward, unread, outside, tiny = run_check(qvltrain.load_config(config)).warnings
    assert unread.startswith("Nothing reads the column hint (3 rows")
    assert rename == "data.columns: found no row with the column hints. Did you mean hint?"
    assert "accuracy needs the column solution" in reward
    assert "rows.jsonl:2: a box reaches beyond" in outside and "rows.jsonl:3: a box lies within" in tiny
