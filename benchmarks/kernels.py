"""Our RoPE against the card's copy bandwidth and Liger's, and the attention back ends against each other.

python -m benchmarks.kernels
"""

import functools
from collections.abc import Callable

import torch
from liger_kernel.ops.rope import rope_forward as liger_rope
from triton.testing import do_bench

from qvltrain.models.layers.backends import attention_by_shape, varlen_attention
from qvltrain_kernels.attention import Segments
from qvltrain_kernels.attention_triton import triton_attention
from qvltrain_kernels.rope_triton import rotate, rotate_backward

ROPE_TOKENS = 65536
ROWS = [2600, 2100, 1900, 1700, 1500, 1400, 1300, 1200, 1000, 800, 500, 384]
PICTURES = [4096, 2304, 3584, 1600, 4800, 2880, 3136, 2016, 5120, 2464]
# lengths, query heads, key heads, head size, causal
ATTENTION_CASES = {
    "packed rows": (ROWS, 16, 8, 128, True),
    "packed rows, head size 256": (ROWS, 8, 2, 256, True),
    "one long row": ([22528], 32, 8, 128, True),
    "pictures, head size 64": (PICTURES, 16, 16, 64, False),
    "pictures, head size 72": (PICTURES, 16, 16, 72, False),
    "pictures, head size 80": (PICTURES, 16, 16, 80, False),
    "windows, head size 80": ([64, 64, 64, 64, 48] * 105, 16, 16, 80, False),
}
random = functools.partial(torch.randn, device="cuda", dtype=torch.bfloat16)


def seconds(work: Callable[[], object]) -> float:
    return do_bench(work, warmup=10, rep=40, return_mode="median") / 1000


def report_rope(head_dim: int, copy_rate: float) -> None:
    x, grad, weight = random(ROPE_TOKENS, 16, head_dim), random(ROPE_TOKENS, 16, head_dim), random(head_dim)
    cos, sin = torch.rand(2, ROPE_TOKENS, head_dim // 2, device="cuda")
    wide = [table.repeat(1, 2)[None].bfloat16() for table in (cos, sin)]
    query, key = x[None].transpose(1, 2), grad[None].transpose(1, 2)
    # How many tensors of x's size each call reads and writes; the angle tables are not counted.
    cases = {
        "forward": (2, lambda: rotate(x, cos, sin)),
        "backward": (2, lambda: rotate(grad, cos, sin, inverse=True)),
        "with norm, forward": (2, lambda: rotate(x, cos, sin, norm_weight=weight, eps=1e-6)),
        "with norm, backward": (3, lambda: rotate_backward(grad, x, cos, sin, weight, 1e-6, torch.empty_like(x), True)),
        "Liger forward": (4, lambda: liger_rope(query, key, *wide)),
    }
    shares = (f"{name} {moved * x.nbytes / seconds(work) / copy_rate:.0%}" for name, (moved, work) in cases.items())
    print(f"RoPE, head size {head_dim}, share of copy bandwidth: {'; '.join(shares)}")


def report_attention(name: str) -> None:
    lengths, heads, key_heads, head_dim, causal = ATTENTION_CASES[name]
    inputs = [random(sum(lengths), count, head_dim, requires_grad=True) for count in (heads, key_heads, key_heads)]
    segments, grad = Segments(lengths), random(sum(lengths), heads, head_dim)
    flops = 4 * heads * head_dim * sum(length**2 for length in lengths) / (1 + causal) / 1e12
    rates = []
    for attention in (varlen_attention, triton_attention, attention_by_shape):
        forward = functools.partial(attention, *inputs, segments, causal)
        both = seconds(lambda forward=forward: torch.autograd.grad(forward(), inputs, grad))
        rates.append(f"{attention.__name__} {flops / seconds(forward):.0f} / {3.5 * flops / both:.0f}")
    print(f"Attention, {name}, TFLOP/s forward / with backward: {'; '.join(rates)}")


def main() -> None:
    source = random(2**29)
    target = torch.empty_like(source)
    copy_rate = 2 * source.nbytes / seconds(lambda: target.copy_(source))
    print(f"{torch.cuda.get_device_name()}: copies at {copy_rate / 1e12:.2f} TB/s")
    for head_dim in (64, 72, 128):
        report_rope(head_dim, copy_rate)
    for name in ATTENTION_CASES:
        report_attention(name)


if __name__ == "__main__":
    main()
