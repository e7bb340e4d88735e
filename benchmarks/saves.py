"""How long a workload of benchmarks/speed waits for a checkpoint, and how long it takes to exit after its last step.

    python -m benchmarks.saves sft-2b --work DIR --vocab qwen.tiktoken [--output DIR] [--every 30] [key=value ...]

The real `qvltrain fit` saves after `--every` steps, and ends after twice as many with a second checkpoint and the
export. The clock is this process's, which notes when each line of metrics.jsonl appears. A save after only a
few steps may also wait for its buffer to be pinned.
"""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import yaml

from benchmarks.speed.__main__ import card, make_inputs, step_ends
from benchmarks.speed.workloads import WORKLOADS


def measure(config: dict[str, Any], every: int, overrides: list[str]) -> dict[str, Any]:
    output = Path(config["output_dir"])
    settings = config | {"checkpoint": {"every_n_steps": every}, "trainer": {"devices": 1, "max_steps": 2 * every}}
    (file := output.with_suffix(".yaml")).write_text(yaml.safe_dump(settings))
    command = [sys.executable, "-m", "qvltrain", "fit", "--config", str(file), *overrides]
    start, run = time.perf_counter(), subprocess.Popen(command, stdout=sys.stderr)
    ends, exited = list(step_ends(run, output / "metrics.jsonl")), time.perf_counter()
    if run.returncode:
        sys.exit("the run failed")
    saved = output / f"checkpoints/step-{every}"
    whole = (saved / "manifest.json").stat().st_mtime - time.time() + time.perf_counter()
    steps = [round(later - earlier, 3) for earlier, later in itertools.pairwise(ends)]
    return {
        "checkpoint_gb": round(sum(path.stat().st_size for path in saved.iterdir()) / 1e9, 2),
        "first_step_s": round(ends[0] - start, 1),
        # A step's line comes before its save, so the wait is in the next step's time.
        "wait_s": round(steps[every - 1] - statistics.median(steps), 2),
        "until_whole_s": round(whole - ends[every - 1], 1),
        "exit_s": round(exited - ends[-1], 1),
        "later_steps_s": steps,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--work", type=Path, required=True, help="holds the inputs, which are reused")
    parser.add_argument("--vocab", type=Path, required=True, help="qwen.tiktoken, from the dashscope wheel")
    parser.add_argument("--output", type=Path, help="a folder on the disk to time; by default --work")
    parser.add_argument("--every", type=int, default=30, metavar="N", help="default: %(default)s")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    arguments = parser.parse_intermixed_args()
    work = arguments.work.resolve()
    make_inputs([arguments.workload], work, arguments.vocab)
    with tempfile.TemporaryDirectory(dir=arguments.output or work) as folder:
        config = WORKLOADS[arguments.workload].config(work, Path(folder).resolve() / "run")
        result = measure(config, arguments.every, arguments.overrides)
    print(json.dumps({"workload": arguments.workload, "card": card()[0], **result}))


if __name__ == "__main__":
    main()
