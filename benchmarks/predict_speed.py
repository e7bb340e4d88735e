"""Times `qvltrain predict` beside `swift infer` with its transformers back end, on one GPU.

    python -m benchmarks.predict_speed WORK_DIR --swift PYTHON [--size 2b] [--rows 1000] [--patience 5]

WORK_DIR holds `data` and the model from benchmarks.speed.inputs. The prompts are the first `sft` rows without their
last answers. Random weights never stop, so both sides end an answer at a length from 16 to 512 tokens that follows from
its prompt's length. The time runs from the loaded model to the written file, each side in a process of its own.

ms-swift first starts one batch of each size from 16 on, until one does not fit, and takes the size whose prefill and
first tokens promise the most rows a second. With `--patience N` it is then stopped at N times our seconds, which shows
a ratio of at least N without the wait for its end.
"""

import argparse
import contextlib
import copy
import functools
import itertools
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

SHORTEST = 16
SMALLEST_BATCH, TRIAL_TOKENS = 16, 12
IMAGE_TOKENS = 2048
MARK = "RESULT "


def answer_length(prompt_tokens: Tensor, longest: int) -> Tensor:
    return SHORTEST + prompt_tokens * 7919 % (longest - SHORTEST + 1)


def time_ours(model: Path, rows: Path, output: Path, longest: int) -> dict[str, float]:
    import qvltrain
    from qvltrain.commands.ranks import Rank
    from qvltrain.generation.slots import Slots

    step, empty, load, result = Slots._step, Slots.empty, Rank.load, {"tokens": 0.0, "seconds": 0.0}

    def limited_step(slots: Slots) -> None:
        step(slots)
        slots.finished.logical_or_(slots.newest + 1 >= answer_length(slots.layout.prompt_lengths, longest))

    def counted_empty(slots: Slots, finished: list[int]) -> Any:
        completions = empty(slots, finished)
        result["tokens"] += sum(len(ids) for ids, *_ in completions)
        return completions

    def timed_load(rank: Rank, sharded: bool) -> Any:
        runtime = load(rank, sharded)
        result["seconds"] = -time.perf_counter()
        return runtime

    Slots._step, Slots.empty, Rank.load = limited_step, counted_empty, timed_load
    config = {
        "output_dir": output.parent / "run",
        "model": {"path": model},
        "data": {"template": "swift", "image_max_tokens": IMAGE_TOKENS},
        "trainer": {"devices": 1},
        "validation": {"max_new_tokens": longest},
    }
    qvltrain.predict(config, input=rows, output=output)
    return result | {"seconds": result["seconds"] + time.perf_counter()}


