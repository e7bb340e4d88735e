"""The collectives of one training step, and the bytes that a rank sends, on many simulated ranks. It needs no GPU.

    python -m benchmarks.traffic [--size 8b] [--gpus 16 64] [--strategies ddp fsdp zero3] [--passes 1 4]
                                 [--set key=value ...]

Rank 0 runs the real step in bf16, at the model's published dimensions, in PyTorch's fake process group. Large tensors
are hollow: they have their shapes and addresses, but no memory, and nothing is computed on them. Bytes are those of
ring algorithms. The third step is counted, as ZeRO-3 takes two to settle what it prefetches. Under `parallel.keep=auto`
the ranks keep what they would on H100s. Linux only.
"""

import argparse
import itertools
import json
import mmap
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._guards import active_fake_mode
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import qvltrain
from benchmarks.simulated_rank import run_step, simulated_module
from benchmarks.speed.checkpoints import QWEN3_VL_SIZES, qwen3_vl_dimensions
from qvltrain.commands.plan.report import advisor_for
from qvltrain.demo.tiny_model import write_model_description
from tests.support import chat, write_rows
from tests.support.launch import launch

MOST_REAL_ELEMENTS = 2**16
MAP_NORESERVE = 0x4000
ROW_TOKENS = 8192
MATMULS = ("mm", "addmm", "addmm_", "bmm")
# By the operator's name: the argument that is the whole message, and how often a ring passes it round.
COLLECTIVES = {
    "allreduce_": ("all-reduce", 0, 2),
    "_allgather_base_": ("all-gather", 0, 1),
    "_reduce_scatter_base_": ("reduce-scatter", 1, 1),
    "broadcast_": ("broadcast", 0, 1),
    "alltoall_base_": ("all-to-all", 1, 1),
}


class HollowTensors(TorchDispatchMode):
    """It notes each collective, with the bytes that it would send, and each matmul."""

    def __init__(self) -> None:
        super().__init__()
        self.events: list[tuple[str, float]] = []
        self.counting = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        if DTensor in types:
            return NotImplemented  # It comes back as its local part.
        if active_fake_mode() is not None:
            return op(*args, **kwargs)  # DTensor is working out a shape.
        if op.namespace == "c10d":
            return self._collective(op, name, args)
        if self.counting and name in MATMULS:
            self.events.append(("matmul", 0))
        given = [value for value in tree_leaves((args, kwargs)) if isinstance(value, Tensor)]
        on_meta = str(kwargs.get("device") or (given and given[0].device)) == "meta"
        if on_meta or op.is_view or torch.Tag.inplace_view in op.tags or name in ("set_", "is_set_to"):
            return op(*args, **kwargs)
        is_large = any(map(_is_large, given))
        if op._schema.is_mutable:
            return _written(op, args, kwargs) if is_large else op(*args, **kwargs)
        if not (is_large or "device" in kwargs):
            return op(*args, **kwargs)
        args_meta, kwargs_meta = tree_map_only(Tensor, _on_meta, (args, kwargs))
        shapes = op(*args_meta, **kwargs_meta | ({"device": "meta"} if "device" in kwargs else {}))
        if not (is_large or any(_is_large(value) for value in tree_leaves(shapes) if isinstance(value, Tensor))):
            return op(*args, **kwargs)
        return tree_map_only(Tensor, _hollow, shapes)

    def _collective(self, op: Any, name: str, args: Any) -> Any:
        if self.counting:
            kind, message, rounds = COLLECTIVES[name]
            ranks = dist.ProcessGroup.unbox(next(one for one in args if isinstance(one, torch.ScriptObject))).size()
            self.events.append((kind, rounds * (1 - 1 / ranks) * sum(t.nbytes for t in tree_leaves(args[message]))))
        # The fake group copies between its arguments.
        return op(*tree_map_only(Tensor, lambda tensor: tensor.new_empty(0), args))


def _is_large(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.numel() > MOST_REAL_ELEMENTS


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _written(op: Any, args: Any, kwargs: Any) -> Any:
    """What an operator that works in place returns."""
    given = dict(zip((one.name for one in op._schema.arguments), args)) | kwargs
    written = [given[one.name] for one in op._schema.arguments if one.alias_info and one.alias_info.is_write]
    return (None, written[0], tuple(written))[min(2, len(op._schema.returns))]


def _hollow(shape: Tensor) -> Tensor:
    """Pages that nothing writes to take no memory. FSDP2 resizes storages, which a mapping does not allow."""
    size = shape.untyped_storage().nbytes()
    if size < 2**32:
        tensor = torch.empty_strided(shape.shape, shape.stride(), dtype=shape.dtype)
        return tensor if _is_large(tensor) else tensor.zero_()
    pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE | MAP_NORESERVE)
    storage = torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
    return torch.empty(0, dtype=shape.dtype).set_(storage, 0, shape.shape, shape.stride())


def count(config: qvltrain.Config, gpus: int) -> dict[str, Any]:
    planned = advisor_for(config, gpus, None).forecast()
    with HollowTensors() as mode, simulated_module(config, gpus, 0, torch.device("cpu"), planned.layout) as module:
        run_step(module, 1)
        run_step(module, 2)
        mode.counting = True
        run_step(module, 3)
        mode.counting = False
    last_matmul = max(number for number, (kind, _) in enumerate(mode.events) if kind == "matmul")
    messages = [(kind, size) for kind, size in mode.events if kind != "matmul"]
    calls = Counter(kind for kind, _ in messages)
    return {
        "layout": str(planned.layout),
        "calls": calls,
        "calls_under_1_mb": sum(size < 1e6 for _, size in messages),
        "sent": {kind: sum(size for one, size in messages if one == kind) for kind in calls},
        "sent_after_the_last_matmul": sum(size for _, size in mode.events[last_matmul:]),
        "sent_by_plan": sum(planned.times[0].traffic.values()),
    }


def write_job(folder: Path, size: str, row_tokens: int = ROW_TOKENS) -> dict[str, Any]:
    """A model without weights, whose language model trains on rows that each fill a pass."""
    write_model_description(folder / "model", *qwen3_vl_dimensions(size), dtype=torch.bfloat16)
    rows = write_rows(folder / "rows.jsonl", [chat("?" * (row_tokens - 64), "!" * 32)] * 256)
    return {
        "output_dir": str(folder / "run"),
        "model": {"path": str(folder / "model"), "recompute": "none"},
        "data": {"train": [str(rows)], "max_length": row_tokens},
        "batch": {"micro_tokens": row_tokens},
        "trainer": {"max_steps": 3},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", choices=QWEN3_VL_SIZES, default="8b")
    parser.add_argument("--gpus", type=int, nargs="+", default=[16, 64])
    parser.add_argument("--strategies", nargs="+", default=["ddp", "fsdp", "zero3"])
    parser.add_argument("--passes", type=int, nargs="+", default=[1], help="on each rank in a step")
    parser.add_argument("--set", dest="overrides", nargs="+", default=[], metavar="key=value")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        job = write_job(Path(name), arguments.size)
        for strategy, gpus, passes in itertools.product(arguments.strategies, arguments.gpus, arguments.passes):
            config = qvltrain.load_config(job, [f"parallel.strategy={strategy}", *arguments.overrides])
            config.batch.rows = passes * gpus // config.parallel.sequence
            # In a process of its own, as DeepSpeed holds on to the first process group that it sees.
            (counts,) = launch(name, 1, {"count": (count, config, gpus)})["count"]
            print(json.dumps({"passes": passes} | counts), flush=True)


if __name__ == "__main__":
    main()
