"""Times the fixed workloads through the real `qvltrain fit`, data loading included, and ms-swift beside it.

python -m benchmarks.speed sft-2b lora-8b --work DIR --vocab qwen.tiktoken [--swift PYTHON] [--set key=value]
"""

import argparse
import functools
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from benchmarks.speed.workloads import SWIFT_FLAGS_ABOVE_100_GIB, WORKLOADS

SWIFT_FLAGS = (
    "--check_model false --torch_dtype bfloat16 --attn_impl flash_attn --save_strategy no --report_to none"
    " --logging_steps 5 --dataloader_num_workers 8 --dataset_num_proc 4 --load_from_cache_file true"
)
POLL_SECONDS = 0.002


def make_inputs(names: list[str], work: Path, vocab: Path) -> None:
    sizes = {size for name in names for size in (WORKLOADS[name].size, WORKLOADS[name].teacher) if size}
    missing = {"data", *sizes} - {p.parent.name for p in work.glob("*/.complete")}
    command = [sys.executable, "-m", "benchmarks.speed.inputs"]
    jobs = [subprocess.Popen([*command, what, str(work), "--vocab", str(vocab)]) for what in missing]
    if any([job.wait() for job in jobs]):  # noqa: C419
        sys.exit("could not write the inputs")


def step_ends(run: subprocess.Popen[bytes], metrics: Path) -> Iterator[float]:
    """When each step's line appears, by this process's clock."""
    seen, running = 0, True
    while running:
        running = run.poll() is None
        done = metrics.read_bytes().count(b"\n") if metrics.exists() else 0
        yield from [time.perf_counter()] * (done - seen)
        seen = done
        time.sleep(POLL_SECONDS)


def time_ours(name: str, work: Path, overrides: list[str], cold: bool) -> dict[str, Any]:
    workload, folder, caches = WORKLOADS[name], work / "runs" / name, work / "caches"
    for old in [folder, caches] if cold else [folder]:
        shutil.rmtree(old, ignore_errors=True)
    folder.mkdir(parents=True)
    (folder / "run.yaml").write_text(yaml.safe_dump(workload.config(work, folder / "out")))
    environment = {f"{tool}_CACHE_DIR": str(caches / tool) for tool in ("TRITON", "TORCHINDUCTOR")}
    environment |= {"QVLTRAIN_CACHE": str(caches / "index"), "TORCH_LOGS": "recompiles"}
    if card()[1] > workload.held_gib + 1:
        fraction = workload.held_gib / card()[1]
        environment["PYTORCH_CUDA_ALLOC_CONF"] = f"expandable_segments:True,per_process_memory_fraction:{fraction:.4f}"
    metrics, log = folder / "out" / "metrics.jsonl", folder / "log.txt"

    def compilations() -> int:
        return len(list(caches.glob("TRITON/*/*.cubin"))) + log.read_text().count("Recompiling function")

    command = [sys.executable, "-m", "qvltrain", "fit", "--config", str(folder / "run.yaml"), *overrides]
    start, ends, compiled = time.perf_counter(), [], 0
    with open(log, "w") as output:
        run = subprocess.Popen(command, stdout=output, stderr=output, env=os.environ | environment)
        for end in step_ends(run, metrics):
            ends.append(end)
            compiled = compilations() if len(ends) == workload.warmup else compiled
    if run.wait():
        return {"failed": log.read_text()[-1500:]}
    records = [json.loads(line) for line in metrics.read_text().splitlines()]
    timed = records[workload.warmup :]
    seconds = ends[-1] - ends[workload.warmup - 1]
    parts = [key for key in timed[0] if key.startswith("time/")]
    return {
        "tokens_per_s": round(sum(record["tokens"] for record in timed) / seconds),
        "s_per_step": round(seconds / len(timed), 3),
        **{key: round(sum(record[key] for record in timed) / len(timed), 3) for key in parts},
        "mfu": round(sum(record["mfu"] * record["seconds"] for record in timed) / seconds, 3),
        "peak_gib": round(max(record["peak_gib"] for record in records), 2),
        "tokens_per_step": round(sum(record["tokens"] for record in timed) / len(timed)),
        "first_step_s": round(ends[0] - start, 1),
        "compilations_after_warmup": compilations() - compiled,
        "recompute": [line[11:] for line in log.read_text().splitlines() if line.startswith("Recompute: ")][-1],
    }


