"""The time of one decoding step of the built-in engine, beside the bytes that it must read. It needs a GPU.

    python -m benchmarks.decoding MODEL [--sequences 64] [--group 8] [--prompt 880] [--generated 128 1024] [--lora 16]

Only MODEL's description is read. Weights and caches are random.
"""

import argparse
import itertools
import statistics
from collections.abc import Callable

import torch

from qvltrain.config.schema import LoraConfig, ModelConfig
from qvltrain.generation.sampling import Sampling
from qvltrain.generation.slots import Slots
from qvltrain.models.blueprint import Blueprint
from qvltrain.models.network import Network
from qvltrain_kernels import pointwise

REPEATS = 9


def random_decoder(path: str, lora_rank: int = 0, layers: int | None = None) -> Network:
    config = ModelConfig(path, lora=LoraConfig(rank=lora_rank) if lora_rank else None)
    model = Blueprint(config).build().to(torch.bfloat16)
    model.visual, model.language.layers, model.ops = None, model.language.layers[:layers], pointwise.fused()
    for value in model.to_empty(device="cuda").parameters():
        value.normal_(mean=float(value.ndim == 1), std=0.02)
    return model.eval()


def busy_slots(model: Network, sequences: int, group: int, prompt: int, room: int) -> Slots:
    """Each `group` of neighbours shares a prompt."""
    slots = Slots(model, Sampling(room, (), temperature=0.9), sequences, sequences // group * prompt)
    for tensor in (tensor for cache in slots.caches for tensor in cache):
        tensor.normal_()
    slots.layout.prompt_starts.copy_(torch.arange(sequences) // group * prompt)
    slots.layout.prompt_lengths.fill_(prompt)
    slots.uniforms.uniform_()
    slots.finished.zero_()
    return slots


def milliseconds(work: Callable[[], object]) -> list[float]:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(REPEATS + 1)]
    for event in events:
        work()
        event.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) for start, end in itertools.pairwise(events)]


def report(slots: Slots, generated: int) -> None:
    slots.advance(2)
    slots.newest.fill_(generated - REPEATS // 2)
    time, model = statistics.median(milliseconds(lambda: slots.advance(1))), slots.model
    weights = sum(value.nbytes for value in (*model.language.layers.parameters(), model.head_weight))
    caches = 2 * model.language.cached() * (slots.prompt_tokens + slots.count * generated)
    read = (weights + caches + 2 * slots.count * model.language.state_bytes(2)) / 1e9
    print(f"{slots.count} sequences at token {generated}: {time:.3f} ms for {read:.2f} GB, {read / time:.2f} TB/s")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    for name, default in {"sequences": 64, "group": 8, "prompt": 880, "lora": 0}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--generated", type=int, nargs="+", default=[128, 1024])
    arguments = parser.parse_args()
    model, room = random_decoder(arguments.model, arguments.lora), max(arguments.generated) + 2 * REPEATS
    slots = busy_slots(model, arguments.sequences, arguments.group, arguments.prompt, room)
    for generated in arguments.generated:
        report(slots, generated)


if __name__ == "__main__":
    main()
