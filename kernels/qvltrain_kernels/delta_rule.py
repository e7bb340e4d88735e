"""Gated DeltaNet's token mixing over packed rows.

Queries, keys and values pass a short causal convolution and SiLU, and the first two are scaled to unit length. Each
value head then keeps a state S [key width, value width], which is zero at the start of a row:

    beta = sigmoid(b);    log_decay = -exp(log_rate) softplus(a + bias)
    S ← exp(log_decay) S;    S ← S + beta k (v - Sᵀk)ᵀ;    output = Sᵀq / sqrt(key width)
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qvltrain_kernels import delta_rule_plain as plain
from qvltrain_kernels.attention import Segments
from qvltrain_kernels.dispatch import triton_runs_on

# The key width, value width and taps of every published model.
FUSED_SHAPE = (128, 128, 4)


class Projected(NamedTuple):
    """Consecutive value heads share a key head."""

    channels: Tensor  # [tokens, all queries, then all keys, then all values]
    b: Tensor  # [tokens, value heads]
    a: Tensor


class DeltaWeights(NamedTuple):
    filters: Tensor  # [channels, 1, taps]
    log_rates: Tensor  # [value heads]
    biases: Tensor


class HeadWidths(NamedTuple):
    key: int
    value: int


def delta_rule(
    inputs: Projected, weights: DeltaWeights, widths: HeadWidths, segments: Segments, recompute: bool = False
) -> Tensor:
    """[tokens, value heads, value width]. With `recompute`, only the inputs are kept for backward."""
    if not _takes_kernels(inputs, weights, widths):
        return plain.delta_rule(_by_head(inputs, weights, widths), weights.filters, segments)
    from qvltrain_kernels import delta_rule_triton

    return delta_rule_triton.delta_rule(_dense(inputs), weights, segments, recompute)


@torch.no_grad()
def delta_rule_prefill(
    inputs: Projected, weights: DeltaWeights, widths: HeadWidths, segments: Segments
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, and for each row the state and the convolution's history with which `delta_rule_step` goes on."""
    if _takes_kernels(inputs, weights, widths):
        from qvltrain_kernels.delta_rule_triton import prefill

        output, states = prefill(_dense(inputs), weights, segments)
    else:
        output, states = plain.prefill(_by_head(inputs, weights, widths), weights.filters, segments)
    offsets = segments.offsets(output.device).long()[:, None]
    places = offsets[1:] + torch.arange(1 - weights.filters.shape[2], 0, device=output.device)
    return output, states, torch.where((places >= offsets[:-1])[..., None], inputs.channels[places.clamp(min=0)], 0)


def delta_rule_step(
    inputs: Projected, weights: DeltaWeights, widths: HeadWidths, states: Tensor, history: Tensor
) -> Tensor:
    """One more token of each sequence. Updates its state and its history, [taps - 1, channels], in place."""
    if not _takes_kernels(inputs, weights, widths):
        return plain.step(_by_head(inputs, weights, widths), weights.filters, states, history)
    from qvltrain_kernels.delta_step_triton import step

    return step(_dense(inputs), weights, states, history)


def _takes_kernels(inputs: Projected, weights: DeltaWeights, widths: HeadWidths) -> bool:
    published = (*widths, weights.filters.shape[2]) == FUSED_SHAPE
    return published and inputs.channels.dtype.itemsize == 2 and triton_runs_on(inputs.channels.device)


def _dense(inputs: Projected) -> Projected:
    """The kernels take any distance between tokens, one for both gates, but no gaps within a token."""
    channels, b, a = inputs
    if b.stride() != a.stride() or b.stride(1) != 1:
        b, a = (gate.clone(memory_format=torch.contiguous_format) for gate in (b, a))
    return Projected(channels if channels.stride(1) == 1 else channels.contiguous(), b, a)


def _by_head(inputs: Projected, weights: DeltaWeights, widths: HeadWidths) -> plain.DeltaInputs:
    values, wide = inputs.b.shape[1] * widths.value, torch.promote_types(inputs.a.dtype, torch.float32)
    keys = (inputs.channels.shape[1] - values) // 2
    query, key, value = inputs.channels.split([keys, keys, values], dim=1)
    return plain.DeltaInputs(
        query.unflatten(1, (-1, widths.key)),
        key.unflatten(1, (-1, widths.key)),
        value.unflatten(1, (-1, widths.value)),
        log_decay=-weights.log_rates.to(wide).exp() * F.softplus(inputs.a.to(wide) + weights.biases),
        beta=inputs.b.to(wide).sigmoid(),
    )
