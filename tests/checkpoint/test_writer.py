"""Checkpoints that are written while training goes on."""

import errno
import itertools
import json
import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import lightning as L
import pytest
import torch
from safetensors.torch import load_file

import qvltrain
from qvltrain.checkpoint import host_buffer, store, writer
from qvltrain.checkpoint.host_buffer import HostBuffer, buffer_limit, free_host_bytes
from qvltrain.errors import RunFault
from qvltrain.models.tensor_file import write_tensors
from qvltrain.parallel.engines.engine import Shard
from qvltrain.parallel.mesh import Mesh
from qvltrain.training.callbacks.checkpoint import Checkpointer
from tests.support import chat, make_config, metrics, weights, write_rows
from tests.support.jobs import saved

FACTS = {"step": 1, "optimizer": True, "shapes": {"a@b/c": (10, 100)}}


@pytest.fixture
def small_pages(monkeypatch):
    monkeypatch.setattr(host_buffer, "PAGE_BYTES", 250)


@pytest.fixture
def disk(monkeypatch):
    """It notes the folders written, takes nothing while `open` is clear, and raises `error` if there is one."""

    class Disk:
        def __init__(self):
            self.open, self.error, self.folders = threading.Event(), None, []

        def write(self, path, layout, pieces):
            self.folders.append(path.parent.name)
            assert self.open.wait(60)
            if self.error is not None:
                raise self.error
            return write_tensors(path, layout, pieces)

    monkeypatch.setattr(writer, "write_tensors", (disk := Disk()).write)
    yield disk
    disk.open.set()


def begin(folder, shards, limit=0, buffer=None):
    return writer.CheckpointWrite(folder, shards, FACTS, Mesh(), buffer or HostBuffer(), limit)


def save(*arguments):
    write = begin(*arguments)
    write.copy()
    write.wait()


@pytest.mark.parametrize(("file_bytes", "files"), [(2**30, [""]), (1334, ["-1", "-2", ""])])
def test_any_cut_into_shards_pages_and_files_reads_back(tmp_path, small_pages, monkeypatch, file_bytes, files):
    monkeypatch.setattr(writer, "FILE_BYTES", file_bytes)
    names = [f"rank-00000{suffix}.safetensors" for suffix in files]
    rng, values, buffer = random.Random(0), torch.randn(1000), HostBuffer()
    for _ in range(20):
        cuts = [0, *sorted(rng.choices(range(1001), k=rng.randint(0, 6))), 1000]
        shards = [Shard("a@b/c", start, {"weight": values[start:stop]}) for start, stop in itertools.pairwise(cuts)]
        others = {str(kind): torch.rand(rng.randint(1, 300)).mul(99).to(kind) for kind in (torch.uint8, torch.bfloat16)}
        shards.append(Shard("other", 0, others))
        rng.shuffle(shards)
        save(tmp_path / "step-1", shards, rng.randint(0, 2000), buffer)
        start, stop = sorted(rng.choices(range(1001), k=2))
        checkpoint = store.open_verified(tmp_path / "step-1", Mesh())
        assert torch.equal(checkpoint.read("a@b/c", start, stop), values[start:stop])
        stored = {key: value for name in names for key, value in load_file(tmp_path / "step-1" / name).items()}
        assert all(torch.equal(stored[f"{kind}/other@0"], tensor) for kind, tensor in others.items())
    assert sorted(os.listdir(tmp_path / "step-1")) == ["manifest.json", *names]
    with pytest.raises(RunFault, match="would hold 999 weights"):
        save(tmp_path / "step-2", [Shard("a@b/c", 0, {"weight": values[1:]})])
    assert os.listdir(tmp_path) == ["step-1"]


