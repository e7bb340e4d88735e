"""Attention back ends over packed segments. None builds a mask over the pack."""

import importlib.util
from collections.abc import Callable

import torch
from torch import Tensor

from qvltrain.errors import UserError
from qvltrain_kernels.attention import Segments, attention_reference

# (query, key, value, segments, causal), each tensor [tokens, heads, head_dim]
Attention = Callable[[Tensor, Tensor, Tensor, Segments, bool], Tensor]


def varlen_attention(query: Tensor, key: Tensor, value: Tensor, segments: Segments, causal: bool) -> Tensor:
    """The FlashAttention-2 kernel inside PyTorch; its public wrapper takes no grouped heads in torch 2.11."""
    offsets, longest = segments.offsets(query.device), segments.longest
    forward = torch.ops.aten._flash_attention_forward
    return forward(query, key, value, offsets, offsets, longest, longest, 0.0, causal, False)[0]


def choose_attention(name: str, device: torch.device, dtype: torch.dtype) -> tuple[str, Attention]:
    fused = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0) and dtype.itemsize == 2
    if name == "auto":
        name = "varlen" if fused else "sdpa"
    if name == "sdpa":
        return name, attention_reference
    if not fused:
        raise UserError(f"model.attention: {name} needs a GPU from Ampere on, and bf16 or fp16; use auto or sdpa")
    assert importlib.util
    return name, varlen_attention
