"""`qvltrain scale`: a config's speed on 1, 2, 4, ... of its devices. Each is a short `qvltrain fit` of its own."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from qvltrain.commands.slurm import FIND_FIRST_NODE, srun_command
from qvltrain.config import Config, load_config
from qvltrain.errors import RunFault, UserError

# Of the steps; they compile kernels and fill the loader.
WARM_UP_SHARE = 0.25
# Whole sections go back to their defaults, or fit would warn of the keys that are left without effect.
ONLY_TRAINING = (
    *("resume=never", "checkpoint={}", "checkpoint.enabled=false", "trainer.max_epochs=-1"),
    *("data.val=[]", "data.val_ratio=0", "validation={}", "trainer.val_check_interval=null"),
    *("trainer.logger=[]", "trainer.log_every_n_steps=1"),
)
COLUMNS = {
    "devices": ("devices", "{}"),
    "nodes": ("nodes", "{}"),
    "tokens_per_s": ("tokens/s", "{:,.0f}"),
    "step_seconds": ("s a step", "{:.2f}"),
    "speedup": ("speed-up", "{:.2f}"),
    "efficiency": ("efficiency", "{:.0%}"),
    "peak_gib": ("peak GiB", "{:.1f}"),
}


def run_scale(config_path: str, overrides: Sequence[str], counts: list[int] | None, steps: int, as_json: bool) -> None:
    config = load_config(config_path, overrides)
    if steps < 2:
        raise UserError(f"--steps: must be at least 2, got {steps}")
    per_node = _devices_per_node(config)
    _check_launcher(config)
    counts = _checked(counts, config, per_node)
    folder = Path(config.output_dir).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix="scale-", dir=folder, ignore_cleanup_errors=True)
    except OSError as error:
        raise UserError(f"output_dir: cannot write to {folder}: {error.strerror}") from None
    fit = [sys.executable, "-m", "qvltrain", "fit", f"--config={config_path}", *overrides, *ONLY_TRAINING]
    rows: list[dict[str, Any]] = []
    with scratch as name:
        for count in counts:
            output = Path(name) / str(count)
            row = _time(fit, config, count, per_node, steps, output)
            # A run makes its folder once the config and the data have passed, and before it can run out of memory.
            if not rows and row.get("exit_status") == 2 and not output.exists():
                raise UserError("fit cannot start, for the reason above")
            rows.append(row)
    timed = [row for row in rows if "tokens_per_s" in row]
    for row in timed:
        row["speedup"] = row["tokens_per_s"] / timed[0]["tokens_per_s"]
        row["efficiency"] = row["speedup"] * timed[0]["devices"] / row["devices"]
    print(json.dumps(rows, indent=1) if as_json else _as_table(rows))
    if not timed:
        raise RunFault("no run finished; their messages are above")


def _devices_per_node(config: Config) -> int:
    devices = config.trainer.devices
    if isinstance(devices, list):
        if "SLURM_JOB_ID" in os.environ:
            raise UserError("trainer.devices: SLURM picks the GPUs; give their number per node")
        return len(devices)
    if isinstance(devices, int) and devices > 0:
        return devices
    from qvltrain.runtime.devices import local_devices

    return len(local_devices(config.trainer))


def _check_launcher(config: Config) -> None:
    if "TORCHELASTIC_RUN_ID" in os.environ or int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")) > 1:
        raise UserError("scale starts the ranks itself; run it once, without srun or torchrun")
    if config.trainer.num_nodes > (nodes := int(os.environ.get("SLURM_JOB_NUM_NODES", "1"))):
        raise UserError(
            f"trainer.num_nodes: scale has {nodes} of {config.trainer.num_nodes} nodes. "
            "Run it inside a SLURM allocation of them all, or lower the number"
        )


def _checked(counts: list[int] | None, config: Config, per_node: int) -> list[int]:
    """By default, doubling up to a node and then by nodes, as far as the `parallel` section allows."""
    nodes, parallel = config.trainer.num_nodes, config.parallel
    groups = {f"parallel.{key}": getattr(parallel, key) or 1 for key in ("sequence", "expert", "shard_devices")}

    def problem(count: int) -> str | None:
        if not 0 < count <= nodes * per_node or (count > per_node and count % per_node):
            return f"{count} is neither part of a node nor whole nodes of the config's {nodes} x {per_node}"
        return next((f"{key}: {size} does not divide {count}" for key, size in groups.items() if count % size), None)

    if counts is None:
        doubling = {*_doubling(per_node), *(per_node * number for number in _doubling(nodes))}
        counts = [count for count in doubling if not problem(count)] or [nodes * per_node]
    if message := next(filter(None, map(problem, counts)), None):
        raise UserError(f"--devices: {message}")
    return sorted(set(counts))


def _doubling(last: int) -> list[int]:
    return [*(2**power for power in range(last.bit_length())), last]


def _time(fit: list[str], config: Config, count: int, per_node: int, steps: int, output: Path) -> dict[str, Any]:
    nodes, tasks, listed = max(1, count // per_node), min(count, per_node), config.trainer.devices
    devices = listed[:tasks] if isinstance(listed, list) else tasks
    command = [*fit, f"trainer.num_nodes={nodes}", f"trainer.devices={devices}", f"trainer.max_steps={steps}"]
    command.append(f"output_dir={json.dumps(str(output), ensure_ascii=False)}")
    if "SLURM_JOB_ID" in os.environ:
        place = ["--relative=0", f"--nodes={nodes}", f"--ntasks={count}", f"--ntasks-per-node={tasks}"]
        srun = [*srun_command(os.environ.get("SLURM_CPUS_PER_TASK")), *place]
        # Lightning ignores SLURM in a job that is named as salloc names it.
        script = f'set -e\n{FIND_FIRST_NODE}\nSLURM_JOB_NAME=qvltrain-scale exec "$@"'
        command = ["bash", "-c", script, "bash", *srun, *command]
    print(f"Timing {steps} steps on {count} of the devices", file=sys.stderr, flush=True)
    row = {"devices": count, "nodes": nodes}
    # Standard output is for the table.
    if status := subprocess.run(command, stdout=2).returncode:
        return row | {"exit_status": status}
    lines = list(map(json.loads, (output / "metrics.jsonl").read_text(encoding="utf-8").splitlines()))
    timed = lines[max(1, int(WARM_UP_SHARE * steps)) :]
    seconds = sum(line["seconds"] for line in timed)
    return row | {
        "tokens_per_s": sum(line["tokens"] for line in timed) / seconds,
        "step_seconds": seconds / len(timed),
        "peak_gib": max(line["peak_gib"] for line in timed),
    }


def _as_table(rows: list[dict[str, Any]]) -> str:
    lines = ["".join(f"{title:>11}" for title, _ in COLUMNS.values())]
    for row in rows:
        cells = "".join(f"{form.format(row[key]):>11}" for key, (_, form) in COLUMNS.items() if key in row)
        lines.append(cells + (f"   failed with status {row['exit_status']}" if "exit_status" in row else ""))
    return "\n".join(lines)