@pytest.mark.parametrize("error", [None, OSError(errno.ENOSPC, "No space left on device")], ids=["slow", "full"])
def test_past_the_bound_the_copy_waits_for_the_writer(tmp_path, small_pages, disk, error):
    buffer, disk.error = HostBuffer(), error
    write = begin(tmp_path / "step-1", [Shard("a@b/c", 0, {"weight": torch.randn(1000)})], 1100, buffer)
    with ThreadPoolExecutor(1) as loop:
        copied = loop.submit(write.copy)
        while write.pipe.lanes[0].qsize() < 4:
            time.sleep(0.001)
        with pytest.raises(TimeoutError):
            copied.result(0.05)
        disk.open.set()
    assert sum(map(len, buffer.pages.values())) == 1000
    if error is None:
        write.wait()
    else:
        with pytest.raises(RunFault, match=r"step-1: No space left on device\. Earlier checkpoints are untouched"):
            write.wait()
    assert os.listdir(tmp_path) == ["step-1"] * (error is None)


def test_one_file_that_fails_ends_the_others_and_gives_the_message(tmp_path, small_pages, monkeypatch):
    def write(path, layout, pieces):
        if path.stem.endswith("-2"):
            raise OSError(errno.ENOSPC, "No space left on device")
        return write_tensors(path, layout, pieces)

    monkeypatch.setattr(writer, "FILE_BYTES", 1000)
    monkeypatch.setattr(writer, "write_tensors", write)
    with pytest.raises(RunFault, match="step-1: No space left on device"):
        save(tmp_path / "step-1", [Shard("a@b/c", 0, {kind: torch.randn(1000) for kind in ("weight", "a", "b", "c")})])
    assert os.listdir(tmp_path) == []


def test_an_abandoned_write_publishes_nothing(tmp_path, small_pages, disk):
    write = begin(tmp_path / "step-1", [Shard("a@b/c", 0, {"weight": torch.randn(1000)})], 4000)
    write.copy()
    with ThreadPoolExecutor(1) as loop:
        loop.submit(write.abandon)
        while not write.pipe.closed:
            time.sleep(0.001)
        disk.open.set()
    assert write.written.done() and not store.saved_steps(tmp_path)


@pytest.mark.parametrize(
    ("line", "folder", "limit", "none", "stat"),
    [
        ("0::/job/task", "job", "max", "max", "anon 300\nanon_thp 200\nfile 600\nshmem 100"),
        ("4:memory:/job/task", "memory/job", "limit_in_bytes", 2**63, "rss 7\ntotal_rss 300\ntotal_shmem 100"),
    ],
    ids=["cgroup-2", "cgroup-1"],
)
def test_a_jobs_memory_limit_counts(tmp_path, line, folder, limit, none, stat):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/meminfo").write_text("MemFree:  1 kB\nMemAvailable:   50 kB\n")
    (tmp_path / "proc/self/cgroup").write_text(f"5:cpu:/\n{line}\n")
    assert free_host_bytes(tmp_path) == 50 * 1024
    job = tmp_path / "sys/fs/cgroup" / folder
    (job / "task").mkdir(parents=True)
    for group, value in ((job, 1000), (job / "task", none)):
        (group / f"memory.{limit}").write_text(f"{value}\n")
        (group / "memory.stat").write_text(stat)
    assert free_host_bytes(tmp_path) == 600


def test_the_ranks_of_a_node_share_a_quarter_of_its_free_memory():
    assert buffer_limit("auto", 8) == pytest.approx(free_host_bytes() / 32, rel=0.5) and buffer_limit(1.5, 8) == 3 << 29


@pytest.fixture
def configure(tiny_model, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [chat(f"say {number}", f"it is {number}") for number in range(4)])

    def config(name="run", **checkpoint):
        sections = {"checkpoint": checkpoint, "trainer": {"max_steps": 4}, "model": {"freeze": ["vision", "aligner"]}}
        return make_config(tiny_model, rows, tmp_path / name, batch={"rows": 1}, **sections)

    return config


