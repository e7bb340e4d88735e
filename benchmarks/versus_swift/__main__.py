"""Train one job with ms-swift and with qvltrain, on the same rows at each step, and compare the curves.

The job is written after `--` in ms-swift's flags; without any it is full SFT of the language model.
Exit status: 0 the curves agree, 1 they do not or a trainer failed, 2 the job is wrong.
"""

import argparse
import signal
import sys
import time
from pathlib import Path

from benchmarks.versus_swift.comparison import Comparison, run_qvltrain, run_swift
from benchmarks.versus_swift.launch import Layout
from benchmarks.versus_swift.report import Report
from qvltrain.errors import RunFault, UserError


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.versus_swift", description=__doc__)
    add = parser.add_argument
    add("--model", required=True, help="a folder or hub id")
    add("--data", required=True, help="a file that both trainers read")
    add("--output", required=True, type=Path, help="receives table.md, curves.png, and both trainers' logs")
    add("--steps", type=int, default=30)
    add("--nodes", type=int, default=1)
    add("--gpus", type=int, default=1, help="per node; with --cpu, processes")
    add("--cpu", action="store_true", help="in float32, unless the job says otherwise")
    add("--slurm", action="store_true", help="start the ranks with srun, in the present allocation")
    add("--share-gpus", action="store_true", help="give all nodes of this machine the same cards; times mean little")
    add("--swift-python", default=sys.executable, metavar="PATH", help="the Python of ms-swift's environment")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="a config override for qvltrain alone")
    add("--only", choices=["swift", "qvltrain", "report"], help="run one part, keeping the other's results")
    add("--tolerance", type=float, help="relative; 1e-4 in float32, else 0.01")
    add("flags", nargs="*", metavar="-- FLAG")
    arguments = parser.parse_args(argv)
    if min(arguments.steps, arguments.nodes, arguments.gpus) < 1:
        parser.error("--steps, --nodes and --gpus must be at least 1")
    return arguments


def compare(arguments: argparse.Namespace) -> bool:
    layout = Layout(arguments.nodes, arguments.gpus, arguments.cpu, arguments.slurm, arguments.share_gpus)
    folder = arguments.output.resolve()
    if folder.is_dir() and any(folder.iterdir()) and not (folder / "swift-command.json").exists():
        raise UserError(f"--output: {folder} holds other files; name a new folder")
    job = Comparison(folder, arguments.model, arguments.data, arguments.steps, layout, arguments.flags, arguments.set)
    config = job.prepare()
    trainers = {"swift": lambda: run_swift([job], arguments.swift_python), "qvltrain": lambda: run_qvltrain([job])}
    for name, run in trainers.items():
        if arguments.only in (None, name):
            print(f"Running {name}; its output goes to {folder / name}.log", flush=True)
            start = time.monotonic()
            run()
            print(f"{name} took {time.monotonic() - start:.0f} s", flush=True)
    report = Report(folder, config, arguments.tolerance)
    if arguments.only in trainers and not (report.swift and report.ours):
        return True
    print(f"\n{report.summary()}\n\nWriting {folder / 'table.md'} and {folder / 'curves.png'}", flush=True)
    report.write()
    return report.agrees


def main(argv: list[str] | None = None) -> int:
    try:
        return 0 if compare(parse(argv)) else 1
    except (UserError, RunFault) as error:
        print(f"versus_swift: {error}", file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1


if __name__ == "__main__":
    # Leave through the code that stops the ranks.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    sys.exit(main())
