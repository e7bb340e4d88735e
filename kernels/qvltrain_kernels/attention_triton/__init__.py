"""Flash attention over packed segments, with grouped key heads, for Hopper. The kernels are in Triton's Gluon.

Each warpgroup holds 64 tokens of a block, and computes softmax while the tensor cores run its own or another's
matmuls. Backward is two kernels and adds nothing atomically, so it is deterministic.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from qvltrain_kernels.attention import Segments
from qvltrain_kernels.attention_triton.backward import _key_value_gradients, _query_gradient
from qvltrain_kernels.attention_triton.forward import _forward
from qvltrain_kernels.attention_triton.plan import ROWS, Plan, Tiling
from qvltrain_kernels.dispatch import multiprocessors
from qvltrain_kernels.rope_triton import dense_heads

KERNELS = _forward, _query_gradient, _key_value_gradients
FORWARD, QUERY_GRADIENT, KEY_VALUE_GRADIENTS = range(len(KERNELS))
# For each kernel, by head size; timed on an H100.
TILINGS = {
    32: (Tiling(3, 128, 8), Tiling(3, 64, 8), Tiling(3, 64, 8, overlapped=False)),
    64: (Tiling(3, 128, 8, overlapped=False), Tiling(3, 64, 8), Tiling(3, 64, 8, overlapped=False)),
    72: (Tiling(3, 128, 6, overlapped=False), Tiling(3, 64, 8), Tiling(2, 64, 8)),
    80: (Tiling(2, 128, 8), Tiling(3, 64, 8), Tiling(2, 64, 8)),
    128: (Tiling(2, 128, 5), Tiling(2, 64, 6), Tiling(2, 64, 6)),
    256: (Tiling(2, 64, 5, slots=1), Tiling(2, 64, 3, slots=1), Tiling(2, 64, 4, slots=1, by_gradient=True)),
}
HEAD_SIZES = tuple(TILINGS)
# For the forward pass over Qwen2.5-VL's windows, which would leave half of a larger tile empty.
WINDOW_HEAD_SIZE, WINDOW_TILING = 80, Tiling(2, 64, 8, slots=4)


class _Launcher:
    """A kernel for one plan. Calling it compiled spares the host Triton's inspection of every descriptor."""

    def __init__(self, number: int, plan: Plan, device: torch.device) -> None:
        self.kernel, self.plan, self.device, self.compiled = KERNELS[number], plan, device, None
        self.work = ("after" if number == KEY_VALUE_GRADIENTS else "before") if plan.causal else "all"

    def __call__(self, held: list[Tensor], streamed: list[Tensor], dense: list[Tensor], segments: Segments) -> None:
        plan = self.plan
        # Descriptors need a CUDA context, which autograd's thread may lack until it has launched something: this zero.
        tickets = torch.zeros(1, dtype=torch.int32, device=self.device)
        sources = [part for tensor in held for part in plan.descriptors(tensor, ROWS.value)]
        sources += [part for tensor in streamed for part in plan.descriptors(tensor, plan.streamed)]
        blocks = segments.blocks(self.device, plan.held, self.work)
        grid = min(blocks.shape[0] * plan.heads, multiprocessors(self.device)), 1, 1
        arguments = *sources, *dense, held[0].shape[0], blocks, blocks.shape[0], tickets, plan
        if self.compiled is None:
            self.compiled = self.kernel[grid](*arguments, maxnreg=plan.registers)
        else:
            self.compiled[grid](*arguments)


@functools.cache
def _launcher(
    number: int, heads: int, key_heads: int, dim: int, causal: bool, windows: bool, device: torch.device, _: torch.dtype
) -> _Launcher:
    tiling = WINDOW_TILING if windows else TILINGS[dim][number]
    held_heads = key_heads if number == KEY_VALUE_GRADIENTS else heads
    return _Launcher(number, Plan(dim, held_heads, heads // key_heads, causal, *tiling), device)


def _kernel(number: int, query: Tensor, key: Tensor, segments: Segments, causal: bool) -> _Launcher:
    _, heads, dim = query.shape
    windows = number == FORWARD and dim == WINDOW_HEAD_SIZE and segments.longest <= WINDOW_TILING.streamed
    return _launcher(number, heads, key.shape[1], dim, causal, windows, query.device, query.dtype)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, segments: Segments, causal: bool) -> Tensor:
        query, key, value = dense_heads(query), dense_heads(key), dense_heads(value)
        tokens, heads, _ = query.shape
        output, log_sums = query.new_empty(query.shape), query.new_empty(heads, tokens, dtype=torch.float32)
        _kernel(FORWARD, query, key, segments, causal)([query], [key, value], [output, log_sums], segments)
        ctx.save_for_backward(query, key, value, output, log_sums)
        ctx.segments, ctx.causal = segments, causal
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, log_sums = ctx.saved_tensors
        grad, deltas = grad.contiguous(), torch.empty_like(log_sums)
        query_grad, key_grad, value_grad = (tensor.new_empty(tensor.shape) for tensor in (query, key, value))
        kernel = _kernel(QUERY_GRADIENT, query, key, ctx.segments, ctx.causal)
        kernel([query, grad], [key, value, output], [query_grad, log_sums, deltas], ctx.segments)
        kernel = _kernel(KEY_VALUE_GRADIENTS, query, key, ctx.segments, ctx.causal)
        kernel([key, value], [query, grad], [key_grad, value_grad, log_sums, deltas], ctx.segments)
        return query_grad, key_grad, value_grad, None, None


def triton_attention(query: Tensor, key: Tensor, value: Tensor, segments: Segments, causal: bool) -> Tensor:
    """If it is causal, the segments may be `Branches`."""
    return _Attention.apply(query, key, value, segments, causal)


def run_on_zeros(
    number: int, heads: int, key_heads: int, dim: int, causal: bool, device: torch.device, dtype: torch.dtype
) -> None:
    """One of `KERNELS` alone, so that threads can compile them side by side."""
    tokens = 256
    query, key = (torch.zeros(tokens, count, dim, device=device, dtype=dtype) for count in (heads, key_heads))
    sums, segments = torch.zeros(heads, tokens, device=device), Segments([tokens])
    tensors = {
        FORWARD: ([query], [key, key], [query, sums]),
        QUERY_GRADIENT: ([query, query], [key, key, query], [query, sums, sums]),
        KEY_VALUE_GRADIENTS: ([key, key], [query, query], [key, key, sums, sums]),
    }
    _kernel(number, query, key, segments, causal)(*tensors[number], segments)
