"""The cache keeps to its size, and takes nothing that a job or a run needs."""

import gc
import gzip
import json
import os
import shutil

import lightning as L
import numpy as np
import pytest

import qvltrain
from qvltrain.data.batches import index as index_module
from qvltrain.data.cache_pruning import Lease
from qvltrain.data.chat import tokenizer
from qvltrain.data.files import rows as rows_module
from qvltrain.data.media import locate
from qvltrain.errors import UserError
from qvltrain.models.vocabulary import load_tokenizer
from tests.support import chat, make_config, metrics, write_picture, write_rows
from tests.support.media_files import index_of, make_encoder

NOTHING = 1e-12  # GiB


def stored(folder, name, age):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(bytes(100))
    os.utime(path, (1e9 - age, 1e9 - age))
    return path


def test_the_oldest_of_our_own_files_go_first(tmp_path):
    key = "0" * 32
    names = [f"rows-{key}.txt", f"media/00/{key}", f"index-{key}.npz", f"rows-{key}.txt.{key}.partial"]
    ours = [stored(tmp_path, name, age) for age, name in enumerate(names)]
    theirs = [stored(tmp_path, name, 99) for name in ("rows-mine.txt", "media/00/cat.png", "notes")]
    lease = Lease(tmp_path)
    lease.keep_only([], 250, lambda path: False)
    lease.release()
    assert [path.exists() for path in ours + theirs] == [True, True, False, False, True, True, True]


def test_a_job_keeps_its_files_until_it_ends(tiny_model, tmp_path, monkeypatch):
    picture = tmp_path / "cat.png"
    write_picture(picture, 64, 64)
    monkeypatch.setattr(locate, "_download", lambda url, file, *_: file.write(picture.read_bytes()))
    cache = tmp_path / "cache"

    def another_job():
        index_of(tiny_model, [chat("other", "job")], cache_dir=cache, cache_gib=NOTHING)
        return {path for path in cache.rglob("*") if path.is_file()}

    running = index_of(tiny_model, [chat("q", "a", image="http://127.0.0.1/cat.png")], cache_dir=cache)
    files = {path for pattern in ("index-*", "rows-*", "run-*", "media/*/*") for path in cache.glob(pattern)}
    assert len(files) == 4 and files <= another_job()
    del running
    gc.collect()
    indexing = Lease(cache)
    assert files <= another_job()
    indexing.release()
    assert not files & another_job()


def test_a_tokenizer_is_built_once_unless_its_files_change_or_its_copy_is_damaged(tiny_model, tmp_path, monkeypatch):
    model, cache, built = shutil.copytree(tiny_model, tmp_path / "model"), tmp_path / "cache", []
    monkeypatch.setattr(tokenizer, "load_tokenizer", lambda *a: built.append(a) or load_tokenizer(*a))

    def what_it_gives():
        encoder = make_encoder(model, [chat("q", "a")], cache_dir=cache)
        index_module.load_indexes(encoder)
        made, text = encoder.template.tokenizer, "é <|im_end|>  <|box_start|>"
        return repr(made.style), made.words is None, made.encode([text]), made.encode_trusted(text)

    first = what_it_gives()
    assert what_it_gives() == first and len(built) == 1
    (stored_copy,) = cache.glob("tokenizer-*")
    os.truncate(stored_copy, stored_copy.stat().st_size - 10)
    assert what_it_gives() == first and what_it_gives() == first and len(built) == 2
    with open(model / "chat_template.jinja", "a") as file:
        file.write("{# edited #}")
    assert "edited" in what_it_gives()[0]


def test_a_job_that_fails_holds_nothing(tiny_model, tmp_path):
    with pytest.raises(UserError, match="no messages"):
        index_of(tiny_model, [{}], cache_dir=tmp_path)
    (left,) = tmp_path.glob("rows-*")
    index_of(tiny_model, [chat("q", "a")], cache_dir=tmp_path, cache_gib=NOTHING)
    assert not left.exists()


class Crash(L.Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch.number == 3:
            raise ZeroDivisionError


@pytest.fixture
def interrupted(tiny_model, tmp_path):
    """The config of a run that stopped at step 3, and started without its second row, whose picture is missing."""
    rows = [chat("q", "a" * number, image="late.png" if number == 2 else None) for number in range(1, 8)]
    (tmp_path / "rows.jsonl.gz").write_bytes(gzip.compress(write_rows(tmp_path / "plain", rows).read_bytes()))
    sections = {"batch": {"rows": 2}, "checkpoint": {"every_n_steps": 1}}
    data = {"on_bad_row": "skip", "cache_dir": str(tmp_path / "cache")}
    config = make_config(tiny_model, tmp_path / "rows.jsonl.gz", tmp_path / "run", data=data, **sections)
    with pytest.raises(ZeroDivisionError):
        qvltrain.fit(config, callbacks=[Crash()])
    assert any(tmp_path.glob("run/checkpoints/step-*"))
    gc.collect()
    return config


def assert_resumes_with_its_rows(config):
    assert qvltrain.DataModule(config).indexes[0].rows["line"].tolist() == [1, 3, 4, 5, 6, 7]
    assert [record["step"] for record in metrics(qvltrain.fit(config).output_dir)] == [1, 2, 3]


def test_a_runs_rows_outlast_pruning_and_an_upgrade(interrupted, tiny_model, tmp_path, monkeypatch):
    write_picture(tmp_path / "late.png", 64, 64)
    (record,) = tmp_path.glob("cache/run-*")
    for module in (index_module, rows_module):
        monkeypatch.setattr(module, "code_digest", lambda *patterns: "another version")
    records = rows_module.RowFile.records
    monkeypatch.setattr(rows_module.RowFile, "records", lambda file: ((n, f"  {row}") for n, row in records(file)))

    def prune():
        gc.collect()
        index_of(tiny_model, [chat("q", "a")], cache_dir=tmp_path / "cache", cache_gib=NOTHING)

    prune()
    assert_resumes_with_its_rows(interrupted)
    shutil.rmtree(tmp_path / "run")
    prune()
    assert not record.exists()


def test_the_record_that_version_0_1_0_wrote_is_found(interrupted, tmp_path):
    write_picture(tmp_path / "late.png", 64, 64)
    (record,) = tmp_path.glob("cache/run-*")
    with np.load(record) as arrays:
        rows, sequences, notes = (arrays[name] for name in ("arr_0", "arr_1", "notes"))
    record.unlink()
    # It also held the validation rows. The first and the last are of other runs.
    notes = np.frombuffer(json.dumps([*json.loads(notes.tobytes()), [0, [], []]]).encode(), np.uint8)
    for digit, count in (("0", 2), ("5", 6), ("f", 3)):
        path = record.with_name(f"run-{digit * 32}.npz")
        np.savez(path, rows[:count], sequences[:count], rows[:0], sequences[:0], notes=notes)
    assert_resumes_with_its_rows(interrupted)


def test_cut_off_files_are_made_anew(interrupted, tmp_path):
    for path in (*tmp_path.glob("cache/run-*"), *tmp_path.glob("cache/rows-*")):
        os.truncate(path, path.stat().st_size // 2)
    assert_resumes_with_its_rows(interrupted)


def test_too_many_repeats_are_refused_before_they_take_memory(tiny_model, tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", [chat("q", "a")])
    for train, mix in (([f"{path}#100000000"], []), ([f"{path}#15000000"] * 2, []), ([path, path], [1, 1e8])):
        with pytest.raises(UserError, match=r"^data\.(train|mix): .* 20,000,000 repeated rows"):
            index_of(tiny_model, train, mix=mix, mix_until="all_exhausted" if mix else "first_exhausted")
