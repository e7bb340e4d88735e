"""`mine` against plain loops over transformers' vectors."""

import json
import logging
import shutil

import pytest
import torch
from safetensors.torch import save_file

import qvltrain
from qvltrain.cli import main
from qvltrain.errors import RunFault
from tests.support import make_config, read_jsonl, weights, write_picture, write_rows
from tests.support.corpus import benchmark, embedder, write_beir
from tests.support.launch import launch, on_all_ranks
from tests.support.retrieval import documents_of, encode, pair, query_of, retrieval_rows, said


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("mine")


@pytest.fixture(scope="module")
def documents(folder):
    """Copies, pictures with relative paths, and the text of a query."""
    items = benchmark(folder)
    write_beir(folder, *items)
    return [
        {k: v for k, v in document.items() if k != "title"}
        | {"text": f"{document['title']} {document['text']}".strip()}
        for document in items[0].values()
    ]


@pytest.fixture(scope="module")
def rows(folder, documents):
    """The first and the last share their query."""
    rows = [
        {"anchor": {"text": "two red boxes"}, "positive": documents[9], "negative": [], "channel": "a", "page": 1},
        {"anchor": documents[5], "positive": [documents[3], {"image": "7.png"}], "negative": [documents[8]], "page": 2},
        {"anchor": {"image": "1.png"}, "positive": {"text": "in no corpus"}, "negative": [], "page": 3},
        {"anchor": {"text": "two red boxes"}, "positive": documents[10], "negative": [documents[11]], "page": 4},
    ]
    rows = [
        row | {"positive": row["positive"] if isinstance(row["positive"], list) else [row["positive"]]} for row in rows
    ]
    write_rows(folder / "pairs.jsonl", rows)
    return rows


def config(model, work, **sections):
    config = make_config(model, "", work / "run", task="embedding", batch={"micro_tokens": 300}, **sections)
    return config | {"data": sections.get("data", {})}


def expected_rows(model, folder, rows, corpus, count, margin):
    vector = embedder(model, folder)

    def side(item):
        images = [str(folder / item["image"])] if "image" in item else []
        return {"messages": said("<image>" * len(images) + item.get("text", "")), "images": images}

    expected = []
    for row in rows:
        same = [other for other in rows if other["anchor"] == row["anchor"]]
        seen = [side(item) for other in same for item in [other["anchor"], *other["positive"], *other["negative"]]]

        def cosine(item, row=row):
            return torch.cosine_similarity(vector(row["anchor"]), vector(item), dim=0).item()

        ceiling, found = min(cosine(item) for other in same for item in other["positive"]) - margin, []
        for item in sorted(corpus, key=cosine, reverse=True):
            if any(item.values()) and cosine(item) <= ceiling and side(item) not in seen + found:
                found.append(side(item))
        expected.append(
            (side(row["anchor"]), [*map(side, row["positive"])], [*map(side, row["negative"]), *found[:count]])
        )
    return expected


def sides(file):
    def tagged(item):
        text = item["messages"][0]["content"].removeprefix("<image>")
        return item | {"messages": said("<image>" * len(item["images"]) + text)}

    return [
        (tagged(query_of(row)), *([*map(tagged, documents_of(row, role))] for role in ("positive", "negative")))
        for row in read_jsonl(file)
    ]


def mine_on_all_ranks(config, options):
    return qvltrain.mine(on_all_ranks(config), **options)


@pytest.mark.parametrize(("count", "margin"), [(3, 0.01), (100, -2), (4, 0.1)])
def test_the_nearest_below_the_margin(tiny_model, folder, documents, rows, tmp_path, count, margin):
    files = {"input": folder / "pairs.jsonl", "output": tmp_path / "new/mined.jsonl", "corpus": folder / "corpus.jsonl"}
    output = qvltrain.mine(config(tiny_model, tmp_path), **files, negatives=count, margin=margin)
    assert sides(output) == expected_rows(tiny_model, folder, rows, documents, count, margin)
    assert [(row["page"], row.get("channel")) for row in read_jsonl(output)] == [
        (1, "a"),
        (2, None),
        (3, None),
        (4, None),
    ]


