"""Which linear maps the kernels in `decode_linear_triton.py` take. They have no backward pass."""

from collections.abc import Sequence

import torch
from torch import Tensor

from qvltrain_kernels.dispatch import triton_runs_on
from qvltrain_kernels.linear import Projection

# With more tokens, cuBLAS is faster.
MAX_TOKENS, MAX_RANK = 128, 64
WIDTH_MULTIPLE = 128


def runs_on(device: torch.device) -> bool:
    """The tiles are Hopper's."""
    return device.type == "cuda" and triton_runs_on(device) and torch.cuda.get_device_capability(device)[0] == 9


def takes(x: Tensor, projections: Sequence[Projection]) -> bool:
    return (
        runs_on(x.device)
        and x.element_size() == 2
        and len(x) <= MAX_TOKENS
        and all(isinstance(one.weight, Tensor) for one in projections)
        and all(size % WIDTH_MULTIPLE == 0 for one in projections for size in one.weight.shape)
        and all(one.lora_a is None or len(one.lora_a) <= MAX_RANK for one in projections)
    )
