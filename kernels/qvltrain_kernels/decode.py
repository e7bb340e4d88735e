"""Attention for one new token per sequence, over a shared prompt and the sequence's own tokens."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qvltrain_kernels.dispatch import triton_runs_on
from qvltrain_kernels.rope import rope_reference


class KVCache(NamedTuple):
    """Keys and values are stacked."""

    prompts: Tensor  # [2, tokens, heads, width], shared by a prompt's completions
    own: Tensor  # [2, sequences, heads, new tokens, width]


class DecodeLayout(NamedTuple):
    prompt_starts: Tensor  # int32 [sequences], into the prompts' flat cache
    prompt_lengths: Tensor  # int32 [sequences]
    newest: Tensor  # int64 [sequences]: the new token's place in the own cache. On the device, for a CUDA graph.


class Rotation(NamedTuple):
    """What `rope` takes, for the queries and the keys."""

    cos: Tensor
    sin: Tensor
    query_norm: Tensor | None
    key_norm: Tensor | None
    eps: float


def decode_attention_reference(
    query: Tensor, key: Tensor, value: Tensor, cache: KVCache, layout: DecodeLayout, rotation: Rotation | None
) -> Tensor:
    if rotation is not None:
        query = rope_reference(query, rotation.cos, rotation.sin, rotation.query_norm, rotation.eps)
        key = rope_reference(key, rotation.cos, rotation.sin, rotation.key_norm, rotation.eps)
    own, sequence = cache.own.transpose(2, 3), torch.arange(len(query), device=query.device)
    own[:, sequence, layout.newest] = torch.stack([key, value])
    # Places that are not visible may hold NaN, which no mask hides, so place 0 stands in for them.
    within = torch.arange(int(layout.prompt_lengths.max()), device=query.device)
    visible = within < layout.prompt_lengths[:, None]
    gathered = cache.prompts[:, (layout.prompt_starts[:, None] + within) * visible]
    since = torch.arange(int(layout.newest.max()) + 1, device=query.device)
    filled = since <= layout.newest[:, None]
    keys, values = torch.cat([gathered, own[:, sequence[:, None], since * filled]], dim=2).transpose(2, 3)
    mask = torch.cat([visible, filled], dim=1)[:, None, None]
    grouped = query.unflatten(1, (keys.shape[1], -1))
    return F.scaled_dot_product_attention(grouped, keys, values, mask).flatten(1, 2)


def decode_attention(
    query: Tensor, key: Tensor, value: Tensor, cache: KVCache, layout: DecodeLayout, rotation: Rotation | None = None
) -> Tensor:
    """Rotate the new tokens [sequences, heads, width], put their keys and values in the cache, and attend."""
    if not triton_runs_on(query.device):
        return decode_attention_reference(query, key, value, cache, layout, rotation)
    from qvltrain_kernels import decode_triton

    return decode_triton.decode_attention(query, key, value, cache, layout, rotation)
