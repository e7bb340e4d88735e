"""The collectives of one training step, and the bytes that a rank sends, on many simulated ranks. It needs no GPU.

    python -m benchmarks.traffic [--size 8b] [--gpus 16 64] [--strategies ddp fsdp zero3] [--passes 1 4]
                                 [--set key=value ...]

Rank 0 runs the real step in bf16, at the model's published dimensions, in PyTorch's fake process group and on hollow
tensors. Bytes are those of ring algorithms. The third step is counted, as ZeRO-3 takes two to settle what it
prefetches. Under `parallel.keep=auto` the ranks keep what they would on H100s. Linux only.
"""

import argparse
import itertools
import json
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import torch

import qvltrain
from benchmarks.hollow import hollow_tensors
from benchmarks.simulated_rank import run_step, simulated_module
from benchmarks.speed.checkpoints import QWEN3_VL_SIZES, qwen3_vl_dimensions
from qvltrain.commands.plan.report import advisor_for
from qvltrain.demo.tiny_model import write_model_description
from tests.support import chat, write_rows
from tests.support.launch import launch

ROW_TOKENS = 8192


def count(config: qvltrain.Config, gpus: int) -> dict[str, Any]:
    planned = advisor_for(config, gpus, None).forecast()
    with hollow_tensors() as mode, simulated_module(config, gpus, 0, torch.device("cpu"), planned) as module:
        run_step(module, 1)
        run_step(module, 2)
        mode.counting = True
        run_step(module, 3)
        mode.counting = False
    last_matmul = max(number for number, (kind, _) in enumerate(mode.events) if kind == "matmul")
    messages = [(kind, size) for kind, size in mode.events if kind != "matmul"]
    calls = Counter(kind for kind, _ in messages)
    return {
        "layout": str(planned.layout),
        "calls": calls,
        "calls_under_1_mb": sum(size < 1e6 for _, size in messages),
        "sent": {kind: sum(size for one, size in messages if one == kind) for kind in calls},
        "sent_after_the_last_matmul": sum(size for _, size in mode.events[last_matmul:]),
        "sent_by_plan": sum(planned.times[0].traffic.values()),
    }


def write_job(folder: Path, size: str, row_tokens: int = ROW_TOKENS) -> dict[str, Any]:
    """A model without weights, whose language model trains on rows that each fill a pass."""
    write_model_description(folder / "model", *qwen3_vl_dimensions(size), dtype=torch.bfloat16)
    rows = write_rows(folder / "rows.jsonl", [chat("?" * (row_tokens - 64), "!" * 32)] * 256)
    return {
        "output_dir": str(folder / "run"),
        "model": {"path": str(folder / "model"), "recompute": "none"},
        "data": {"train": [str(rows)], "max_length": row_tokens},
        "batch": {"micro_tokens": row_tokens},
        "trainer": {"max_steps": 3},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", choices=QWEN3_VL_SIZES, default="8b")
    parser.add_argument("--gpus", type=int, nargs="+", default=[16, 64])
    parser.add_argument("--strategies", nargs="+", default=["ddp", "fsdp", "zero3"])
    parser.add_argument("--passes", type=int, nargs="+", default=[1], help="on each rank in a step")
    parser.add_argument("--set", dest="overrides", nargs="+", default=[], metavar="key=value")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        job = write_job(Path(name), arguments.size)
        for strategy, gpus, passes in itertools.product(arguments.strategies, arguments.gpus, arguments.passes):
            config = qvltrain.load_config(job, [f"parallel.strategy={strategy}", *arguments.overrides])
            config.batch.rows = passes * gpus // config.parallel.sequence
            # In a process of its own, as DeepSpeed holds on to the first process group that it sees.
            (counts,) = launch(name, 1, {"count": (count, config, gpus)})["count"]
            print(json.dumps({"passes": passes} | counts), flush=True)


if __name__ == "__main__":
    main()
