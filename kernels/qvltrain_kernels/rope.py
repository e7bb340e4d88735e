"""Rotary position embedding over a flat token stream, with an optional RMS norm per head before it.

`x` is [tokens, heads, head_dim]; `cos` and `sin` are float32 [tokens, head_dim / 2]. M-RoPE and the vision tower's
2-D RoPE differ only in how those two tables are made.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qvltrain_kernels.dispatch import triton_runs_on


def rope_reference(x: Tensor, cos: Tensor, sin: Tensor, norm_weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    if norm_weight is not None:
        wide = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * norm_weight
    first, second = wide.chunk(2, dim=-1)
    cos, sin = cos[:, None], sin[:, None]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)


def rope(x: Tensor, cos: Tensor, sin: Tensor, norm_weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    if not triton_runs_on(x.device):
        return rope_reference(x, cos, sin, norm_weight, eps)
    return _Rope.apply(x, cos.contiguous(), sin.contiguous(), norm_weight, eps)


def rope_triple(
    qkv: Sequence[Tensor], cos: Tensor, sin: Tensor, norm_weights: Sequence[Tensor | None], eps: float
) -> tuple[Tensor, ...]:
    """Rotate queries and keys. All three gradients come side by side in one buffer, for `linear.py` to take as one."""
    if triton_runs_on(cos.device) and torch.is_grad_enabled():
        return _TripleRope.apply(cos.contiguous(), sin.contiguous(), eps, *qkv, *norm_weights)
    return *(rope(x, cos, sin, norm_weight, eps) for x, norm_weight in zip(qkv, norm_weights)), qkv[2]


def rope_packed(qkv: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Split [tokens, 3, heads, head_dim] into rotated queries, rotated keys and values."""
    if triton_runs_on(qkv.device) and qkv.requires_grad:
        return _PackedRope.apply(qkv, cos.contiguous(), sin.contiguous())
    query, key = rope(qkv[:, :2].flatten(1, 2), cos, sin).chunk(2, dim=1)
    return query, key, qkv[:, 2]


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, norm_weight: Tensor | None, eps: float) -> Tensor:
        from qvltrain_kernels.rope_triton import rotate

        # The parameter itself, as in `linear.py`.
        ctx.eps, ctx.norm_weight = eps, norm_weight
        ctx.save_for_backward(None if norm_weight is None else x, cos, sin)
        return rotate(x, cos, sin, norm_weight=norm_weight, eps=eps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        from qvltrain_kernels.rope_triton import rotate_backward

        x, cos, sin = ctx.saved_tensors
        grad_x = grad.new_empty(grad.shape)
        grad_weight = rotate_backward(grad, x, cos, sin, ctx.norm_weight, ctx.eps, grad_x, ctx.needs_input_grad[3])
        return grad_x, None, None, grad_weight, None


class _TripleRope(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, cos: Tensor, sin: Tensor, eps: float, query: Tensor, key: Tensor, value: Tensor, *norms: Tensor | None
    ) -> tuple[Tensor, ...]:
        from qvltrain_kernels.rope_triton import rotate

        ctx.eps, ctx.norms = eps, norms
        ctx.save_for_backward(cos, sin, *(None if norm is None else x for x, norm in zip((query, key), norms)))
        return *(rotate(x, cos, sin, norm_weight=norm, eps=eps) for x, norm in zip((query, key), norms)), value

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        from qvltrain_kernels.rope_triton import rotate, rotate_backward

        cos, sin, *saved = ctx.saved_tensors
        (tokens, _, head_dim), heads = grads[0].shape, [grad.shape[1] for grad in grads]
        parts = grads[0].new_empty(tokens, sum(heads), head_dim).split(heads, dim=1)
        norm_grads = [
            rotate_backward(grad, x, cos, sin, norm, ctx.eps, part, needed)
            for grad, norm, x, part, needed in zip(grads, ctx.norms, saved, parts, ctx.needs_input_grad[6:])
        ]
        rotate(grads[2], None, None, out=parts[2])
        return None, None, None, *parts, *norm_grads


class _PackedRope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        from qvltrain_kernels.rope_triton import rotate

        ctx.save_for_backward(cos, sin)
        query, key = rotate(qkv[:, :2].flatten(1, 2), cos, sin).chunk(2, dim=1)
        # A view of the values would keep the unrotated queries and keys alive until backward.
        return query, key, rotate(qkv[:, 2], None, None)

    @staticmethod
    def backward(ctx: Any, grad_query: Tensor, grad_key: Tensor, grad_value: Tensor) -> tuple[Tensor, None, None]:
        from qvltrain_kernels.rope_triton import rotate

        cos, sin = ctx.saved_tensors
        tokens, heads, head_dim = grad_query.shape
        grad = grad_query.new_empty(tokens, 3, heads, head_dim)
        rotate(grad_query, cos, sin, inverse=True, out=grad[:, 0])
        rotate(grad_key, cos, sin, inverse=True, out=grad[:, 1])
        rotate(grad_value, None, None, out=grad[:, 2])
        return grad, None, None
