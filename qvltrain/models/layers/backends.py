"""Attention back ends over packed segments. None builds a mask over the pack."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qvltrain.errors import UserError
from qvltrain_kernels.attention import Segments, attention_reference

# (query, key, value, segments, causal), each tensor [tokens, heads, head_dim]
Attention = Callable[[Tensor, Tensor, Tensor, Segments, bool], Tensor]

# The module of each flash-attn generation, and the compute capabilities (major) on which we use it.
FLASH_ATTN = {3: ("flash_attn_interface", (9,)), 4: ("flash_attn.cute", (9, 10, 11)), 2: ("flash_attn", (8, 9, 10, 12))}
HOPPER = 9
# At other head sizes, such as the larger vision tower's 72, releases of flash-attn 4 give wrong gradients.
FLASH_ATTN_4_HEAD_MULTIPLE = 32
# Larger heads, such as Qwen3.5's of 256, train in flash-attn 4 only in some releases and on some GPUs.
FLASH_ATTN_4_LARGEST_HEAD = 128


def varlen_attention(query: Tensor, key: Tensor, value: Tensor, segments: Segments, causal: bool) -> Tensor:
    """The FlashAttention-2 kernel inside PyTorch; its public wrapper takes no grouped heads in torch 2.11."""
    offsets, longest = segments.offsets(query.device), segments.longest
    forward = torch.ops.aten._flash_attention_forward
    return forward(query, key, value, offsets, offsets, longest, longest, 0.0, causal, False)[0]


def flash_attention(kernel: Any, query: Tensor, key: Tensor, value: Tensor, segments: Segments, causal: bool) -> Tensor:
    offsets, longest = segments.offsets(query.device), segments.longest
    # By keyword: the generations order their arguments differently, and the fourth also returns the log-sums.
    lengths = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "max_seqlen_q": longest, "max_seqlen_k": longest}
    output = kernel(query, key, value, **lengths, causal=causal)
    return output[0] if isinstance(output, tuple) else output


def flash_attention_4(
    kernel: Any, query: Tensor, key: Tensor, value: Tensor, segments: Segments, causal: bool
) -> Tensor:
    if query.shape[2] % FLASH_ATTN_4_HEAD_MULTIPLE or query.shape[2] > FLASH_ATTN_4_LARGEST_HEAD:
        return varlen_attention(query, key, value, segments, causal)
    return flash_attention(kernel, query, key, value, segments, causal)


def attention_by_shape(query: Tensor, key: Tensor, value: Tensor, segments: Segments, causal: bool) -> Tensor:
    """For Hopper without flash-attn 3: our kernel, at the head sizes that it is tiled for."""
    from qvltrain_kernels.attention_triton import HEAD_SIZES, triton_attention

    packed = triton_attention if query.shape[2] in HEAD_SIZES else varlen_attention
    return packed(query, key, value, segments, causal)


def takes_branches(attention: Attention, head_dim: int) -> bool:
    """Whether it reads shared prefixes in place, given `Branches` as its segments."""
    if attention is not attention_by_shape:
        return False
    from qvltrain_kernels.attention_triton import HEAD_SIZES

    return head_dim in HEAD_SIZES


def choose_attention(name: str, device: torch.device, dtype: torch.dtype) -> tuple[str, Attention]:
    """The back end that `model.attention` asks for, and its description."""
    major = torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 0
    fused = major >= 8 and dtype.itemsize == 2
    if name == "sdpa" or (name == "auto" and not fused):
        return "sdpa", attention_reference
    if not fused:
        raise UserError(f"model.attention: {name} needs a GPU from Ampere on, and bf16 or fp16; use auto or sdpa")
    if name in ("auto", "flash_attn"):
        generation, kernel = _installed_flash_attn(major)
        if generation == 4:
            description = f"flash-attn 4 (varlen where {FLASH_ATTN_4_HEAD_MULTIPLE} does not divide the head size)"
            return description, functools.partial(flash_attention_4, kernel)
        # On Hopper the second generation leaves the newer instructions unused.
        if kernel is not None and (name == "flash_attn" or (generation, major) != (2, HOPPER)):
            return f"flash-attn {generation}", functools.partial(flash_attention, kernel)
        if name == "flash_attn":
            raise UserError("model.attention: no flash-attn that suits this GPU can be imported")
    if name == "triton" and major != HOPPER:
        raise UserError("model.attention: triton is tiled for Hopper GPUs (H100, H200); use auto")
    if name != "varlen" and major == HOPPER:
        return "Triton", attention_by_shape
    return "varlen", varlen_attention


def _installed_flash_attn(major: int) -> tuple[int, Any]:
    for generation, (module, majors) in FLASH_ATTN.items():
        try:
            if major in majors:
                return generation, importlib.import_module(module).flash_attn_varlen_func
        except (ImportError, AttributeError):
            continue
    return 0, None
