"""Attention whose output is gated, and whose heads are rotated only in part."""

from torch import Tensor

from qvltrain.models.layers.attention import SelfAttention
from qvltrain.models.layers.linear import Linear, RecomputeInput, linears
from qvltrain.models.layers.norms import OffsetRMSNorm
from qvltrain.models.layers.sublayer import Backward, Context
from qvltrain.models.shapes import TextShape
from qvltrain_kernels.gates import sigmoid_gate, split_and_rotate


class GatedAttention(SelfAttention):
    q_norm: OffsetRMSNorm
    k_norm: OffsetRMSNorm

    def __init__(self, shape: TextShape, layer: int) -> None:
        super().__init__(shape, layer)
        self.q_proj = Linear(
            shape.hidden, 2 * self.query_width, shape.qkv_bias
        )  # for each head, its query and its gate
        self.q_norm, self.k_norm = OffsetRMSNorm(shape.head_dim, shape.eps), OffsetRMSNorm(shape.head_dim, shape.eps)

    def forward(self, x: Tensor, context: Context, recompute_input: RecomputeInput) -> Tensor:
        with_gates, *others = linears(x, self.q_proj, self.k_proj, self.v_proj, recompute_input=recompute_input)
        heads = with_gates.unflatten(1, (self.heads, -1)), *(y.unflatten(1, (-1, self.shape.head_dim)) for y in others)
        norms = self.q_norm.weight, self.k_norm.weight
        query, gate, key, value = split_and_rotate(heads, context.cos, context.sin, norms, self.shape.eps)
        attended = self._attend(query, key, value, context)

        def gated() -> Tensor:
            return sigmoid_gate(attended, gate).flatten(1)

        return self.o_proj(gated(), gated if recompute_input else None)

    def kept(self, backward: Backward) -> float:
        # The gate and, apart from attention's output, the next projection's input.
        gated = backward.trains and not (backward.recomputes_inputs or backward.dropout)
        by_tokens = backward.sequence_parallel and not backward.trains
        return super().kept(backward) + self.query_width * (1 + gated + by_tokens)

    def forward_only(self) -> int:
        return super().forward_only() + self.query_width
