"""What FSDP2 and ZeRO have in common."""

import contextlib
import ctypes
import math
import platform
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from qvltrain.models.blueprint import Blueprint
from qvltrain.models.inputs import MicroBatch
from qvltrain.models.lora import copy_switches, weights_fixed
from qvltrain.models.network import Head, Network
from qvltrain.models.source import ReadWeight, Room
from qvltrain.parallel.engines.engine import Engine, materialise
from qvltrain.parallel.engines.gradient_sums import GradientSums
from qvltrain.parallel.engines.offload import ShardOptimizer
from qvltrain.parallel.mesh import Mesh
from qvltrain.parallel.sizing import OFFLOAD_CHUNK, Layout, state_memory

# Renamed after torch 2.11.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


class Piece(NamedTuple):
    start: int
    values: Tensor  # flat; on the last ranks it may be short or empty
    stride: int  # from one rank's start to the next's


class ShardedEngine(Engine):
    """The ranks divide the optimiser's state, and perhaps more, as the layout says."""

    sharded = True
    blueprint: Blueprint
    optimizer: ShardOptimizer | None = None
    sums: GradientSums  # It watches no weight unless the layout keeps gradients.

    def __init__(self, mesh: Mesh, device: torch.device, dtype: torch.dtype, layout: Layout) -> None:
        super().__init__(mesh, device, dtype)
        self.layout = layout

    def transient_bytes(self) -> int:
        optim = None if self.optimizer is None else self.optimizer.optim
        return state_memory(self.blueprint, optim, self.dtype.itemsize, self.layout).transient


class PartitionedEngine(ShardedEngine):
    """FSDP2 and ZeRO-3: each rank holds one equal piece of every flattened weight."""

    shard_group: Any = None  # The ranks that hold one copy between them; None is all.
    shapes: dict[str, tuple[int, ...]]  # of the model's parameters, whole
    keeping = False

    def forward(self, batch: MicroBatch, head: Head) -> Any:
        # Only a step frees kept weights, so validation and models that do not train keep none.
        self.keep_weights(self.layout.keeps_weights and self.optimizer is not None and self.model.training)
        return super().forward(batch, head)

    def keep_weights(self, keep: bool) -> None:
        if keep != self.keeping:
            self.keeping = keep
            self.set_resharding(not keep)

    @abstractmethod
    def set_resharding(self, reshard: bool) -> None:
        """Whether the library frees each gathered weight after use."""

    @abstractmethod
    def piece(self, name: str) -> Piece:
        """This rank's part of a weight, in whichever dtype and on whichever device it is stored."""

    def full_weights(self) -> Iterator[tuple[str, Tensor]]:
        ranks = dist.get_world_size(self.shard_group)
        for name, shape in self.shapes.items():
            piece = self.piece(name)
            dtype = self.dtype if piece.values.is_floating_point() else piece.values.dtype
            padded = torch.empty(piece.stride, device=self.device, dtype=dtype)
            padded[: len(piece.values)] = piece.values
            whole = padded.new_empty(ranks * piece.stride)
            _all_gather(whole, padded, group=self.shard_group)
            yield name, self.join_pieces(name, whole.view(ranks, -1)).view(shape)

    def join_pieces(self, name: str, pieces: Tensor) -> Tensor:
        """The flat weight, from each rank's padded piece."""
        return pieces.flatten()[: math.prod(self.shapes[name])]

    @contextlib.contextmanager
    def unsharded(self) -> Iterator[Network]:
        copy = self.blueprint.build(self.dtype).requires_grad_(False).eval()
        copy.ops, copy.attention = self.model.ops, self.model.attention
        copy_switches(self.model, copy)
        for name, whole in self.full_weights():
            materialise(copy.get_parameter(name), whole)
        try:
            with weights_fixed(copy):
                yield copy
        finally:
            # The caller's variable outlives the block.
            for value in copy.parameters():
                value.data = value.new_empty(0)

    def whole_norm(self, own_norm: Tensor) -> float:
        """From each rank's norm of its pieces."""
        return math.hypot(*self.mesh.gather(own_norm.item())[: self.layout.shard_devices])

    def local_parameters(self) -> int:
        return self.local_count

    def weight_memory(self) -> Iterable[Tensor]:
        return [self.piece(name).values for name in self.shapes]

    def fill_pieces(self, read: ReadWeight) -> None:
        pieces = {name: self.piece(name) for name in self.shapes}
        self.blueprint.fill(
            [Room(piece.values, name, piece.start) for name, piece in pieces.items()], read, self.device
        )
        self.local_count = sum(len(piece.values) for piece in pieces.values())


def norm_of(vectors: Sequence[Tensor], device: torch.device) -> Tensor:
    """Offloaded ones visit the device for it."""
    if vectors[0].is_cuda:
        return torch.stack(torch._foreach_norm(list(vectors), dtype=torch.float32)).double().norm()
    # On a CPU, a long float32 sum loses digits.
    dtype = torch.float32 if device.type == "cuda" else torch.float64
    chunks = (chunk.to(device, non_blocking=True) for vector in vectors for chunk in vector.split(OFFLOAD_CHUNK))
    return torch.stack([chunk.norm(dtype=dtype) for chunk in chunks]).double().norm()


def return_freed_weights(device: torch.device) -> None:
    """On a CPU, have glibc hand large blocks back. It would keep each gathered weight's, and so the whole model's."""
    if device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**20)
        ctypes.CDLL(None).mallopt(trim_threshold, 2**25)
