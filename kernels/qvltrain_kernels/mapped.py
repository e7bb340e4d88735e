"""Pinned host memory that passes for a GPU's own. Kernels read it over the bus, so they should read little of it."""

import torch
from torch import Tensor


class _Mapped:
    def __init__(self, size: int) -> None:
        # Allocated by CUDA: pages that are merely registered with it may have another address on the GPU.
        self.pinned = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
        address = self.pinned.data_ptr(), False
        self.__cuda_array_interface__ = {"shape": (size,), "typestr": "|u1", "data": address, "version": 2}


def mapped_empty(elements: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    if device.type != "cuda":
        return torch.empty(elements, dtype=dtype, device=device)
    with torch.cuda.device(device):
        return torch.as_tensor(_Mapped(elements * dtype.itemsize), device=device).view(dtype)
