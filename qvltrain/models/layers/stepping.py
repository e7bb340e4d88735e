"""A block's linear layers in a decoding step, where each sequence has one token. See `decode_linear_triton.py`."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from qvltrain.models.layers.linear import Linear, linears
from qvltrain_kernels import decode_linear
from qvltrain_kernels.linear import Projection
from qvltrain_kernels.pointwise import Pointwise
from qvltrain_kernels.swiglu import swiglu


def step_linears(x: Tensor, *layers: Linear) -> Sequence[Tensor]:
    if projections := _projections(x, *layers):
        from qvltrain_kernels.decode_linear_triton import project

        return project(x, projections)
    return linears(x, *layers)


def step_swiglu(x: Tensor, gate: Linear, up: Linear) -> Tensor:
    if projections := _projections(x, gate, up):
        from qvltrain_kernels.decode_linear_triton import project_swiglu

        return project_swiglu(x, *projections)
    return swiglu(*linears(x, gate, up))


def step_update(x: Tensor, layer: Linear) -> Tensor:
    """A sublayer's output. It may come as partial sums, which only the norm in `step_ops` can take."""
    if projections := _projections(x, layer):
        from qvltrain_kernels.decode_linear_triton import project_in_parts

        return project_in_parts(x, *projections)
    return layer(x)


def step_ops(ops: Pointwise, device: torch.device) -> Pointwise:
    if not decode_linear.runs_on(device):
        return ops
    from qvltrain_kernels.decode_linear_triton import add_rms_norm

    return dataclasses.replace(ops, add_rms_norm=add_rms_norm)


def _projections(x: Tensor, *layers: Linear) -> list[Projection]:
    """Empty for layers that the kernels do not take, such as those with DoRA."""
    projections = [layer.projection() for layer in layers]
    whole = all(layer.adapter_is_fused and layer.lora_magnitude_vector is None for layer in layers)
    return projections if whole and decode_linear.takes(x, projections) else []