def test_without_a_corpus_the_rows_give_the_documents(tiny_model, folder, rows, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("qvltrain"), "propagate", True)
    monkeypatch.chdir(folder)
    output = qvltrain.mine(config(tiny_model, tmp_path), input=rows, output=tmp_path / "mined.jsonl", margin=-2)
    corpus = [item for row in rows for item in row["positive"] + row["negative"]]
    assert sides(output) == expected_rows(tiny_model, folder, rows, corpus, 5, -2)
    assert "3 of 4 rows got fewer than 5" in caplog.text


def test_a_pair_that_is_labelled_unrelated_does_not_set_the_margin(tiny_model, folder, tmp_path):
    vector, query = embedder(tiny_model, folder), {"text": "q"}
    corpus = [{"text": text} for text in "abcde"]
    corpus.sort(key=lambda item: -torch.cosine_similarity(vector(query), vector(item), dim=0))
    first, second, third, fourth, last = (item["text"] for item in corpus)

    def mined(*rows):
        run = config(tiny_model, tmp_path, embedding={"loss": "contrastive"})
        return read_jsonl(qvltrain.mine(run, input=list(rows), output=tmp_path / "out.jsonl", corpus=corpus, margin=0))

    assert mined(pair("q", first, label=1), pair("q", last, label=0)) == [
        pair("q", first, negatives=[second, third, fourth], label=1),
        pair("q", last, negatives=[second, third, fourth], label=0),
    ]
    assert mined(pair("q", fourth, label=0)) == [pair("q", fourth, negatives=[last], label=0)]


def test_the_command_mines_with_a_checkpoint_and_its_output_trains(tiny_model, folder, documents, rows, tmp_path):
    run = config(tiny_model, tmp_path, data={"train": [str(folder / "pairs.jsonl")]}, optim={"lr": 1e-2})
    final, output = qvltrain.fit(run).final, tmp_path / "mined.jsonl"
    (tmp_path / "run.yaml").write_text(json.dumps(run))
    flags = ["--input", folder / "pairs.jsonl", "--output", output, "--corpus", folder, "--negatives", 2]
    assert main(["mine", "--config", *map(str, [tmp_path / "run.yaml", *flags]), "--margin", "-2"]) == 0
    assert sides(output) == expected_rows(final, folder, rows, documents, 2, -2)
    assert sides(output) != expected_rows(tiny_model, folder, rows, documents, 2, -2)
    for task, settings in (("embedding", {}), ("reranker", {"loss": "listwise"})):
        again = make_config(final, output, tmp_path / task, task=task, trainer={"max_steps": 1}, **{task: settings})
        assert qvltrain.fit(again).metrics["loss"] > 0


def test_a_row_keeps_its_tokens(tiny_model, tmp_path):
    frames = [write_picture(tmp_path / f"frame{n}.png", 64, 64, n) for n in range(2)]
    parts = [
        {"type": "image", "image": frames[0], "resized_height": 96, "resized_width": 96},
        {"type": "text", "text": "x"},
    ]
    rows = [*retrieval_rows(tmp_path, 3), pair("<video>", "p", videos=[frames], system="Find."), pair(parts, "r")]
    rows.append({"query": "q", "pos": ["s"], "prompt": "Seek."})
    file = write_rows(tmp_path / "rows.jsonl", json.loads(json.dumps(rows).replace(f"{tmp_path}/", "")))
    output = qvltrain.mine(config(tiny_model, tmp_path), input=file, output=tmp_path / "mined.jsonl", margin=-2)
    for before, after in zip(rows, read_jsonl(output), strict=True):
        old, new = ([one.identity() for one in encode(tiny_model, row)] for row in (before, after))
        assert new[:-5] == old and len(set(new)) == len(new)


