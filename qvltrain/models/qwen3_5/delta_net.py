"""Gated DeltaNet: a mixer that carries a state of fixed size along each sequence."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from qvltrain.models.layers.linear import Linear, RecomputeInput, linears, parameter
from qvltrain.models.layers.norms import RMSNorm
from qvltrain.models.layers.sublayer import Backward, Context, Mixer, dropped_copies
from qvltrain.models.qwen3_5.shape import HybridShape
from qvltrain_kernels.attention import Segments
from qvltrain_kernels.delta_rule import (
    FUSED_SHAPE,
    DeltaWeights,
    HeadWidths,
    Projected,
    delta_rule,
    delta_rule_prefill,
    delta_rule_step,
)
from qvltrain_kernels.delta_rule_plain import slab_bytes
from qvltrain_kernels.gates import gated_rms_norm


class RecurrentCache(NamedTuple):
    """Each sequence has its own, which starts as a copy of its prompt's."""

    states: Tensor  # float32 [sequences, value heads, key width, value width]
    history: Tensor  # [sequences, taps - 1, channels]: the convolution's last inputs


@functools.lru_cache(maxsize=1)
def _with_padding_apart(lengths: tuple[int, ...], padding: int) -> Segments:
    """The last prompt's state must not take the padding in. A pass's layers share the result, and so its tables."""
    return Segments([*lengths[:-1], lengths[-1] - padding, padding] if padding else list(lengths))


class GatedDeltaNet(Mixer):
    def __init__(self, shape: HybridShape, layer: int) -> None:
        super().__init__()
        self.shape, self.layer, self.heads = shape, layer, shape.delta_key_heads
        key_width, self.value_width = self.heads * shape.delta_key_dim, shape.delta_value_heads * shape.delta_value_dim
        self.widths = [key_width, key_width, self.value_width]
        self.channels, self.head_widths = sum(self.widths), HeadWidths(shape.delta_key_dim, shape.delta_value_dim)
        self.fused = (*self.head_widths, shape.taps) == FUSED_SHAPE  # on a GPU
        self.replayable = self.fused
        self.in_proj_qkv = Linear(shape.hidden, self.channels, bias=False)
        self.in_proj_b = Linear(shape.hidden, shape.delta_value_heads, bias=False)
        self.in_proj_a = Linear(shape.hidden, shape.delta_value_heads, bias=False)
        self.in_proj_z = Linear(shape.hidden, self.value_width, bias=False)
        self.conv1d = nn.ParameterDict({"weight": parameter(self.channels, 1, shape.taps)})
        self.A_log, self.dt_bias = parameter(shape.delta_value_heads), parameter(shape.delta_value_heads)
        self.norm = RMSNorm(shape.delta_value_dim, shape.eps)
        self.out_proj = Linear(self.value_width, shape.hidden, bias=False)

    def forward(self, x: Tensor, context: Context, recompute_input: RecomputeInput) -> Tensor:
        projections = self.in_proj_qkv, self.in_proj_b, self.in_proj_a, self.in_proj_z
        qkv, b, a, gate = linears(x, *projections, recompute_input=recompute_input)
        # Heads differ in width, so each channel travels as a head of its own. Ranks still get whole heads.
        channels = (part.unsqueeze(2) for part in (b, a, *self._by_kind(qkv, 1, context)))
        # With shared prefixes, backward runs the rule again anyway.
        recompute = recompute_input is not None and context.sharing is None
        mixed = context.mix(functools.partial(self._mix, context, recompute), *channels)
        del qkv

        def gated() -> Tensor:
            return gated_rms_norm(mixed, gate.view(mixed.shape), self.norm.weight, self.norm.eps).flatten(1)

        return self.out_proj(gated(), gated if recompute_input else None)

    def _by_kind(self, channels: Tensor, dim: int, context: Context) -> Sequence[Tensor]:
        """Queries, keys and values apart, if ranks divide the heads of each."""
        return [channels] if context.sequence_group is None else channels.split(self.widths, dim)

    def _own_weights(self, context: Context) -> DeltaWeights:
        """Those of this rank's heads."""
        weights = DeltaWeights(self.conv1d["weight"], self.A_log, self.dt_bias)
        if (group := context.sequence_group) is None:
            return weights
        parts = self._by_kind(weights.filters, 0, context), [weights.log_rates], [weights.biases]
        return DeltaWeights(*(torch.cat([part.chunk(group.size)[group.rank] for part in own]) for own in parts))

    def _mix(self, context: Context, recompute: bool, *channels: Tensor) -> Tensor:
        b, a, *qkv = (part.squeeze(2) for part in channels)
        inputs = Projected(qkv[0] if len(qkv) == 1 else torch.cat(qkv, dim=1), b, a)
        rule = inputs, self._own_weights(context), self.head_widths
        if (decoding := context.decoding) is None:
            return delta_rule(*rule, context.segments, recompute)
        cache = decoding.caches[self.layer]
        if not isinstance(decoding.place, Tensor):
            return delta_rule_step(*rule, *cache)
        rows = _with_padding_apart(tuple(context.segments.lengths), len(b) - len(decoding.place))
        output, *ends = delta_rule_prefill(*rule, rows)
        assert decoding.heirs is not None
        for stored, by_prompt in zip(cache, ends):
            stored.index_copy_(0, decoding.heirs.slots, by_prompt.index_select(0, decoding.heirs.prompts))
        return output

    def kept(self, backward: Backward) -> float:
        # The convolution's input, the gate, and the output before its norm.
        size = self.channels + 2 * self.value_width
        if self.fused and not backward.recomputes_inputs:
            # The convolution's output, and each chunk's state and two matrices.
            size += self.channels + 3 * self.value_width
        if backward.dropout:
            return size + dropped_copies(4 * self.shape.hidden + self.value_width, backward)
        return size + (self.shape.hidden + self.value_width) * (backward.trains and not backward.recomputes_inputs)

    def temporary(self) -> int:
        # The gradient of the convolution's input. The kernels also store those of its output and of the states.
        return self.channels + 5 * self.value_width * self.fused

    def forward_only(self) -> int:
        return self.channels + 2 * self.value_width + (self.channels + self.value_width) * self.fused

    def workspace(self, backward: bool) -> int:
        return 0 if self.fused else slab_bytes(*self.head_widths, backward)

    def exchanged(self, ranks: int) -> int:
        return self.channels + self.value_width + 2 * self.shape.delta_value_heads

    def cached(self) -> int:
        return 0

    def state_bytes(self, element_size: int) -> int:
        return 4 * self.value_width * self.shape.delta_key_dim + element_size * (self.shape.taps - 1) * self.channels

    def decode_cache(self, prompt_tokens: int, sequences: int, new_tokens: int) -> RecurrentCache:
        # Zeros, because slots without a sequence are stepped too.
        shape, zeros = self.shape, self.A_log.new_zeros
        wide = torch.promote_types(self.A_log.dtype, torch.float32)
        states = zeros(sequences, shape.delta_value_heads, shape.delta_key_dim, shape.delta_value_dim, dtype=wide)
        return RecurrentCache(states, zeros(sequences, shape.taps - 1, self.channels))
