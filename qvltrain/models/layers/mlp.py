"""The gated MLP."""

import functools
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from qvltrain.models.layers.linear import Linear, RecomputeInput, linears
from qvltrain.models.layers.stepping import step_swiglu, step_update
from qvltrain.models.layers.sublayer import Backward, Context, Sublayer, dropped_copies
from qvltrain_kernels.float8 import swiglu_mlp_float8
from qvltrain_kernels.grouped import is_fused
from qvltrain_kernels.lora_mlp import COLUMNS, LARGEST_RANK, lora_mlp
from qvltrain_kernels.swiglu import swiglu

# A selection of tokens is padded to this, so that the kernels meet no new kind of shape.
SELECTION_MULTIPLE = 64


class Widths(Protocol):
    @property
    def hidden(self) -> int: ...

    @property
    def mlp(self) -> int: ...


class SwiGLU(Sublayer):
    def __init__(self, shape: Widths, last: bool = False, bias: bool = False, ends_block: bool = False) -> None:
        """With `ends_block`, the output goes straight to the next norm."""
        super().__init__()
        self.shape, self.last, self.ends_block = shape, last, ends_block
        self.gate_proj = Linear(shape.hidden, shape.mlp, bias)
        self.up_proj = Linear(shape.hidden, shape.mlp, bias)
        self.down_proj = Linear(shape.mlp, shape.hidden, bias)

    @property
    def layers(self) -> tuple[Linear, Linear, Linear]:
        return self.gate_proj, self.up_proj, self.down_proj

    def forward(self, x: Tensor, context: Context, recompute_input: RecomputeInput) -> Tensor:
        if self.ends_block and context.stepping:
            return step_update(step_swiglu(x, self.gate_proj, self.up_proj), self.down_proj)
        wanted = context.wanted
        if wanted is None or not self.last:
            return self._run(x, recompute_input)
        # No attention follows, so the other tokens' results would go unread.
        padded = F.pad(wanted, (0, SELECTION_MULTIPLE - len(wanted) % SELECTION_MULTIPLE))
        update = self._run(x.index_select(0, padded), None)
        return torch.zeros_like(x).index_copy_(0, wanted, update[: len(wanted)])

    def _run(self, x: Tensor, recompute_input: RecomputeInput) -> Tensor:
        if self.down_proj.in_float8(x):
            if self._weights_alone():
                return swiglu_mlp_float8(x, *(layer.weight for layer in self.layers))
        elif is_fused(x.device, x.dtype) and self.down_proj.adapter_is_fused and self._fused_rank():
            return lora_mlp(x, [layer.projection() for layer in self.layers], recompute_input)
        gate, up = linears(x, self.gate_proj, self.up_proj, recompute_input=recompute_input)
        activate = functools.partial(swiglu, gate, up)
        return self.down_proj(activate(), activate if recompute_input else None)

    def _weights_alone(self) -> bool:
        """An adapter that is switched off counts too: a reference must round as its policy does."""
        return all(layer.bias is None and layer.lora_A is None for layer in self.layers)

    def _fused_rank(self) -> int:
        """That of three plain adapters of one small rank and scale, which `lora_mlp` takes; or else 0."""
        kinds = {
            (len(layer.lora_A), layer.lora_scale)
            if layer.lora_A is not None and layer.lora_magnitude_vector is None and layer.bias is None
            else (0, 0.0)
            for layer in self.layers
        }
        (rank, scale), *others = kinds
        return rank if scale and rank <= LARGEST_RANK and not others else 0

    def _planned_fused_rank(self, backward: Backward) -> int:
        return 0 if backward.dropout or backward.element_size > 2 or self.down_proj.float8 else self._fused_rank()

    def kept(self, backward: Backward) -> float:
        hidden, mlp = self.shape.hidden, self.shape.mlp
        if backward.dropout:
            return 2 * mlp + dropped_copies(2 * hidden + mlp, backward)
        if backward.trains and self.down_proj.float8 and not backward.adapters:
            # One byte each, at every level of recomputation.
            return 2 * mlp + (hidden + mlp) / backward.element_size
        inputs = hidden if self._planned_fused_rank(backward) else hidden + mlp
        return 2 * mlp + inputs * (backward.trains and not backward.recomputes_inputs)

    def temporary(self) -> int:
        return 3 * self.shape.mlp

    def extra_temporary(self, backward: Backward) -> int:
        """As one node, it holds the gradient that comes in until its end."""
        rank = self._planned_fused_rank(backward)
        return rank and self.shape.hidden + 2 * rank * self.shape.mlp // COLUMNS

    def forward_only(self) -> int:
        return 3 * self.shape.mlp + self.shape.hidden * (1 + self.last)