def test_a_corpus_in_memory_and_weights_that_are_not_finite(tiny_model, tmp_path):
    options = {"input": [pair("a", "b")], "output": tmp_path / "mined.jsonl", "corpus": [{"text": "b"}, {"text": "c"}]}
    output = qvltrain.mine(config(tiny_model, tmp_path), **options, margin=-2)
    assert read_jsonl(output) == [pair("a", "b", negatives="c")]
    broken = shutil.copytree(tiny_model, tmp_path / "broken")
    save_file({name: value * torch.nan for name, value in weights(broken).items()}, broken / "model.safetensors")
    with pytest.raises(RunFault, match="not finite"):
        qvltrain.mine(config(broken, tmp_path), **options)
    assert read_jsonl(output) == [pair("a", "b", negatives="c")]


def test_an_empty_document_is_no_negative(tiny_model, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("qvltrain"), "propagate", True)
    (corpus := tmp_path / "corpus.csv").write_text("id,title,text\n1,,\n2,,c\n")
    options = {"input": [pair("a", "b")], "output": tmp_path / "mined.jsonl", "corpus": corpus, "margin": -2}
    assert read_jsonl(qvltrain.mine(config(tiny_model, tmp_path), **options)) == [pair("a", "b", negatives="c")]
    assert "left out for being empty: 1" in caplog.text


def test_two_ranks(tiny_model, folder, documents, rows, tmp_path):
    def case(strategy):
        options = {"input": folder / "pairs.jsonl", "output": tmp_path / strategy, "corpus": folder, "margin": -0.05}
        return mine_on_all_ranks, config(tiny_model, tmp_path, parallel={"strategy": strategy}), options

    results = launch(tmp_path, 2, {strategy: case(strategy) for strategy in ("ddp", "fsdp")})
    expected = expected_rows(tiny_model, folder, rows, documents, 5, -0.05)
    assert sides(results["ddp"][0]) == sides(results["fsdp"][0]) == expected


def test_a_bad_row_is_named_or_skipped(tiny_model, tmp_path):
    files = {"input": write_rows(tmp_path / "rows.jsonl", [pair("a", "b"), {"anchor": "c"}, pair("d", "e")])}
    files["output"] = tmp_path / "mined.jsonl"
    with pytest.raises(qvltrain.UserError, match=r"rows.jsonl:2: .*no positive"):
        qvltrain.mine(config(tiny_model, tmp_path), **files)
    assert not files["output"].exists()
    qvltrain.mine(config(tiny_model, tmp_path, data={"on_bad_row": "skip"}), **files, margin=-2)
    assert read_jsonl(files["output"]) == [pair("a", "b", negatives="e"), pair("d", "e", negatives="b")]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"negatives": 0}, "--negatives"),
        ({"margin": float("nan")}, "--margin"),
        ({"corpus": "gone.jsonl"}, "--corpus: gone.jsonl: no such file"),
        ({"corpus": "empty.jsonl"}, "^no usable row: empty.jsonl is empty"),
        ({"output": "rows.jsonl"}, "--output: .* is read"),
        ({"output": "mined.parquet"}, "--output: .* name a .jsonl file"),
        ({"output": "run.yaml"}, "--output: .* name a .jsonl file"),
        ({"output": "."}, "--output: .* is a folder"),
        ({"overrides": ["task=reranker"]}, "task: .*embedder"),
    ],
)
def test_refusals(tiny_model, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "rows.jsonl", [pair("a", "b")])
    write_rows(tmp_path / "empty.jsonl", [])
    with pytest.raises(qvltrain.UserError, match=message):
        qvltrain.mine(config(tiny_model, tmp_path), **{"input": "rows.jsonl", "output": "mined.jsonl"} | options)
    assert read_jsonl("rows.jsonl") == [pair("a", "b")]
