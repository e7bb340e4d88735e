"""Whether a step's collectives overlap its computation, from a profiler trace of two ranks over NCCL.

    python -m benchmarks.overlap [--strategies ddp fsdp zero3] [--set key=value ...] [--traces DIR]

It trains a narrow text model in bf16, with two passes on each rank. Where there is only one GPU, the ranks share it and
talk through a socket. The trace still shows which kernels run side by side, but its times say nothing of a real link.
"""

import argparse
import json
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import lightning as L
import torch

import qvltrain
from benchmarks.speed.profile_step import KINDS
from qvltrain.demo.tiny_model import write_tiny_model
from tests.support import chat, write_rows
from tests.support.launch import as_its_own_node, launch

RANKS, PASSES, ROW_TOKENS, STEPS = 2, 2, 24576, 3
# Long rows keep the GPU behind the host, as a real model does, with weights few enough for a socket.
TEXT = {
    "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 6, "num_attention_heads": 8, "head_dim": 128,
}  # fmt: skip
Kernel = tuple[int, int, str]  # start and end in nanoseconds, and name


class TraceLastStep(L.Callback):
    def __init__(self) -> None:
        kinds = torch.profiler.ProfilerActivity
        self.profiler: Any = torch.profiler.profile(activities=[kinds.CPU, kinds.CUDA])

    def on_train_batch_start(self, trainer: L.Trainer, module: Any, batch: Any, index: int) -> None:
        if batch.number == STEPS:
            torch.cuda.synchronize()
            self.profiler.start()

    def on_train_batch_end(self, trainer: L.Trainer, module: Any, outputs: Any, batch: Any, index: int) -> None:
        if batch.number == STEPS:
            torch.cuda.synchronize()
            self.profiler.stop()
            self.layout, self.rank = module.runtime.placement.layout, module.mesh.rank

    def kernels(self) -> list[Kernel]:
        events = self.profiler.profiler.kineto_results.events()
        on_gpu = (event for event in events if event.device_type() == torch.autograd.DeviceType.CUDA)
        return [(event.start_ns(), event.end_ns(), event.name()) for event in on_gpu if not event.is_user_annotation()]


def overlap(kernels: Iterable[Kernel]) -> dict[str, dict[str, float]]:
    """For each kind of collective: its calls, those beside which a matmul or attention ran, and the times of both."""
    kernels, result = list(kernels), dict[str, dict[str, float]]()
    compute = [kernel for kernel in kernels if re.search(f"{KINDS['matmuls']}|{KINDS['attention']}", kernel[2])]
    for start, end, name in kernels:
        if kind := re.match("nccl[A-Za-z]*Kernel_([A-Za-z]+)", name):
            beside = sum(max(0, min(end, stop) - max(start, first)) for first, stop, _ in compute)
            total = result.setdefault(kind[1], dict.fromkeys(("calls", "overlapped", "ms", "ms_of_compute_beside"), 0))
            for key, value in zip(total, (1, beside > 0, (end - start) / 1e6, beside / 1e6)):
                total[key] = round(total[key] + value, 2)
    return result


def trace(job: dict[str, Any], overrides: list[str], folder: Path | None) -> dict[str, Any]:
    """On each rank."""
    tracer = TraceLastStep()
    qvltrain.fit(job, overrides, callbacks=[tracer])
    if folder is not None and tracer.rank == 0:
        tracer.profiler.export_chrome_trace(str(folder / f"{tracer.layout.strategy}.json"))
    return {"layout": str(tracer.layout)} | overlap(tracer.kernels())


def write_job(folder: Path, nodes: int) -> dict[str, Any]:
    rows = write_rows(folder / "rows.jsonl", [chat("?" * (ROW_TOKENS - 64), "!" * 32)] * RANKS * PASSES * STEPS)
    return {
        "model": {"path": str(write_tiny_model(folder / "model", TEXT)), "recompute": "none"},
        "data": {"train": [str(rows)], "max_length": ROW_TOKENS, "workers": 0},
        "batch": {"rows": RANKS * PASSES, "micro_tokens": ROW_TOKENS},
        "trainer": {"max_steps": STEPS, "devices": RANKS // nodes, "num_nodes": nodes, "precision": "bf16-mixed"},
        "checkpoint": {"enabled": False},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--strategies", nargs="+", default=["ddp", "fsdp", "zero3"])
    parser.add_argument("--set", dest="overrides", nargs="+", default=[], metavar="key=value")
    parser.add_argument("--traces", type=Path, help="a folder for rank 0's traces, which Perfetto opens")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("it needs a GPU")
    if arguments.traces is not None:
        arguments.traces.mkdir(parents=True, exist_ok=True)
    shared = torch.cuda.device_count() < RANKS
    with tempfile.TemporaryDirectory() as name:
        folder, nodes = Path(name), RANKS if shared else 1
        job, cases = write_job(folder, nodes), {}
        for strategy in arguments.strategies:
            overrides = [f"output_dir={folder / strategy}", f"parallel.strategy={strategy}", *arguments.overrides]
            cases[strategy] = trace, job, overrides, arguments.traces
        results = launch(folder, RANKS, cases, nodes, environment=as_its_own_node if shared else lambda rank: {})
        for strategy in cases:
            print(json.dumps(results[strategy][0]), flush=True)


if __name__ == "__main__":
    main()
