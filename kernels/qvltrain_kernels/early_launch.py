"""Programmatic dependent launch: from Hopper on, a kernel may start while the one before it still runs.

A decoding step is hundreds of kernels of a few microseconds, so the gaps between them would be much of its time. A
kernel that is launched early must call `await_inputs` before it reads what an earlier kernel wrote, or writes anything.
"""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from qvltrain_kernels.dispatch import is_hopper


def launch_options(device: torch.device) -> dict[str, bool]:
    early = is_hopper(device)
    return {"EARLY": early, "launch_pdl": early}


@triton.jit
def await_inputs(EARLY: tl.constexpr) -> None:
    if EARLY:
        gdc_wait()


@triton.jit
def launch_next(EARLY: tl.constexpr) -> None:
    """The next kernel starts once every program has come here."""
    if EARLY:
        gdc_launch_dependents()
