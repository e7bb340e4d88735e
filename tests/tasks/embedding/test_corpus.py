"""Validation on a corpus gives pytrec_eval's numbers for transformers' vectors."""

import json
import logging
import random
import re
import shutil

import pytest

import qvltrain
from qvltrain.cli import main
from qvltrain.commands.check import run_check
from qvltrain.tasks.embedding.corpus import trec_metrics
from qvltrain.tasks.embedding.spec import EmbeddingConfig
from tests.support import make_config, metrics, write_picture, write_rows
from tests.support.corpus import DEPTHS, benchmark, embedder, expected_metrics, pytrec_means, write_beir, write_vidore
from tests.support.launch import launch, on_all_ranks
from tests.support.retrieval import pair

WIDTHS = {"": 64, "/dim64": 64, "/dim8": 8}
LAYOUTS = [("ddp", 1), ("fsdp", 1), ("zero1", 1), ("zero2", 1), ("zero3", 1), ("fsdp", 2)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("beir")


@pytest.fixture(scope="module")
def items(folder):
    items = benchmark(folder)
    write_beir(folder, *items)
    return items


@pytest.fixture(scope="module")
def vector(tiny_model, folder, items):
    return embedder(tiny_model, folder)


@pytest.fixture
def copy(folder, items, tmp_path):
    return shutil.copytree(folder, tmp_path / "copy")


def config(model, source, work, settings=None, data=None, **sections):
    work.mkdir(exist_ok=True)
    pairs = write_rows(work / "pairs.jsonl", [pair("a cat", "two"), pair("red", "boxes"), pair("left", "tree")])
    sections |= {"embedding": DEPTHS | {"mrl_dims": {64: 1, 8: 1}} | (settings or {}), "batch": {"micro_tokens": 300}}
    return make_config(
        model, pairs, work / "run", task="embedding", data={"val": [str(source)]} | (data or {}), **sections
    )


def validate(config):
    return qvltrain.validate(on_all_ranks(config))


@pytest.mark.parametrize("seed", range(10))
def test_metrics_of_any_ranking(seed):
    rng, names = random.Random(seed), list(map(str, range(30)))
    grades = {name: rng.randint(0, 1 + seed % 4) for name in rng.sample(names, 1 + 2 * seed)}
    ranking = rng.sample(names, rng.randint(1, 30))
    expected = pytrec_means({"q": {name: -float(n) for n, name in enumerate(ranking)}}, {"q": grades}, **DEPTHS)
    assert trec_metrics(ranking, grades, EmbeddingConfig(**DEPTHS)) == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("ignore", [False, True])
def test_beir(tiny_model, folder, items, vector, tmp_path, ignore, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("qvltrain"), "propagate", True)
    found = qvltrain.validate(config(tiny_model, folder, tmp_path, {"ignore_identical_ids": ignore}))
    assert found == pytest.approx(expected_metrics(vector, *items, WIDTHS, ignore), abs=1e-12)
    assert "1 relevant documents count as never found" in caplog.text


def test_a_tie_across_the_depth_of_the_search(tiny_model, folder, items, vector, tmp_path):
    found = qvltrain.validate(config(tiny_model, folder, tmp_path, {"recall_at": [1], "ndcg_at": [2]}))
    expected = expected_metrics(vector, *items, WIDTHS)
    assert len(found) == 9 and found == pytest.approx({name: expected[name] for name in found}, abs=1e-12)


@pytest.mark.parametrize("dash", "-_")
def test_vidore(tiny_model, items, vector, tmp_path, dash):
    pictures = {str(n): write_picture(tmp_path / f"{n}.png", 64, 64, n % 9) for n in range(11)}
    grades = {"0": {"0": 1, "3": 2}, "1": {"10": 1}, "2": {"1": 1}}
    source = write_vidore(tmp_path / "vidore", pictures, items[1], grades, dash)
    # Pages 9 and 10 are copies of 0 and 1.
    documents = {name: {"image": pictures[str(int(name) % 9)]} for name in pictures}
    expected = expected_metrics(vector, documents, items[1], grades, WIDTHS)
    assert qvltrain.validate(config(tiny_model, source, tmp_path)) == pytest.approx(expected, abs=1e-12)


def test_two_ranks(tiny_model, folder, items, vector, tmp_path):
    def case(strategy, sequence):
        parallel = {"strategy": strategy, "sequence": sequence}
        return validate, config(tiny_model, folder, tmp_path / f"{strategy}{sequence}", parallel=parallel)

    results = launch(tmp_path, 2, {layout: case(*layout) for layout in LAYOUTS})
    expected = pytest.approx(expected_metrics(vector, *items, WIDTHS), abs=1e-12)
    assert {layout: results[layout] for layout in LAYOUTS} == dict.fromkeys(LAYOUTS, [expected] * 2)


def test_the_monitor_keeps_the_best(tiny_model, folder, items, tmp_path):
    name = "val/ndcg@10/dim8"
    result = qvltrain.fit(config(tiny_model, folder, tmp_path, checkpoint={"monitor": name}))
    values = [record[name] for record in metrics(result.output_dir)]
    best = json.loads((result.output_dir / "checkpoints/best.json").read_text())
    assert len(set(values)) > 1 and (best["step"], best["value"]) == (1 + values.index(max(values)), max(values))
    assert values[-1] == pytest.approx(expected_metrics(embedder(result.final, folder), *items, WIDTHS)[name])
    with pytest.raises(qvltrain.UserError, match="logs no val/loss"):
        qvltrain.fit(config(tiny_model, folder, tmp_path / "loss", checkpoint={"monitor": "val/loss"}))


def test_dev_comes_before_test_unless_a_split_is_named(tiny_model, copy, items, vector, tmp_path):
    (copy / "qrels/dev.tsv").write_bytes("\ufeffquery-id\tcorpus-id\tscore\r\n0\t3\t1\r\n\r\n".encode())
    for source, grades in ((copy, {"0": {"3": 1}}), (f"{copy}@test", items[2])):
        expected = expected_metrics(vector, *items[:2], grades, WIDTHS)
        assert qvltrain.validate(config(tiny_model, source, tmp_path)) == pytest.approx(expected, abs=1e-12)


def test_a_skipped_document_is_never_found(tiny_model, copy, items, vector, tmp_path):
    (copy / "4.png").unlink()
    with pytest.raises(qvltrain.UserError, match=r"corpus.jsonl:5: picture 4.png: no such file"):
        qvltrain.validate(config(tiny_model, copy, tmp_path))
    documents = {name: document for name, document in items[0].items() if name != "4"}
    found = qvltrain.validate(config(tiny_model, copy, tmp_path, data={"on_bad_row": "skip"}))
    assert found == pytest.approx(expected_metrics(vector, documents, *items[1:], WIDTHS), abs=1e-12)


@pytest.mark.parametrize(
    ("file", "line", "message"),
    [
        ("corpus.jsonl", '{"_id": 3, "text": "x"}', r"corpus.jsonl:20: .*corpus.jsonl:4 has the id 3 too"),
        ("corpus.jsonl", '{"text": "x"}', "corpus.jsonl:20: the document has no id"),
        ("corpus.jsonl", '{"_id": "x", "body": "x"}', "corpus.jsonl:20: no text, image, video or messages"),
        ("queries.jsonl", '{"text": "x"}', "queries.jsonl:8: the query has no id"),
        ("qrels/test.tsv", "0\t3\t0.5", "test.tsv:27: score: expected a whole number"),
        ("qrels/test.tsv", "4\t3\t1", "test.tsv:27: the document 3 has two scores"),
    ],
)
def test_bad_files(tiny_model, copy, tmp_path, file, line, message):
    (copy / file).write_text(f"{(copy / file).read_text()}{line}\n")
    with pytest.raises(qvltrain.UserError, match=message):
        qvltrain.validate(config(tiny_model, copy, tmp_path))


def test_qrels_without_a_header_are_told_which(tiny_model, copy, tmp_path):
    (copy / "qrels/test.tsv").write_text("0\t3\t1\n")
    with pytest.raises(
        qvltrain.UserError, match=r"test.tsv:1: .*header with the columns query-id, corpus-id and score"
    ):
        qvltrain.validate(config(tiny_model, copy, tmp_path))


def test_queries_whose_ids_are_not_those_of_the_qrels(tiny_model, copy, tmp_path):
    (copy / "qrels/test.tsv").write_text("query-id\tcorpus-id\tscore\nQ0\t3\t1\n")
    with pytest.raises(qvltrain.UserError, match=r"no query in .*queries.jsonl has an id of the qrels, such as Q0"):
        qvltrain.validate(config(tiny_model, copy, tmp_path))


def test_a_corpus_stands_alone(tiny_model, folder, items, tmp_path):
    with pytest.raises(qvltrain.UserError, match="must be its only entry"):
        qvltrain.validate(config(tiny_model, folder, tmp_path, data={"val": [str(folder), "more.jsonl"]}))


def test_check_matches_the_ids(tiny_model, copy, tmp_path):
    settings = qvltrain.load_config(config(tiny_model, copy, tmp_path))
    (copy / "qrels/test.tsv").write_text((copy / "qrels/test.tsv").read_text() + "gone\t3\t1\n")
    assert any("queries are not evaluated" in warning for warning in run_check(settings).warnings)
    (copy / "corpus.jsonl").write_text((copy / "corpus.jsonl").read_text() + '{"_id": 3, "text": "x"}\n')
    with pytest.raises(qvltrain.UserError, match="has the id 3 too"):
        run_check(settings)


def test_check_reads_the_corpus(tiny_model, folder, items, tmp_path, capsys):
    (tmp_path / "run.yaml").write_text(json.dumps(config(tiny_model, folder, tmp_path)))
    assert main(["check", "--config", str(tmp_path / "run.yaml")]) == 0
    assert re.search(r"channel \(val\)\n.*\n +\(none\) +25 ", capsys.readouterr().out)
