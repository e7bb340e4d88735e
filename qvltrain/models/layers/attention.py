"""Causal self-attention with grouped keys and values."""

import dataclasses
import math
from collections.abc import Sequence

from torch import Tensor

from qvltrain.models.layers.backends import takes_branches
from qvltrain.models.layers.linear import Linear, RecomputeInput, linears
from qvltrain.models.layers.norms import RMSNorm
from qvltrain.models.layers.stepping import step_linears, step_update
from qvltrain.models.layers.sublayer import Backward, Context, Mixer, dropped_copies
from qvltrain.models.shapes import TextShape
from qvltrain_kernels.decode import DecodeLayout, KVCache, Rotation, decode_attention
from qvltrain_kernels.rope import rope_triple


class SelfAttention(Mixer):
    replayable = True

    def __init__(self, shape: TextShape, layer: int) -> None:
        super().__init__()
        self.shape, self.layer, self.heads = shape, layer, shape.heads
        self.query_width, self.key_width = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
        self.q_proj = Linear(shape.hidden, self.query_width, shape.qkv_bias)
        self.k_proj = Linear(shape.hidden, self.key_width, shape.qkv_bias)
        self.v_proj = Linear(shape.hidden, self.key_width, shape.qkv_bias)
        self.o_proj = Linear(self.query_width, shape.hidden, shape.output_bias)
        self.q_norm = RMSNorm(shape.head_dim, shape.eps) if shape.qk_norm else None
        self.k_norm = RMSNorm(shape.head_dim, shape.eps) if shape.qk_norm else None

    def forward(self, x: Tensor, context: Context, recompute_input: RecomputeInput) -> Tensor:
        if context.stepping:
            return self._step(x, context)
        heads = self._heads(linears(x, self.q_proj, self.k_proj, self.v_proj, recompute_input=recompute_input))
        query, key, value = rope_triple(heads, context.cos, context.sin, self._norm_weights(), self.shape.eps)
        return self.o_proj(self._attend(query, key, value, context).flatten(1))

    def _step(self, x: Tensor, context: Context) -> Tensor:
        query, key, value = self._heads(step_linears(x, self.q_proj, self.k_proj, self.v_proj))
        rotation = Rotation(context.cos, context.sin, *self._norm_weights(), self.shape.eps)
        return step_update(self._attend(query, key, value, context, rotation).flatten(1), self.o_proj)

    def _heads(self, projected: Sequence[Tensor]) -> list[Tensor]:
        return [y.unflatten(1, (-1, self.shape.head_dim)) for y in projected]

    def _norm_weights(self) -> tuple[Tensor | None, Tensor | None]:
        return (None, None) if self.q_norm is None or self.k_norm is None else (self.q_norm.weight, self.k_norm.weight)

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, context: Context, rotation: Rotation | None = None
    ) -> Tensor:
        """Queries and keys come rotated, unless a decoding step leaves that to its kernel."""
        if context.decoding is not None:
            cache, place = context.decoding.caches[self.layer], context.decoding.place
            if isinstance(place, DecodeLayout):
                return decode_attention(query, key, value, cache, place, rotation)
            cache.prompts[0].index_copy_(0, place, key[: len(place)])
            cache.prompts[1].index_copy_(0, place, value[: len(place)])
        ranks = 1 if context.sequence_group is None else context.sequence_group.size
        # With more ranks than key heads, each rank gets a copy of the one that its queries use.
        if (copies := ranks // math.gcd(ranks, self.shape.kv_heads)) > 1:
            key, value = key.repeat_interleave(copies, 1), value.repeat_interleave(copies, 1)
        if context.sharing is not None and takes_branches(context.attention, self.shape.head_dim):
            context = dataclasses.replace(context, segments=context.sharing.branches, sharing=None)
        return context.mix(lambda q, k, v: context.attention(q, k, v, context.segments, True), query, key, value)

    def flops_per_pair(self) -> int:
        # Two matmuls, over half of the pairs.
        return 2 * self.query_width

    def kept(self, backward: Backward) -> float:
        # In FP8 the values share a buffer with the unrotated queries and keys.
        size = (2 + (self.shape.qk_norm or self.o_proj.float8)) * (self.query_width + self.key_width)
        if backward.trains and self.o_proj.float8 and not backward.adapters:
            return size + (self.shape.hidden + self.query_width) / backward.element_size
        if backward.sequence_parallel and backward.trains:
            # Attention keeps its output by heads, and the next projection the same by tokens.
            size += self.query_width
        if backward.dropout:
            return size + dropped_copies(3 * self.shape.hidden + self.query_width, backward)
        return size + self.shape.hidden * (backward.trains and not backward.recomputes_inputs)

    def temporary(self) -> int:
        # Four gradients. FlashAttention also sums the query's in float32, and has the other two for each query head.
        return 6 * self.query_width + 2 * self.key_width

    def forward_only(self) -> int:
        # Projected and rotated; then the heads' output, and its projection.
        return 3 * (self.query_width + self.key_width) + self.shape.hidden

    def exchanged(self, ranks: int) -> int:
        return 2 * (self.query_width + math.lcm(self.shape.kv_heads, ranks) * self.shape.head_dim)

    def cached(self) -> int:
        return 2 * self.key_width

    def decode_cache(self, prompt_tokens: int, sequences: int, new_tokens: int) -> KVCache:
        empty, heads, width = self.o_proj.weight.new_empty, self.shape.kv_heads, self.shape.head_dim
        return KVCache(empty(2, prompt_tokens, heads, width), empty(2, sequences, heads, new_tokens, width))
