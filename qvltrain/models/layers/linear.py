"""Weights and linear maps. Parameters are created empty: their values always come from a checkpoint."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qvltrain_kernels.float8 import project_float8
from qvltrain_kernels.linear import Projection, dora_gain, project

# In elements. In a pass whose residual stream is no larger, launching FP8's casts takes as long as FP8 saves.
SMALL_STREAM = 2**23

# Gives a layer's input again in backward, so that it need not be kept.
RecomputeInput = Callable[[], Tensor] | None


def most_bf16_tokens(hidden: int) -> int:
    """Under `model.fp8`, passes up to this size stay in bf16."""
    return SMALL_STREAM // hidden


def parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape))


class Embedding(nn.Module):
    """A matrix with a row for each token or position. Some rows of a frozen one can train, apart from it."""

    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.weight = parameter(rows, width)
        self.token_rows: nn.Parameter | None = None
        self.token_ids: tuple[int, ...] = ()  # The rows that those stand in for. Empty switches them off.
        self.fixed_matrix: Tensor | None = None  # while the weights cannot change

    def lookup(self, ids: Tensor, padding_id: int | None) -> Tensor:
        x = F.embedding(ids, self.weight, padding_id)
        if self.token_rows is None or not self.token_ids:
            return x
        places = _row_tables(self.token_ids, len(self.weight), ids.device)[1][ids]
        return torch.where(places[:, None] < 0, x, F.embedding(places.clamp(min=0), self.token_rows))

    def matrix(self) -> Tensor:
        """With rows apart it is a copy, whose `trained_rows` spares the cross-entropy the other rows' gradient."""
        if self.token_rows is None or not self.token_ids:
            return self.weight
        if self.fixed_matrix is not None:
            return self.fixed_matrix
        index = _row_tables(self.token_ids, len(self.weight), self.weight.device)[0]
        matrix = self.weight.index_copy(0, index, self.token_rows)
        matrix.trained_rows = self.token_rows, index  # type: ignore[attr-defined]
        return matrix


@functools.cache
@torch.inference_mode(False)
def _row_tables(ids: tuple[int, ...], rows: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The ids, and for every row its place among them or -1. As buffers, engines would cast them."""
    index, places = torch.tensor(ids, device="cpu"), torch.full((rows,), -1, device="cpu")
    places[index] = torch.arange(len(ids), device="cpu")
    return index.to(device), places.to(device)


class Adaptable(nn.Module):
    """A weight [..., outputs, inputs] that may be quantised, with room for a LoRA adapter."""

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.weight = parameter(*shape)
        self.lora_A: nn.Parameter | None = None
        self.lora_B: nn.Parameter | None = None
        self.lora_scale = 0.0  # Zero switches the adapter off.
        self.lora_dropout = 0.0
        self.float8 = False  # in training only


class Linear(Adaptable):
    def __init__(self, inputs: int, outputs: int, bias: bool) -> None:
        super().__init__(outputs, inputs)
        self.bias = parameter(outputs) if bias else None
        self.lora_magnitude_vector: nn.Parameter | None = None  # DoRA's
        self.fixed_gain: Tensor | None = None  # while the weights cannot change

    def forward(self, x: Tensor, recompute_input: RecomputeInput = None) -> Tensor:
        return linears(x, self, recompute_input=recompute_input)[0]

    @property
    def adapter_is_fused(self) -> bool:
        """Under dropout each adapter draws its own mask."""
        return not (self.training and self.lora_dropout > 0)

    def in_float8(self, x: Tensor) -> bool:
        """It speaks for all layers that share x. The first of those has the stream's width as its shorter side."""
        return self.float8 and self.training and x.shape[0] > most_bf16_tokens(min(self.weight.shape))

    def projection(self) -> Projection:
        if self.lora_scale == 0 or not self.adapter_is_fused:
            return Projection(self.weight, self.bias)
        bias = self.bias if self.lora_magnitude_vector is None else None
        return Projection(self.weight, bias, self.lora_A, self.lora_B, self.lora_scale)

    def _adapted(self) -> Projection:
        return Projection(self.weight, None, self.lora_A, self.lora_B, self.lora_scale)

    def gain(self) -> Tensor | None:
        """By how much DoRA lengthens each row."""
        if self.lora_magnitude_vector is None or not self.lora_scale:
            return None
        return dora_gain(self._adapted(), self.lora_magnitude_vector) if self.fixed_gain is None else self.fixed_gain

    def finish_adapter(self, x: Tensor, y: Tensor) -> Tensor:
        """What `projection` has left out of its result."""
        assert self.lora_A is not None
        assert self.lora_B is not None
        gain = self.gain()
        if not self.adapter_is_fused:
            dropped = F.dropout(x, self.lora_dropout)
            y = y.addmm(F.linear(dropped, self.lora_A), self.lora_B.t(), alpha=self.lora_scale)
            return y if gain is None else y.addcmul(project(dropped, [self._adapted()])[0], gain)
        assert gain is not None
        return y.addcmul(y, gain) if self.bias is None else y.addcmul(y, gain) + self.bias


def linears(x: Tensor, *layers: Linear, recompute_input: RecomputeInput = None) -> list[Tensor]:
    """Several linear maps of one input."""
    apply = project_float8 if layers[0].in_float8(x) else project
    outputs = list(apply(x, [layer.projection() for layer in layers], recompute_input))
    for number, layer in enumerate(layers):
        if layer.lora_scale and not (layer.adapter_is_fused and layer.lora_magnitude_vector is None):
            outputs[number] = layer.finish_adapter(x, outputs[number])
    return outputs
