"""Runs a model of any size on a CPU, without its memory or its arithmetic. Linux only.

Large tensors are hollow: they have their shapes and addresses, but no memory, and nothing is computed on them.
"""

import contextlib
import mmap
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch._guards import active_fake_mode
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

MOST_REAL_ELEMENTS = 2**16
MAP_NORESERVE = 0x4000
MATMULS = ("mm", "addmm", "addmm_", "bmm")
# By the operator's name: the argument that is the whole message, and how often a ring passes it round.
COLLECTIVES = {
    "allreduce_": ("all-reduce", 0, 2),
    "_allgather_base_": ("all-gather", 0, 1),
    "_reduce_scatter_base_": ("reduce-scatter", 1, 1),
    "broadcast_": ("broadcast", 0, 1),
    "alltoall_base_": ("all-to-all", 1, 1),
}


@contextlib.contextmanager
def hollow_tensors() -> Iterator["HollowTensors"]:
    # The mode holds for one thread, so that thread must load the weights.
    this_thread = contextlib.nullcontext(SimpleNamespace(map=map))
    with HollowTensors() as mode, mock.patch("qvltrain.models.source.device_threads", lambda _: this_thread):
        yield mode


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
        # What a kernel would have filled must not hold stray indices.
        is_hollow = "empty" in name or any(map(_is_large, given))
        if op._schema.is_mutable:
            return _written(op, args, kwargs) if is_hollow else op(*args, **kwargs)
        if not (is_hollow or "device" in kwargs):
            return op(*args, **kwargs)
        args_meta, kwargs_meta = tree_map_only(Tensor, _on_meta, (args, kwargs))
        shapes = op(*args_meta, **kwargs_meta | ({"device": "meta"} if "device" in kwargs else {}))
        if not (is_hollow or any(_is_large(value) for value in tree_leaves(shapes) if isinstance(value, Tensor))):
            return op(*args, **kwargs)
        return tree_map_only(Tensor, _hollow, shapes)

    def _collective(self, op: Any, name: str, args: Any) -> Any:
        if self.counting:
            kind, message, rounds = COLLECTIVES[name]
            ranks = dist.ProcessGroup.unbox(next(one for one in args if isinstance(one, torch.ScriptObject))).size()
            self.events.append((kind, rounds * (1 - 1 / ranks) * sum(t.nbytes for t in tree_leaves(args[message]))))
        # The fake group copies between its arguments, and checks an all-to-all's splits against them.
        if name == "alltoall_base_":
            args = (*args[:3], [], [], *args[5:])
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
