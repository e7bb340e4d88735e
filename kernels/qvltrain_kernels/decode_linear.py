"""Which linear maps the kernels in `decode_linear_triton.py` take. They have no backward pass."""

from collections.abc import Sequence

import torch
from torch import Tensor

from qvltrain_kernels.dispatch import is_hopper, triton_runs_on
from qvltrain_kernels.linear import Projection

# With more tokens, cuBLAS is faster.
MAX_TOKENS, MAX_RANK = 128, 64
WIDTH_MULTIPLE = 128


def runs_on(device: torch.device) -> bool:
    """The tiles are Hopper's."""
    return is_hopper(device) and triton_runs_on(device)


def takes(x: Tensor, projections: Sequence[Projection]) -> bool:
    return (
        runs_on(x.device)
        and x.element_size() == 2
        and len(x) <= MAX_TOKENS
        and all(isinstance(one.weight, Tensor) for one in projections)
        and all(size % WIDTH_MULTIPLE == 0 for one in projections for size in one.weight.shape)
        and all(one.lora_a is None or len(one.lora_a) <= MAX_RANK for one in projections)
    )