class AfterStep(L.Callback):
    """Calls `action` with the write in flight, if there is one."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_train_batch_end(self, trainer, module, *arguments):
        if module.step == self.step:
            self.action(next(one.write for one in trainer.callbacks if isinstance(one, Checkpointer)))


def test_training_goes_on_and_the_checkpoint_is_of_its_own_step(configure, tmp_path, disk):
    def let_it_write(write):
        assert saved(tmp_path / "run") == []
        disk.open.set()

    def is_whole_already(write):
        assert saved(tmp_path / "waiting") == [2]

    qvltrain.fit(configure(every_n_steps=2), callbacks=[AfterStep(4, let_it_write)])
    qvltrain.fit(configure("waiting", every_n_steps=2, buffer_gib=0), callbacks=[AfterStep(3, is_whole_already)])
    assert disk.folders == [".step-2.partial", ".step-4.partial"] * 2
    for name in ("checkpoints/step-2", "checkpoints/step-4"):
        files = [(tmp_path / run / name / "rank-00000.safetensors").read_bytes() for run in ("run", "waiting")]
        assert files[0] == files[1]


@pytest.mark.parametrize(("every", "gib", "pages"), [(3, 3 / 2**14, 3), (4, "auto", 0), (3, 0, 0)])
def test_the_buffer_is_allocated_ahead_of_a_save_that_will_use_it(configure, monkeypatch, every, gib, pages):
    monkeypatch.setattr(host_buffer, "PAGE_BYTES", 2**16)
    found = []

    class Look(L.Callback):
        def on_train_batch_end(self, trainer, *arguments):
            buffer = next(one.buffer for one in trainer.callbacks if isinstance(one, Checkpointer))
            found.append(sum(len(page.result()) for page in buffer.reserved))

    qvltrain.fit(configure(every_n_steps=every, buffer_gib=gib), callbacks=[Look()])
    assert found[:2] == [0, pages * 2**16]


def test_a_failed_write_stops_the_run_without_waiting_for_the_next_save(configure, tmp_path, disk):
    def fill(write):
        disk.error = OSError(errno.EDQUOT, "Disk quota exceeded")
        disk.open.set()
        assert write.written.exception(60)

    with pytest.raises(RunFault, match="step-3: Disk quota exceeded"):
        qvltrain.fit(configure(every_n_steps=3), ["trainer.max_steps=5"], callbacks=[AfterStep(4, fill)])
    assert len(metrics(tmp_path / "run")) == 4 and os.listdir(tmp_path / "run/checkpoints") == []


def test_the_export_is_written_beside_the_last_checkpoint_and_appears_after_it(configure, tmp_path, disk):
    output = tmp_path / "run"

    def watch():
        try:
            deadline = time.monotonic() + 50
            while not (output / ".final.partial/model.safetensors").exists():
                assert time.monotonic() < deadline
                time.sleep(0.01)
            time.sleep(0.3)
            assert saved(output) == [] and not (output / "final").exists()
        finally:
            disk.open.set()

    with ThreadPoolExecutor(1) as watcher:
        watched = watcher.submit(watch)
        qvltrain.fit(configure(every_n_steps=4))
    watched.result()
    assert disk.folders == [".step-4.partial"] and json.loads((output / "run.json").read_text())["finished"]
    from_the_disk = qvltrain.export(output, tmp_path / "export")
    torch.testing.assert_close(weights(output / "final"), weights(from_the_disk), rtol=0, atol=0)


class SlowValidation(qvltrain.SFTModule):
    def finish_validation(self):
        time.sleep(0.2)
        return {}


def test_the_log_shows_the_time_lost_to_saves_and_validation(configure, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "write_tensors", lambda *arguments: time.sleep(0.2) or write_tensors(*arguments))
    config = configure(every_n_steps=2, buffer_gib=0)
    qvltrain.fit(config, [f"data.val={tmp_path / 'rows.jsonl'}"], module=SlowValidation)
    lines = metrics(tmp_path / "run")
    assert [line["seconds_saving"] >= 0.2 for line in lines] == [False, False, True, True]
    assert [line["seconds_validating"] >= 0.2 for line in lines] == [False, False, False, True]
    last = lines[-1]
    assert last["seconds_elapsed"] >= sum(line["seconds"] for line in lines) + last["seconds_validating"]
    assert last["tokens_per_s_overall"] == pytest.approx(sum(x["tokens"] for x in lines) / last["seconds_elapsed"])
