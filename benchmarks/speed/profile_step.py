"""Where one steady step of a workload spends its GPU time. Run `python -m benchmarks.speed` first, for the inputs.

python -m benchmarks.speed.profile_step sft-2b --work DIR [key=value ...]
"""

import argparse
import re
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import lightning as L
import torch

import qvltrain
from benchmarks.speed.workloads import WORKLOADS

KINDS = {
    "attention": "^_forward|_query_gradient|_key_value_gradients|flash|sdpa|cudnn|^_decode",
    "matrix products": "nvjet|gemm|cutlass|cublas",
    "RoPE": "_rotate",
    "cross-entropy": "_softmax_losses",
    "optimiser": "_adamw|NormTwoOps",
    "norms, activations, casts": "^triton_|_norm_|swiglu",
    "other": "",
}


class ProfileOneStep(L.Callback):
    def __init__(self, step: int, kernels_shown: int) -> None:
        self.step, self.kernels_shown = step, kernels_shown
        self.profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])

    def on_train_batch_start(self, trainer: L.Trainer, module: Any, batch: Any, index: int) -> None:
        if batch.number == self.step:
            torch.cuda.synchronize()
            self.profiler.start()
            self.start = time.perf_counter()

    def on_train_batch_end(self, trainer: L.Trainer, module: Any, outputs: Any, batch: Any, index: int) -> None:
        if batch.number != self.step:
            return
        torch.cuda.synchronize()
        wall = 1000 * (time.perf_counter() - self.start)
        self.profiler.stop()
        kernels: Counter[str] = Counter()
        for event in self.profiler.profiler.kineto_results.events():
            if event.device_type() == torch.autograd.DeviceType.CUDA:
                kernels[event.name()] += event.duration_ns() / 1e6
        kinds: Counter[str] = Counter()
        for name, milliseconds in kernels.items():
            kinds[next(kind for kind, pattern in KINDS.items() if re.search(pattern, name))] += milliseconds
        kinds["idle"] = wall - kernels.total()
        print(f"{batch.tokens} tokens in {wall:.0f} ms:", ", ".join(f"{k} {ms:.0f}" for k, ms in kinds.most_common()))
        for name, milliseconds in kernels.most_common(self.kernels_shown):
            print(f"{milliseconds:8.1f}  {name.replace('at::native::', '')[:130]}")


def profile(name: str, work: Path, overrides: list[str], kernels_shown: int = 25) -> Path:
    workload, output = WORKLOADS[name], Path(tempfile.mkdtemp(dir=work))
    last = workload.warmup + 2
    callback = ProfileOneStep(last, kernels_shown)
    qvltrain.fit(workload.config(work, output), [f"trainer.max_steps={last}", *overrides], callbacks=[callback])
    return output


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--work", type=Path, required=True)
    arguments, rest = parser.parse_known_args()
    profile(arguments.workload, arguments.work.resolve(), rest)
