"""Our DeltaNet kernels beside fla-core's: the convolution, the L2 norms, the gates and the delta rule, in bf16.

    TRITON_CACHE_DIR=$(mktemp -d) python -m benchmarks.delta_rule

With an empty cache, as here, the first call includes compiling, and fla's also its autotuning.
"""

import functools
import time
from collections.abc import Callable

import torch
from torch import Tensor
from triton.testing import do_bench

from benchmarks.speed.fla_guard import lift_fla_guard
from qvltrain_kernels.attention import Segments
from qvltrain_kernels.delta_rule import DeltaWeights, HeadWidths, Projected, delta_rule

HEADS, WIDTH = 16, 128
ROWS = {"packed rows": [2600, 2100, 1900, 1700, 1500, 1400, 1300, 1200, 1000, 800, 500, 384], "one row": [16384]}
# A pass, and the tensors whose gradients it has.
Case = tuple[Callable[[], Tensor], list[Tensor]]


def draw(tokens: int) -> tuple[Projected, DeltaWeights]:
    torch.manual_seed(0)
    channels = 3 * HEADS * WIDTH
    tensors = [torch.randn(tokens, width) for width in (channels, HEADS, HEADS)]
    tensors += [torch.randn(channels, 1, 4) / 2, torch.linspace(-5, 1, HEADS), torch.randn(HEADS)]
    tensors = [tensor.to("cuda", torch.bfloat16).requires_grad_() for tensor in tensors]
    return Projected(*tensors[:3]), DeltaWeights(*tensors[3:])


def ours(lengths: list[int], recompute: bool = False) -> Case:
    inputs, weights = draw(sum(lengths))
    rule = functools.partial(delta_rule, inputs, weights, HeadWidths(WIDTH, WIDTH), Segments(lengths), recompute)
    return rule, [*inputs, *weights]


def fla(lengths: list[int], convolve: bool = True) -> Case:
    from fla.modules.causal_conv1d import causal_conv1d
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    (channels, b, a), (filters, log_rates, biases) = draw(sum(lengths))
    # It takes queries, keys and values apart. They are separated here, outside the timing.
    xs = [part.detach().contiguous()[None].requires_grad_() for part in channels.chunk(3, dim=1)]
    taps = [part.detach().requires_grad_() for part in filters[:, 0].chunk(3)]
    offsets = torch.tensor([0, *lengths]).cumsum(0)
    rows = {"cu_seqlens": offsets.cuda(), "cu_seqlens_cpu": offsets}

    def run() -> Tensor:
        parts = [causal_conv1d(x, own, activation="silu", **rows)[0] for x, own in zip(xs, taps)] if convolve else xs
        return chunk_gated_delta_rule(
            *(part.unflatten(2, (HEADS, WIDTH)) for part in parts), a[None], b[None], A_log=log_rates, dt_bias=biases,
            use_qk_l2norm_in_kernel=True, use_beta_sigmoid_in_kernel=True, use_gate_in_kernel=True, **rows,
        )[0][0]  # fmt: skip

    return run, [*xs, b, a, log_rates, biases, *(taps if convolve else ())]


KERNELS: dict[str, Callable[[list[int]], Case]] = {
    "ours": ours,
    "ours, recomputing": functools.partial(ours, recompute=True),
    "fla": fla,
    "fla without the convolution": functools.partial(fla, convolve=False),
}


def first_call(case: Case) -> float:
    start, output = time.perf_counter(), case[0]()
    torch.autograd.grad(output, case[1], output)
    torch.cuda.synchronize()
    return time.perf_counter() - start


def speeds(case: Case) -> str:
    run, leaves = case
    grad = torch.randn_like(run())
    works = run, lambda: torch.autograd.grad(run(), leaves, grad)
    forward, both = (do_bench(work, warmup=10, rep=60, return_mode="median") for work in works)
    return f"{forward:.2f} ms forward, {both:.2f} ms with backward"


def main() -> None:
    lift_fla_guard()
    print(f"{torch.cuda.get_device_name()}, {HEADS} heads of {WIDTH}")
    for rows, lengths in ROWS.items():
        for name, build in KERNELS.items():
            case = build(lengths)
            print(f"{sum(lengths)} tokens in {rows}, {name}: first call {first_call(case):.1f} s, {speeds(case)}")


if __name__ == "__main__":
    main()