class TimedSwift:
    """`swift infer`, with answers of the set lengths, and a deadline."""

    def __init__(self, model: Path, rows: Path, output: Path, longest: int, attention: str) -> None:
        os.environ["IMAGE_MAX_TOKEN_NUM"] = str(IMAGE_TOKENS)
        from swift.pipelines.infer.infer import SwiftInfer

        flags = f"--model_type qwen3_vl --template qwen3_vl --infer_backend transformers --attn_impl {attention}"
        flags += f" --stream false --temperature 0 --max_new_tokens {longest}"
        files = ["--model", str(model), "--val_dataset", str(rows), "--result_path", str(output)]
        self.job, self.longest = SwiftInfer([*flags.split(), *files]), longest
        self.rows = [json.loads(line) for line in rows.read_text().splitlines()]
        network = self.job.infer_engine.model
        self.generate, network.generate = network.generate, self._generate

    def _generate(self, *arguments: Any, **options: Any) -> Any:
        mask = options["attention_mask"]
        lengths = answer_length(mask.sum(1), self.longest)

        def ended(ids: Tensor, *_: Any, **__: Any) -> Tensor:
            done = ids.shape[1] >= mask.shape[1] + lengths
            done.any().item()  # waits for the GPU, as transformers is about to
            self.token_times.append(time.perf_counter())
            if self.token_times[-1] > self.deadline or len(self.token_times) > self.most_tokens:
                raise TimeoutError
            return done

        options["stopping_criteria"].append(ended)
        generated = self.generate(*arguments, **options)
        self.done.update(rows=len(mask), tokens=int(lengths.sum()))
        return generated

    def _timed(self, work: Callable[[], Any], batch_size: int, seconds: float, tokens: float) -> dict[str, float]:
        self.job.infer_engine.max_batch_size, self.done, self.token_times = batch_size, Counter(), []
        self.start = time.perf_counter()
        self.deadline, self.most_tokens = self.start + seconds, tokens
        with contextlib.suppress(TimeoutError):
            work()
        return {"batch_size": batch_size, **self.done, "seconds": time.perf_counter() - self.start}

    def _rows_per_second(self, size: int) -> float:
        """If the batch's later tokens came as fast as its first, up to the longest answer."""
        rows, config = copy.deepcopy(self.rows[:size]), self.job.args.get_request_config()
        self._timed(functools.partial(self.job.infer, rows, config), size, math.inf, TRIAL_TOKENS)
        prefill = self.token_times[0] - self.start
        each = statistics.median(end - start for start, end in itertools.pairwise(self.token_times))
        print(
            f"\nms-swift, a batch of {size}: {prefill:.1f} s to its first token, then {each * 1e3:.0f} ms each",
            flush=True,
        )
        return size / (prefill + self.longest * each)

    def batch_sizes(self) -> list[int]:
        """The most promising first."""
        self._rows_per_second(1)  # the warm-up
        speeds, size = {}, SMALLEST_BATCH
        with contextlib.suppress(torch.OutOfMemoryError):
            while size <= len(self.rows):
                speeds[size] = self._rows_per_second(size)
                size *= 2
        return sorted(speeds, key=speeds.__getitem__, reverse=True)

    def run(self, seconds: float) -> dict[str, float]:
        for size in self.batch_sizes():
            # A later batch may have longer prompts than the first.
            with contextlib.suppress(torch.OutOfMemoryError):
                return self._timed(self.job.main, size, seconds, math.inf)
            print(f"\nms-swift ran out of memory with batches of {size}", flush=True)
        sys.exit("no batch size fits")


def measure(python: str, *flags: str) -> dict[str, float]:
    done = subprocess.run(
        [python, "-m", "benchmarks.predict_speed", *sys.argv[1:], *flags], stdout=subprocess.PIPE, text=True, check=True
    )
    print(*(line for line in done.stdout.splitlines() if line.startswith(("ms-swift", MARK))), sep="\n", flush=True)
    return json.loads(done.stdout.rpartition(MARK)[2].splitlines()[0])


def run_side(arguments: argparse.Namespace, folder: Path) -> dict[str, float]:
    with open(arguments.work / "data/sft.jsonl") as source, open(folder / "prompts.jsonl", "w") as prompts:
        for row in map(json.loads, itertools.islice(source, arguments.rows)):
            print(json.dumps({"messages": row["messages"][:-1], "images": row["images"]}), file=prompts)
    job = arguments.work / arguments.size, folder / "prompts.jsonl", folder / "output.jsonl", arguments.longest
    if arguments.side == "ours":
        return time_ours(*job)
    torch.backends.cuda.enable_cudnn_sdp(not arguments.no_cudnn)
    return TimedSwift(*job, arguments.attention).run(arguments.patience * float(arguments.side))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("--swift", required=True, metavar="PYTHON", help="the interpreter of ms-swift's environment")
    parser.add_argument("--size", default="2b")
    parser.add_argument("--rows", type=int, default=1000)
    parser.add_argument("--longest", type=int, default=512, help="of the answers, in tokens")
    parser.add_argument("--patience", type=float, default=math.inf, help="ms-swift's time, as a multiple of ours")
    parser.add_argument("--attention", default="sdpa", help="ms-swift's --attn_impl")
    parser.add_argument("--no-cudnn", action="store_true", help="keep ms-swift's sdpa from planning for each length")
    parser.add_argument("--side", help=argparse.SUPPRESS)  # "ours", or for ms-swift our seconds
    arguments = parser.parse_args()
    if arguments.side is not None:
        with tempfile.TemporaryDirectory() as folder:
            print(f"\n{MARK}{json.dumps(run_side(arguments, Path(folder)))}")
        return
    print(torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU", flush=True)
    ours = measure(sys.executable, "--side=ours")["seconds"]
    theirs = measure(arguments.swift, f"--side={ours}")
    rows, ratio = theirs.get("rows", 0), theirs["seconds"] / ours
    print(f"In {ratio:.1f} times our {ours:.1f} s, ms-swift answered {rows} of {arguments.rows} prompts")


if __name__ == "__main__":
    main()