def time_swift(names: list[str], work: Path, python: str, extra_flags: str) -> dict[str, dict[str, Any]]:
    # One thread, as under torchrun.
    environment = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True", "OMP_NUM_THREADS": "1"}
    if importlib.util.find_spec("flash_attn") is None:
        paths = [str(Path(__file__).with_name("flash_attn_adapter")), os.environ.get("PYTHONPATH", "")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    runs = {}
    for name in (name for name in names if WORKLOADS[name].swift):
        workload, log = WORKLOADS[name], work / f"swift-{name}.log"
        roomy = SWIFT_FLAGS_ABOVE_100_GIB.get(name, "") if card()[1] > 100 else ""
        command = [python, "-m", "benchmarks.speed.time_swift", str(workload.warmup)]
        command += f"{workload.swift} {roomy} {SWIFT_FLAGS} {extra_flags}".split()
        command += ["--model", str(work / workload.size), "--dataset", str(work / "data" / f"{workload.data}.jsonl")]
        command += ["--output_dir", str(work / "runs" / f"swift-{name}")]
        command += ["--teacher_model", str(work / workload.teacher)] if workload.teacher else []
        with open(log, "w") as output:
            pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": output, "stderr": output}
            runs[name] = subprocess.Popen(command, **pipes, env=os.environ | environment), log
    while any(run.poll() is None and "\nREADY\n" not in log.read_text() for run, log in runs.values()):
        time.sleep(0.5)
    results = {}
    for name, (run, log) in runs.items():
        run.communicate(b"go\n")
        _, found, rest = log.read_text().partition("\nRESULT ")
        results[name] = json.loads(rest.splitlines()[0]) if found else {"failed": log.read_text()[-1500:]}
        report(name, "ms-swift", results[name])
    return results


@functools.cache
def card() -> tuple[str, float]:
    """The first GPU's name and memory in GiB."""
    if shutil.which("nvidia-smi") is None:
        return "CPU", 0.0
    query = ["nvidia-smi", "--query-gpu=name,memory.total", "--format=csv,noheader,nounits"]
    name, mebibytes = subprocess.check_output(query, text=True).splitlines()[0].split(", ")
    return name, float(mebibytes) / 1024


def report(name: str, trainer: str, result: dict[str, Any]) -> None:
    print(json.dumps({"workload": name, "trainer": trainer, "card": card()[0], **result}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--work", type=Path, required=True, help="holds the inputs, which are reused, and the logs")
    parser.add_argument("--vocab", type=Path, required=True, help="qwen.tiktoken, from the dashscope wheel")
    parser.add_argument("--set", action="append", default=[], metavar="key=value", help="an override for our runs")
    parser.add_argument("--cold", action="store_true", help="start each of our runs with empty caches")
    parser.add_argument("--swift", metavar="PYTHON", help="the interpreter of an environment with ms-swift")
    parser.add_argument("--swift-flags", default="", help="further flags for ms-swift")
    parser.add_argument("--only-swift", action="store_true")
    arguments = parser.parse_args()
    work = arguments.work.resolve()
    make_inputs(arguments.workloads, work, arguments.vocab)
    results = []
    for name in () if arguments.only_swift else arguments.workloads:
        results.append(time_ours(name, work, arguments.set, arguments.cold))
        report(name, "qvltrain", results[-1])
    if arguments.swift:
        results += time_swift(arguments.workloads, work, arguments.swift, arguments.swift_flags).values()
    sys.exit(any("failed" in result for result in results))


if __name__ == "__main__":
    main()
