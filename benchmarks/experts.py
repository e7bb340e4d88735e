"""One expert layer of Qwen3-VL-30B-A3B, both passes: ours, plain `F.grouped_mm` under autograd, and Liger's.

python -m benchmarks.experts [--tokens 16384] [--rank 16]

With a rank, the experts are frozen and ours is timed with and without adapters. Liger first tunes itself for minutes.
"""

import argparse
import dataclasses
import functools
import statistics
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.benchmark import Timer

from qvltrain.models.layers.experts import Experts
from qvltrain.models.shapes import MixtureShape

HIDDEN, SHAPE = 2048, MixtureShape(experts=128, picks=8, width=768, normalised=True, layers=(0,))
# The spread of the experts' popularity, in units of the tokens' own preferences.
SKEWS = {"even": 0.0, "skewed": 1.0}
TURNS, CALLS = 3, 10

Way = Callable[..., Tensor]


def plain(layer: Experts, x: Tensor, picks: Tensor, weights: Tensor) -> Tensor:
    experts, order = picks.flatten().sort()
    ends = torch.searchsorted(experts, torch.arange(layer.count, device=x.device), right=True, out_int32=True)
    gate, up = F.grouped_mm(x[order // SHAPE.picks], layer.gate_up_proj.weight.mT, offs=ends).chunk(2, dim=1)
    rows = F.grouped_mm(F.silu(gate) * up, layer.down_proj.weight.mT, offs=ends) * weights.flatten()[order, None]
    return rows[order.argsort()].unflatten(0, picks.shape).sum(1)


def liger(layer: Experts, x: Tensor, picks: Tensor, weights: Tensor) -> Tensor:
    from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

    return LigerFusedMoEFunction.apply(x, layer.gate_up_proj.weight, layer.down_proj.weight, picks.int(), weights)


def ours(layer: Experts, x: Tensor, picks: Tensor, weights: Tensor) -> Tensor:
    return layer(x, picks, weights, None)


def build(rank: int, device: str, experts: int = SHAPE.experts) -> Experts:
    with torch.device("meta"):
        layer = Experts(HIDDEN, dataclasses.replace(SHAPE, experts=experts))

    def random(*shape: int) -> nn.Parameter:
        return nn.Parameter(torch.empty(shape, device=device, dtype=torch.bfloat16).normal_(std=0.02))

    for linear in (layer.gate_up_proj, layer.down_proj):
        _, outputs, inputs = linear.weight.shape
        linear.weight = random(experts, outputs, inputs)
        if rank:
            linear.weight.requires_grad_(False)
            linear.lora_A, linear.lora_B = random(experts, rank, inputs), random(experts, outputs, rank)
    return layer


def with_adapters(scale: float, layer: Experts, *inputs: Tensor) -> Tensor:
    layer.gate_up_proj.lora_scale = layer.down_proj.lora_scale = scale
    return ours(layer, *inputs)


def ways_for(layer: Experts) -> dict[str, Way]:
    if layer.down_proj.lora_A is not None:
        return {"with adapters": functools.partial(with_adapters, 2.0), "without": functools.partial(with_adapters, 0)}
    return {"qvltrain": ours, "grouped_mm": plain} | ({"Liger": liger} if layer.down_proj.weight.is_cuda else {})


def report(layer: Experts, tokens: int, routing: str, ways: dict[str, Way]) -> None:
    random = functools.partial(torch.randn, device=layer.down_proj.weight.device)
    weights, picks = (random(tokens, layer.count) + SKEWS[routing] * random(layer.count)).topk(SHAPE.picks)
    x, weights = (one.bfloat16().requires_grad_() for one in (random(tokens, HIDDEN), weights.softmax(1)))
    grad, leaves = torch.randn_like(x), [x, weights, *(value for value in layer.parameters() if value.requires_grad)]
    flops = (18 if layer.down_proj.weight.requires_grad else 12) * tokens * SHAPE.picks * HIDDEN * SHAPE.width

    def both(way: Way) -> None:
        torch.autograd.grad(way(layer, x, picks, weights), leaves, grad, allow_unused=True)

    # In turns, because a GPU's clock falls as it warms.
    timers = [Timer("both(way)", globals={"both": both, "way": way}) for way in ways.values()]
    turns = [[timer.timeit(CALLS).mean for timer in timers] for _ in range(TURNS)]
    busiest = picks.flatten().bincount().max() * layer.count / picks.numel()
    print(f"{routing} routing, the busiest expert with {busiest:.1f} times its share:")
    for name, seconds in zip(ways, map(statistics.median, zip(*turns))):
        print(f"  {name}: {seconds * 1e3:.2f} ms, {flops / seconds / 1e12:.3g} TFLOP/s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--rank", type=int, default=0)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    layer = build(arguments.rank, "cuda" if torch.cuda.is_available() else "cpu")
    for routing in SKEWS:
        report(layer, arguments.tokens, routing, ways_for(layer))


if __name__ == "__main__":
    main()
