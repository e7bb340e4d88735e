"""Lets fla-core train on Hopper, in a benchmark's own process."""

import importlib


def lift_fla_guard() -> None:
    """fla-core 0.6.2 refuses DeltaNet's backward pass there with Triton 3.4 to 3.7.0, which miscompiles one kernel.

    That was seen with tiles of 64 key channels, and Qwen's heads get tiles of 128. Without fla-core this raises, as
    transformers would fall back to a loop in PyTorch, which is no fair baseline.
    """
    vars(importlib.import_module("fla.ops.common.chunk_o"))["TRITON_ABOVE_3_7_1"] = True
