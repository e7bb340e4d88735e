"""Rows, pictures and configs for tests, and ways to look at a run."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file

ROOT = Path(__file__).parents[2]
WORDS = ["a", "cat", "sees", "two", "red", "boxes", "left", "of", "the", "tree", "né", "猫", "42", "\n"]


def write_picture(path, width, height, seed=0):
    coarse = np.random.RandomState(seed).randint(0, 256, (4, 5, 3), dtype=np.uint8)
    Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC).save(path)
    return str(path)


def chat(*texts, **columns):
    """A row whose messages alternate between user and assistant."""
    return {"messages": [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)], **columns}


def mixed_rows(folder, count, seed=0):
    rng = random.Random(seed)

    def text(low, high):
        return " ".join(rng.choices(WORDS, k=rng.randint(low, high))) + "."

    rows = []
    for number in range(count):
        pictures = [
            write_picture(
                folder / f"{seed}-{number}-{n}.png", rng.randint(50, 170), rng.randint(50, 140), rng.getrandbits(31)
            )
            for n in range((1, 0, 2, 1, 0, 3)[number % 6])
        ]
        turns = ["<image>" * len(pictures) + text(1, 4), text(0, 8)] + [text(1, 3), text(1, 4)] * (number % 4 == 3)
        rows.append(chat(*turns, images=pictures, channel=["text", "single", "multi", "multi"][len(pictures)]))
    return rows


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return path


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


def make_config(model, rows, output, /, **sections):
    """Three unshuffled steps of four rows in fp32 on the CPU, everything trained. `sections` are merged over that."""
    config = {
        "output_dir": str(output),
        "model": {"path": str(model), "freeze": []},
        "data": {"train": [str(rows)], "shuffle": False},
        "batch": {"rows": 4},
        "optim": {"lr": 1e-3},
        "trainer": {"max_steps": 3, "accelerator": "cpu", "precision": "32-true", "enable_progress_bar": False},
    }
    for name, value in sections.items():
        config[name] = config.get(name, {}) | value if isinstance(value, dict) else value
    return config


# Plain SGD shows a wrongly scaled gradient, which Adam and clipping hide.
SGD = {"name": "sgd", "lr": 0.05, "clip": None, "weight_decay": 0.0, "schedule": "constant"}


def metrics(output):
    return read_jsonl(Path(output) / "metrics.jsonl")


def weights(folder):
    return {
        name: value for file in sorted(Path(folder).glob("*.safetensors")) for name, value in load_file(file).items()
    }


def relative_error(value, reference):
    value, reference = (torch.as_tensor(x).detach().cpu().double() for x in (value, reference))
    return ((value - reference).norm() / reference.norm().clamp(min=1e-30)).item()


def assert_close_tensors(values, references, tolerance):
    """Relative L2 norm, tensor by tensor."""
    assert values.keys() == references.keys()
    errors = {name: relative_error(values[name], references[name]) for name in references}
    assert not {name: error for name, error in errors.items() if not error <= tolerance}


def run_cli(*arguments, **options):
    command = [sys.executable, "-m", "qvltrain", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


def assert_passes_in_interpreter(path):
    """A file of kernel cases, in a process of its own, because Triton reads the switch when it is imported."""
    command = [sys.executable, "-m", "pytest", "-q", "-p", "tests.support.interpreter", path]
    environment = os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-4000:]
