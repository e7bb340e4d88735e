"""silu(gate) × up. On a GPU both gradients come side by side in one buffer, for `linear.py` to take as one."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qvltrain_kernels.dispatch import triton_runs_on


def swiglu_reference(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    if not triton_runs_on(gate.device):
        return swiglu_reference(gate, up)
    # The two may be halves of one matmul's output.
    if gate.stride() != up.stride() or gate.stride(1) != 1:
        gate, up = gate.contiguous(), up.contiguous()
    return _SwiGLU.apply(gate, up)


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        from qvltrain_kernels.swiglu_triton import activate

        ctx.save_for_backward(gate, up)
        return activate(gate, up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        from qvltrain_kernels.swiglu_triton import joined_gradients

        return joined_gradients(grad.contiguous(), *ctx.saved_tensors).chunk(2, dim=1)
