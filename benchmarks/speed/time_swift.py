"""Runs ms-swift with the given flags, in its own environment, and prints its steady speed as one RESULT line.

    python -m benchmarks.speed.time_swift WARMUP_STEPS {sft,rlhf} FLAGS...

Once set up, it prints READY and leaves the GPU empty until a line arrives on standard input. So several runs can do
their slow start side by side, and still be timed alone.
"""

import importlib
import json
import multiprocessing
import os
import sys
import time
from typing import Any

import torch
import transformers

from benchmarks.speed.fla_guard import lift_fla_guard
from benchmarks.speed.length_reward import length_modulo_seven

ON_GPU = torch.cuda.is_available()


class Meter(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.tokens = 0
        self.marks: list[tuple[float, int]] = []

    def on_step_end(self, *arguments: Any, **options: Any) -> None:
        if ON_GPU:
            torch.cuda.synchronize()
        self.marks.append((time.perf_counter(), self.tokens))


def instrument(meter: Meter) -> None:
    """ms-swift's command line has no place for a meter, so this wraps two methods of the trainer it builds on."""
    train, training_step = transformers.Trainer.train, transformers.Trainer.training_step

    def metered_train(trainer: Any, *arguments: Any, **options: Any) -> Any:
        device = trainer.model.device
        trainer.model.cpu()
        torch.cuda.empty_cache()
        print("\nREADY", flush=True)
        sys.stdin.readline()
        trainer.model.to(device)
        trainer.add_callback(meter)
        return train(trainer, *arguments, **options)

    def metered_step(trainer: Any, model: Any, inputs: Any, *arguments: Any, **options: Any) -> Any:
        if isinstance(inputs, dict):
            mask = inputs.get("attention_mask")
            meter.tokens += inputs["input_ids"].numel() if mask is None else int(mask.sum())
        return training_step(trainer, model, inputs, *arguments, **options)

    transformers.Trainer.train, transformers.Trainer.training_step = metered_train, metered_step


def main() -> None:
    warmup, command, flags = int(sys.argv[1]), sys.argv[2], sys.argv[3:]
    meter = Meter()
    instrument(meter)
    if ON_GPU and "qwen3_5" in flags:
        lift_fla_guard()
        # ms-swift 4.6.0 looks for fla's convolution under its former name, and refuses to pack rows without it.
        sys.modules["fla.modules.convolution"] = importlib.import_module("fla.modules.causal_conv1d")
    from swift.pipelines import rlhf_main, sft_main
    from swift.rewards import ORM, orms

    class Length(ORM):
        def __call__(self, completions: list[str], **columns: object) -> list[float]:
            return length_modulo_seven(completions)

    orms["length7"] = Length
    {"sft": sft_main, "rlhf": rlhf_main}[command](flags)
    (start, tokens_before), (end, tokens) = meter.marks[warmup - 1], meter.marks[-1]
    result = {
        "tokens_per_s": round((tokens - tokens_before) / (end - start)) or None,  # GRPO batches are not counted
        "s_per_step": round((end - start) / (len(meter.marks) - warmup), 3),
        "peak_gib": round(torch.cuda.max_memory_allocated() / 2**30, 1) if ON_GPU else None,
    }
    print("\nRESULT", json.dumps(result), flush=True)
    # Left to Python's exit, each loader worker is waited for in turn, for five seconds.
    for worker in multiprocessing.active_children():
        worker.kill()
    os._exit(0)


if __name__ == "__main__":
    main()
