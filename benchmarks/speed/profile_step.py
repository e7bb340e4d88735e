"""Where a steady step of a workload spends its GPU time. Run `python -m benchmarks.speed` first, for the inputs.

python -m benchmarks.speed.profile_step sft-2b --work DIR [key=value ...]
"""

import argparse
import itertools
import re
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import lightning as L
import torch

import qvltrain
from benchmarks.speed.workloads import WORKLOADS

STEPS = 3
KINDS = {
    "attention": "^_forward|_query_gradient|_key_value_gradients|flash|sdpa|cudnn|^_decode",
    "matmuls": "nvjet|gemm|cutlass|cublas|matmul",
    "RoPE": "_rotate",
    "cross-entropy": "_softmax_losses",
    "gradient sums and update": "_adamw|_accumulate|NormTwoOps",
    "norms, activations, casts": "^triton_|_norm_|swiglu|^_gelu|^_float8",
    "other": "",
}


class ProfileSteps(L.Callback):
    """Records the run's last steps. The window runs from one update to a later one, so it holds all waiting too."""

    def __init__(self, last: int, kernels_shown: int) -> None:
        self.first, self.last, self.kernels_shown = last - STEPS, last, kernels_shown
        self.profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
        self.tokens = 0

    def on_train_batch_start(self, trainer: L.Trainer, module: Any, batch: Any, index: int) -> None:
        if batch.number == self.first:
            self.profiler.start()
        self.tokens += batch.tokens * (batch.number > self.first)

    def on_train_batch_end(self, trainer: L.Trainer, module: Any, outputs: Any, batch: Any, index: int) -> None:
        if batch.number == self.last:
            torch.cuda.synchronize()
            self.profiler.stop()
            events = self.profiler.profiler.kineto_results.events()
            on_gpu = (event for event in events if event.device_type() == torch.autograd.DeviceType.CUDA)
            self.report(sorted((event.start_ns(), event.end_ns(), event.name()) for event in on_gpu))

    def report(self, events: list[tuple[int, int, str]]) -> None:
        updates = [number for number, event in enumerate(events) if "_adamw" in event[2]]
        window = events[updates[len(updates) // (STEPS + 1) - 1] : updates[-1] + 1]
        kernels: Counter[str] = Counter()
        waits: Counter[str] = Counter()
        for (_, ready, _), (start, end, name) in itertools.pairwise(window):
            kernels[name] += (end - start) / 1e6 / STEPS
            waits[name] += (start - ready) / 1e6 / STEPS
        kinds = Counter(idle=waits.total())
        for name, milliseconds in kernels.items():
            kinds[next(kind for kind, pattern in KINDS.items() if re.search(pattern, name))] += milliseconds
        shares = ", ".join(f"{kind} {milliseconds:.0f}" for kind, milliseconds in kinds.most_common())
        print(f"{self.tokens // STEPS} tokens in {kinds.total():.0f} ms: {shares}")
        for title, times, count in (("running", kernels, self.kernels_shown), ("idle before", waits, 6)):
            for name, milliseconds in times.most_common(count):
                print(f"{milliseconds:8.1f}  {title} {name.replace('at::native::', '')[:130]}")


def profile(name: str, work: Path, overrides: list[str], kernels_shown: int = 25) -> None:
    workload = WORKLOADS[name]
    with tempfile.TemporaryDirectory(dir=work) as output:
        recorder = ProfileSteps(workload.steps, kernels_shown)
        qvltrain.fit(workload.config(work, Path(output)), overrides, callbacks=[recorder])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--work", type=Path, required=True)
    arguments, rest = parser.parse_known_args()
    profile(arguments.workload, arguments.work.resolve(), rest)
