"""The loss of 200 steps in FP8 beside that in bf16, on text that can be learned: a seeded Markov chain of words.

python -m benchmarks.float8_loss --model WORK/2b
"""

import argparse
import gc
import json
import random
import tempfile
from pathlib import Path

import qvltrain
from qvltrain.callbacks.metrics import read_records
from qvltrain.data.tokenizer import Tokenizer

LIMIT = 0.01
WORDS, SUCCESSORS, ROWS_PER_STEP, WORDS_PER_ROW = 500, 8, 16, 245


def write_chain(path: Path, model: Path, rows: int) -> None:
    tokenizer, rng = Tokenizer(model), random.Random(0)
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


def losses(model: Path, folder: Path, steps: int, fp8: bool) -> list[float]:
    config = {
        "output_dir": folder / f"fp8-{fp8}",
        "model": {"path": model, "fp8": fp8},
        "data": {"train": [folder / "chain.jsonl"]},
        "batch": {"rows": ROWS_PER_STEP},
        "optim": {"lr": 2e-5, "warmup_ratio": 0.1},
        "trainer": {"max_steps": steps, "devices": 1, "enable_progress_bar": False},
        "checkpoint": {"enabled": False},
    }
    result = qvltrain.fit(config)
    gc.collect()
    return [record["loss"] for record in read_records(result.output_dir / "metrics.jsonl")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=200)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        write_chain(Path(name) / "chain.jsonl", arguments.model, arguments.steps * ROWS_PER_STEP)
        exact, fp8 = (losses(arguments.model, Path(name), arguments.steps, fp8) for fp8 in (False, True))
    gaps = [abs(ours / theirs - 1) for ours, theirs in zip(fp8, exact)]
    for step in range(0, len(gaps), 5):
        print(f"step {step + 1}: bf16 {exact[step]:.4f}, FP8 {fp8[step]:.4f}")
    summary = {"largest gap": max(gaps), "at step": gaps.index(max(gaps)) + 1, "mean gap": sum(gaps) / len(gaps)}
    print(json.dumps(summary | {"last loss": {"bf16": exact[-1], "fp8": fp8[-1]}}))
    raise SystemExit(max(gaps) > LIMIT)


if __name__ == "__main__":
    main()
