"""`predict` for embedders and rerankers, against transformers."""

import pytest
import torch
import torch.nn.functional as F

import qvltrain
from qvltrain import UserError
from tests.support import read_jsonl, reference, retrieval


@pytest.fixture
def predict(tiny_model, tmp_path):
    """In passes that are smaller than some rows."""

    def run(task, rows, *overrides, **options):
        config = {"task": task, "output_dir": tmp_path / "run", "model": {"path": tiny_model}}
        config |= {"batch": {"micro_tokens": 400}, "trainer": {"accelerator": "cpu"}}
        assert qvltrain.predict(config, overrides, input=rows, output=tmp_path / "out.jsonl", **options) == {}
        return read_jsonl(tmp_path / "out.jsonl")

    return run


@pytest.fixture(scope="module")
def theirs(tiny_model):
    return reference.load_model(tiny_model).requires_grad_(False), reference.load_processor(tiny_model)


def text(words):
    return {"messages": retrieval.said(words), "images": []}


def test_an_embedder_writes_unit_vectors(predict, theirs, tmp_path):
    rows = retrieval.retrieval_rows(tmp_path, 4)
    items = [*map(retrieval.query_of, rows), text("Cats They purr."), text("a door"), text("why?")]
    rows += [{"_id": "d1", "title": "Cats", "text": "They purr."}, {"anchor": "a door"}, {"query": "why?"}]
    items.append(text("Dogs"))
    rows.append({"_id": "d2", "title": "Dogs", "text": None})
    lines = predict("embedding", rows)
    vectors = torch.tensor([line.pop("embedding") for line in lines])
    expected = F.normalize(torch.stack([retrieval.embedding(*theirs, item) for item in items]))
    assert lines == rows and (vectors - expected).abs().max() < 1e-5


def test_a_reranker_scores_every_document(predict, theirs, tmp_path):
    rows = retrieval.retrieval_rows(tmp_path, 3)
    asked = [
        (retrieval.query_of(row), retrieval.documents_of(row, "positive") + retrieval.documents_of(row, "negative"))
        for row in rows
    ]
    rows.append({"query": "a door", "documents": ["red", "a cat"]})
    asked.append((text("a door"), [text("red"), text("a cat")]))
    for line, (query, documents) in zip(predict("reranker", rows), asked, strict=True):
        expected = [float(retrieval.relevance(*theirs, query, document)) for document in documents]
        assert line["scores"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("task", "row", "overrides", "options", "message"),
    [
        ("embedding", {"text": " "}, [], {}, "--input:1: there is nothing to embed"),
        ("embedding", {"text": "a"}, ["predict.engine=vllm"], {}, "predict: this section is for tasks that write"),
        ("embedding", {"text": "a"}, [], {"html": "page.html"}, "--html: the page shows written answers"),
        ("reranker", {"query": "a", "documents": ["b"], "neg": ["c"]}, [], {}, "the columns documents and neg"),
    ],
)
def test_what_would_be_ignored_is_refused(predict, task, row, overrides, options, message):
    with pytest.raises(UserError, match=message):
        predict(task, [row], *overrides, **options)
