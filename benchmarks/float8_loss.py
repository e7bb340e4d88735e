"""The loss of 200 steps in FP8 beside that in bf16, on text that can be learned: a seeded Markov chain of words.

    python -m benchmarks.float8_loss --model WORK/2b --work WORK [--only bf16|fp8|report]

Each run's steps stay in WORK/runs as they come, so `--only report` compares interrupted runs too. `model.fp8` refuses a
CPU, where it would only be slower; here a CPU runs the casts' and the matmuls' references all the same.
"""

import argparse
import gc
import json
import random
import shutil
from pathlib import Path
from typing import Any

import lightning as L
import torch

import qvltrain
from qvltrain.data.chat.tokenizer import Tokenizer
from qvltrain.models.source import Source
from qvltrain.training.callbacks.metrics import read_records

LIMIT = 0.01
WORDS, SUCCESSORS, WORDS_PER_ROW = 500, 8, 245
RUNS = ("bf16", "fp8")


class Float8OnCPU(L.Callback):
    def on_train_start(self, trainer: L.Trainer, module: Any) -> None:
        module.model.language.use_float8()


def write_chain(path: Path, model: Path, rows: int) -> None:
    tokenizer, rng = Tokenizer(Source(str(model))), random.Random(0)
    texts = (tokenizer.decode([token]) for token in range(1000, 5000))
    words = [text for text in texts if text[:1] == " " and text[1:].isalpha()][:WORDS]
    successors = {word: rng.sample(words, SUCCESSORS) for word in words}
    with open(path, "w") as file:
        for _ in range(rows):
            chain = [rng.choice(words)]
            while len(chain) < WORDS_PER_ROW:
                chain.append(rng.choice(successors[chain[-1]]))
            messages = [{"role": "user", "content": "Go on."}, {"role": "assistant", "content": "".join(chain)}]
            file.write(json.dumps({"messages": messages}) + "\n")


def train(model: Path, folder: Path, steps: int, rows: int, fp8: bool) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    write_chain(folder / "chain.jsonl", model, steps * rows)
    on_gpu = torch.cuda.is_available()
    config = {
        "output_dir": folder / "out",
        "model": {"path": model, "fp8": fp8 and on_gpu},
        "data": {"train": [folder / "chain.jsonl"]},
        "batch": {"rows": rows},
        "optim": {"lr": 2e-5, "warmup_ratio": 0.1},
        "trainer": {"max_steps": steps, "devices": 1, "precision": "bf16-mixed"},
        "checkpoint": {"enabled": False},
    }
    qvltrain.fit(config, callbacks=[Float8OnCPU()] if fp8 and not on_gpu else [])
    gc.collect()


def report(folders: dict[str, Path], steps: int) -> bool:
    """Whether both runs have all their steps, and each is within the limit."""
    exact, fp8 = ([step["loss"] for step in read_records(folders[run] / "out" / "metrics.jsonl")] for run in RUNS)
    gaps = [abs(ours / theirs - 1) for ours, theirs in zip(fp8, exact)]
    print(f"Of {steps} steps, bf16 has {len(exact)} and FP8 {len(fp8)}.")
    if not gaps:
        return False
    for step in sorted({0, *range(9, len(gaps), 10), len(gaps) - 1}):
        print(f"step {step + 1}: bf16 {exact[step]:.4f}, FP8 {fp8[step]:.4f}")
    summary = {"largest gap": max(gaps), "at step": gaps.index(max(gaps)) + 1, "mean gap": sum(gaps) / len(gaps)}
    print(json.dumps(summary))
    if not any(gaps):
        print("No FP8 matmul ran, as small passes stay in bf16. Give more --rows.")
    return len(gaps) == steps and any(gaps) and all(gap <= LIMIT for gap in gaps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--rows", type=int, default=16, help=f"in a step, each of {WORDS_PER_ROW} words")
    parser.add_argument("--only", choices=[*RUNS, "report"])
    arguments = parser.parse_args()
    folders = {run: arguments.work / "runs" / f"float8-loss-{run}" for run in RUNS}
    for run, folder in folders.items():
        if arguments.only in (None, run):
            train(arguments.model, folder, arguments.steps, arguments.rows, run == "fp8")
    if arguments.only not in RUNS:
        raise SystemExit(not report(folders, arguments.steps))


if __name__ == "__main__":
    main()
