"""Embeds the queries and documents of the `embed` workload with qvltrain and with sentence-transformers, on one device.

    python -m benchmarks.embedding_speed --model WORK/2b --data WORK/data/embed.jsonl

`benchmarks.speed.inputs` writes both. Each side reads the same picture files and gets the same prompt and precision. A
time is that of all inputs less that of a few, which leaves out loading the model. sentence-transformers gets the batch
size that is fastest on 128 inputs. The exit status is 1 if the vectors differ, or if `predict` is not twice as fast.
"""

import argparse
import functools
import json
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sentence_transformers import SentenceTransformer

import qvltrain

WANTED_RATIO, LEAST_COSINE = 2.0, 0.99
FEW, TRIAL = 4, 128
Inputs = list[dict[str, str]]
Embed = Callable[[Inputs], np.ndarray]


def read_inputs(path: Path) -> Inputs:
    inputs = []
    for row in map(json.loads, path.read_text().splitlines()):
        text = row["positive_messages"][0][0]["content"].removeprefix("<image>")
        inputs += [{"text": row["messages"][0]["content"]}, {"image": row["positive_images"][0][0], "text": text}]
    return inputs


def export(model: str, data: Path, work: Path) -> Path:
    """One step that changes no weight gives a folder that both sides load."""
    config = {"task": "embedding", "output_dir": str(work / "run"), "model": {"path": model}}
    settings = [f"data.train={data}#2", "optim.lr=0", "optim.name=sgd", "trainer.devices=1"]
    final = qvltrain.fit(config, [*settings, "checkpoint.optimizer=false"]).final
    assert final is not None
    return final


def predict(model: Path, work: Path, inputs: Inputs) -> np.ndarray:
    """In a fresh folder, so that nothing is cached or resumed."""
    folder = Path(tempfile.mkdtemp(dir=work))
    source, output = folder / "inputs.jsonl", folder / "vectors.jsonl"
    source.write_text("".join(json.dumps({"anchor": item}) + "\n" for item in inputs))
    config = {"task": "embedding", "output_dir": str(folder / "run"), "model": {"path": str(model)}}
    qvltrain.predict(config, ["trainer.devices=1", f"data.cache_dir={folder}/cache"], input=source, output=output)
    return np.array([json.loads(line)["embedding"] for line in output.read_text().splitlines()])


def seconds_of(embed: Embed, inputs: Inputs) -> tuple[float, np.ndarray]:
    start = time.perf_counter()
    vectors = embed(inputs)
    return time.perf_counter() - start, vectors


def timed(embed: Embed, inputs: Inputs) -> tuple[float, np.ndarray]:
    """Inputs per second, and the vectors. The first run compiles the kernels."""
    embed(inputs[:FEW])
    loading = seconds_of(embed, inputs[:FEW])[0]
    seconds, vectors = seconds_of(embed, inputs)
    return (len(inputs) - FEW) / (seconds - loading), vectors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[8, 32, 128])
    arguments = parser.parse_args()
    inputs, on_gpu = read_inputs(arguments.data), torch.cuda.is_available()
    with tempfile.TemporaryDirectory() as name:
        model = export(arguments.model, arguments.data, Path(name))
        ours = {
            "predict": functools.partial(predict, model, Path(name)),
            "embed": functools.partial(qvltrain.embed, model),
        }
        runs = {side: timed(embed, inputs) for side, embed in ours.items()}
        theirs = SentenceTransformer(str(model), model_kwargs={"dtype": torch.bfloat16 if on_gpu else torch.float32})
        encoders = {size: functools.partial(theirs.encode, batch_size=size) for size in arguments.batch_sizes}
        theirs.encode(inputs[:FEW])
        trials = {size: TRIAL / seconds_of(encode, inputs[:TRIAL])[0] for size, encode in encoders.items()}
        best_size = max(trials, key=trials.__getitem__)
        best, expected = timed(encoders[best_size], inputs)
    results: dict[str, Any] = {
        "device": torch.cuda.get_device_name() if on_gpu else "cpu",
        "inputs_per_s": {side: rate for side, (rate, _) in runs.items()},
        "sentence_transformers_inputs_per_s": best,
        "its_trials_by_batch_size": trials,
        "ratio": runs["predict"][0] / best,
        "least_cosine": min(float((vectors * expected).sum(1).min()) for _, vectors in runs.values()),
    }
    print(json.dumps(results, indent=2))
    if results["least_cosine"] < LEAST_COSINE or results["ratio"] < WANTED_RATIO:
        sys.exit(f"missed: a ratio of {WANTED_RATIO:g} with cosines of {LEAST_COSINE} or more")


if __name__ == "__main__":
    main()
