"""`qvltrain scale`. tests/commands/test_slurm.py runs it on two nodes."""

import json
import os
import subprocess
from pathlib import Path

import pytest

import qvltrain
from qvltrain import cli
from tests.support import make_config, run_cli, write_rows


@pytest.fixture
def scale(tmp_path, monkeypatch, capsys):
    """Its status, what it printed, and the config of each run. A run on n devices takes 1 + 8/n seconds a step."""
    monkeypatch.chdir(tmp_path)
    Path("run.yaml").write_text("model: {path: m}\ndata: {train: [rows.jsonl]}\ntrainer: {devices: 6}\n")

    def command(*arguments, failing=(), refused=()):
        configs = []

        def fit(words, **options):
            configs.append(config := qvltrain.load_config("run.yaml", words[words.index("--config=run.yaml") + 1 :]))
            devices = config.trainer.devices
            count = config.trainer.num_nodes * (len(devices) if isinstance(devices, list) else devices)
            if count in refused:
                return subprocess.CompletedProcess(words, 2)
            seconds = [99] * 5 + [1 + 8 / count] * (config.trainer.max_steps - 5)
            (output := Path(config.output_dir)).mkdir()
            write_rows(output / "metrics.jsonl", [{"tokens": 900, "seconds": one, "peak_gib": 1} for one in seconds])
            return subprocess.CompletedProcess(words, 2 if count in failing else 0)

        monkeypatch.setattr(subprocess, "run", fit)
        status, printed = cli.main(["scale", "--config=run.yaml", *arguments]), capsys.readouterr()
        return status, printed.out + printed.err * bool(status), configs

    return command


def test_efficiency_is_against_the_fewest_devices_that_ran(scale):
    status, text, _ = scale(failing=[1])
    assert status == 0 and [line.split() for line in text.splitlines()[1:]] == [
        ["1", "1", "failed", "with", "status", "2"],
        ["2", "1", "180", "5.00", "1.00", "100%", "1.0"],
        ["4", "1", "300", "3.00", "1.67", "83%", "1.0"],
        ["6", "1", "386", "2.33", "2.14", "71%", "1.0"],
    ]
    status, text, _ = scale("--devices=1,2", failing=[1, 2])
    assert status == 1 and "no run finished" in text


def test_a_fault_in_the_data_ends_it_at_once_but_too_many_devices_do_not(scale):
    status, _, configs = scale(refused=[1, 2, 4, 6])
    assert (status, len(configs)) == (2, 1)
    status, text, _ = scale(refused=[6])
    assert status == 0 and text.count("failed with status 2") == 1


def test_what_it_switches_off_leaves_no_key_without_effect(scale):
    settings = (
        "validation={generate: true, max_new_tokens: 4, metrics: cer}",
        "checkpoint={monitor: val/cer, mode: min}",
    )
    (config,) = scale("--devices=1", *settings)[2]
    assert not (config.idle_keys() or config.validation.generate or config.checkpoint.monitor)


def test_it_keeps_to_the_configs_own_devices_and_groups(scale, monkeypatch):
    assert [config.trainer.devices for config in scale("trainer.devices=[5,3,1]")[2]] == [[5], [5, 3], [5, 3, 1]]
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    monkeypatch.setenv("SLURM_JOB_NUM_NODES", "3")
    configs = scale("trainer.devices=4", "trainer.num_nodes=3", "parallel.sequence=2")[2]
    assert [(one.trainer.num_nodes, one.trainer.devices) for one in configs] == [(1, 2), (1, 4), (2, 4), (3, 4)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("trainer.num_nodes=2", "trainer.num_nodes: scale has 1 of 2 nodes"),
        ("--devices=1,8", "--devices: 8 is neither part of a node"),
        ("--devices=3 parallel.sequence=2", "parallel.sequence: 2 does not divide 3"),
        ("--steps=1", "--steps: must be at least 2"),
    ],
)
def test_what_cannot_be_timed_is_refused_before_any_run(scale, arguments, message):
    status, text, configs = scale(*arguments.split())
    assert status == 2 and message in text and not configs


@pytest.mark.slow
def test_it_times_real_ranks_and_leaves_the_runs_folder_as_it_was(tiny_model, sft_rows, tmp_path):
    sections = {"data": {"val": [str(sft_rows)]}, "checkpoint": {"monitor": "val/loss"}, "batch": {"rows": 12}}
    config = make_config(tiny_model, sft_rows, tmp_path / "it's a #run", trainer={"max_epochs": 1}, **sections)
    (tmp_path / "run.yaml").write_text(json.dumps(config))
    done = run_cli("scale", "--config", tmp_path / "run.yaml", "trainer.devices=2", "--steps=3", "--json")
    assert done.returncode == 0 and "Parallel: ddp" in done.stderr, done.stderr
    one, two = json.loads(done.stdout)
    assert (one["devices"], two["devices"], one["efficiency"]) == (1, 2, 1)
    # The same steps, whatever the number of devices.
    assert two["tokens_per_s"] * two["step_seconds"] == pytest.approx(one["tokens_per_s"] * one["step_seconds"])
    assert two["efficiency"] == pytest.approx(one["step_seconds"] / two["step_seconds"] / 2)
    assert os.listdir(config["output_dir"]) == []
