"""What surrounds Qwen3.5's two mixers: their output gates, and the norm and partial RoPE of attention's heads.

Tensors are [tokens, heads, head_dim]. `cos` and `sin` are as in `rope.py`, for the first channels of a head.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from qvltrain_kernels.dispatch import triton_runs_on
from qvltrain_kernels.pointwise import rms_norm
from qvltrain_kernels.rope import rope_reference


def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    if not triton_runs_on(x.device):
        return x * gate.sigmoid()
    from qvltrain_kernels.gates_triton import Gate

    return Gate.apply(x, gate, None, 0.0)


def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Each head's norm, times silu(gate)."""
    if not triton_runs_on(x.device):
        return rms_norm(x, weight, eps) * F.silu(gate)
    from qvltrain_kernels.gates_triton import Gate

    return Gate.apply(x, gate, weight, eps)


def split_and_rotate(
    qkv: Sequence[Tensor], cos: Tensor, sin: Tensor, norm_weights: Sequence[Tensor], eps: float
) -> tuple[Tensor, ...]:
    """Queries, gates, keys and values, where the first of `qkv` has each head's query and then its gate.

    The norms multiply by 1 + weight. On a GPU the gradients come side by side in one buffer, for `linear.py`.
    """
    if triton_runs_on(cos.device):
        from qvltrain_kernels.gates_triton import SplitAndRotate

        return SplitAndRotate.apply(cos.contiguous(), sin.contiguous(), eps, *qkv, *norm_weights)

    def positioned(x: Tensor, weight: Tensor) -> Tensor:
        turned, rest = rms_norm(x, weight, eps, 1.0).tensor_split([2 * cos.shape[1]], dim=2)
        return torch.cat([rope_reference(turned, cos, sin), rest], dim=2)

    query, gate = qkv[0].chunk(2, dim=2)
    return positioned(query, norm_weights[0]), gate, positioned(qkv[1], norm_weights[1]), qkv[2]
