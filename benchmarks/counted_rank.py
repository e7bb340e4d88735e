"""The peak memory of a simulated rank without a GPU, beside what `qvltrain plan` predicts.

    python -m benchmarks.counted_rank --config CONFIG --gpus 128 [--slice 1] [--gpu-memory-gib 79.2] [key=value ...]

As in benchmarks.simulated_rank, rank 0 runs two real steps in PyTorch's fake process group. Here its tensors are
hollow, the GPU's kernels allocate but do not run, and the bytes of the live tensors are summed. That leaves out the
libraries' workspaces and the allocator's rounding. It covers SFT under `ddp` and `fsdp`, without NF4 or offloading.
"""

import argparse
from typing import Any

import pytest
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves

import qvltrain
from benchmarks.hollow import hollow_tensors
from benchmarks.simulated_rank import STEPS, describe_plan, run_command, run_step, simulated_module
from qvltrain.commands.plan.report import advisor_for
from qvltrain.errors import UserError
from qvltrain.parallel.sizing import activation_budget
from qvltrain.runtime.memory import CUDA_CONTEXT_BYTES, GIB
from qvltrain_kernels import pointwise
from qvltrain_kernels.groups import Groups
from tests.support.live_bytes import FlashAttention, LiveBytes, pretend_gpu


class LiveRankBytes(LiveBytes):
    """Of the CPU's tensors, weights included. Its small tensors hold real values, so their copies must run."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented
        result = op(*args, **(kwargs or {}))
        for value in tree_leaves(result):
            if isinstance(value, Tensor) and value.untyped_storage().device.type == "cpu":
                self.note(value.untyped_storage())
        return result


def even_sizes(groups: Groups) -> Tensor:
    """The kernel that sorts the picks does not run, and its counts size the exchange's buffers."""
    picks, experts = len(groups.order), len(groups.ends)
    return (torch.arange(experts) + picks) // experts


def count(
    config: qvltrain.Config, gpus: int, token_slice: int = 0, gpu_memory_gib: float | None = None
) -> dict[str, Any]:
    if config.model.quantize:
        raise UserError("model.quantize: quantising needs real weights, so it cannot be counted")
    advisor, live, resize = advisor_for(config, gpus, gpu_memory_gib), LiveRankBytes(), torch.UntypedStorage.resize_
    plan = advisor.forecast()
    if plan.layout.strategy not in ("ddp", "fsdp") or plan.host_bytes:
        raise UserError(f"only ddp and fsdp without offloading can be counted, not {plan.layout}; {plan.recompute}")
    with pytest.MonkeyPatch.context() as patch, hollow_tensors(), live:
        pretend_gpu(patch)
        patch.setattr(Groups, "sizes", even_sizes)
        # FSDP2 frees and refills its gathered weights so, which no operator shows.
        patch.setattr(torch.UntypedStorage, "resize_", lambda storage, size: live.note(resize(storage, size)))
        with simulated_module(config, gpus, token_slice, torch.device("cpu"), plan) as module:
            runtime = module.runtime
            runtime.model.ops, runtime.model.attention = pointwise.fused(), FlashAttention.apply
            taken = CUDA_CONTEXT_BYTES + live.now + runtime.engine.transient_bytes()
            runtime.recompute.budget = activation_budget(advisor.cluster.memory_bytes - taken)
            runtime.recompute.most, live.peak = runtime.recompute.footprint.ladder[0], live.now
            for number in range(STEPS):
                run_step(module, number + 1)
    counted = {"counted_gib": round(live.peak / GIB, 2), "recompute": str(runtime.recompute.most)}
    return counted | {"plan": describe_plan(plan)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--gpu-memory-gib", type=float, help="by default an H100's")
    run_command(parser, count)
