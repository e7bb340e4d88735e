"""The update of a shard whose state waits in host memory.

The state streams through the device. Each GPU has a link of its own, whereas a node's GPUs share its cores and its
memory's bandwidth, and the arithmetic stays that of every other layout.
"""

import contextlib
import itertools
import mmap
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from qvltrain.config.schema import OptimConfig
from qvltrain.parallel.engines.engine import WEIGHT
from qvltrain.parallel.engines.optimizer import MasterOptimizer
from qvltrain.parallel.sizing import OFFLOAD_CHUNK, OFFLOAD_STREAMS


class ShardOptimizer(MasterOptimizer):
    """A sharded engine's optimiser, with its state on the device or offloaded."""

    clears_gradients = False  # The libraries make new ones, or overwrite them.

    def __init__(
        self, groups: list[dict[str, Any]], optim: OptimConfig, device: torch.device, offloaded: bool, pinned: bool
    ) -> None:
        super().__init__(groups, optim)
        self.device, self.offloaded, self.pinned = device, offloaded, pinned and device.type == "cuda"
        self.streams = [torch.get_device_module(device).Stream() for _ in range(OFFLOAD_STREAMS * offloaded)]
        self.turns = itertools.cycle(self.streams)

    def host_zeros(self, elements: int) -> Tensor:
        return pinned_zeros(elements) if self.pinned and elements else torch.zeros(elements, device="cpu")

    def with_moments(self, master: Tensor) -> dict[str, Tensor]:
        if not self.offloaded:
            return super().with_moments(master)
        moments = self.host_zeros(len(self.moments) * len(master)).view(len(self.moments), len(master))
        return {WEIGHT: master, **dict(zip(self.moments, moments))}

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        """Around calls of `apply`. When it ends, the host's copy of the state is complete."""
        for stream in self.streams:
            stream.wait_stream(torch.get_device_module(self.device).current_stream())
        yield
        for stream in self.streams if self.device.type == "cuda" else ():
            stream.synchronize()

    def apply(
        self, group: dict[str, Any], tensors: dict[str, Tensor], grad: Tensor, working: Tensor | None = None
    ) -> None:
        """With offloaded state, `grad` and `working` may each lie on either side."""
        if not self.offloaded:
            super().apply(group, tensors, grad.float(), working)
            return
        for start in range(0, len(grad), OFFLOAD_CHUNK):
            chunk = slice(start, start + OFFLOAD_CHUNK)
            # Chunks take turns at the streams, so that one comes up while another goes down.
            with torch.get_device_module(self.device).stream(next(self.turns)):
                copies = {
                    kind: tensor[chunk].to(self.device, non_blocking=True, copy=True)
                    for kind, tensor in tensors.items()
                }
                part = grad[chunk].to(self.device, non_blocking=True).float()
                super().apply(group, copies, part)
                if working is not None:
                    working[chunk].copy_(copies[WEIGHT].to(working.dtype), non_blocking=True)
                for kind, tensor in tensors.items():
                    tensor[chunk].copy_(copies.pop(kind), non_blocking=True)


def pinned_zeros(elements: int) -> Tensor:
    """PyTorch's own allocator would round the size up to a power of two."""
    pages = mmap.mmap(-1, 4 * elements, mmap.MAP_PRIVATE)
    # A fork copies pinned pages at once, and the loader's workers have no use for them.
    pages.madvise(mmap.MADV_DONTFORK)
    with contextlib.suppress(OSError):  # A kernel without huge pages only takes longer to pin.
        pages.madvise(mmap.MADV_HUGEPAGE)
    # Writing faults the pages in on all cores.
    zeros, runtime = torch.frombuffer(pages, dtype=torch.float32).zero_(), torch.cuda.cudart()
    torch.cuda.check_error(runtime.cudaHostRegister(zeros.data_ptr(), zeros.nbytes, 0))

    def unpin(address: int, pages: mmap.mmap) -> None:
        runtime.cudaHostUnregister(address)

    # The finaliser holds the mapping, which must outlive its registration.
    weakref.finalize(zeros.untyped_storage(), unpin, zeros.data_ptr(), pages).atexit = False
    return zeros
