"""Decides between a Triton kernel and its PyTorch reference."""

import functools
import importlib.util
import os

import torch


@functools.cache
def from_ampere_on(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) >= (8, 0)


@functools.cache
def triton_runs_on(device: torch.device) -> bool:
    if importlib.util.find_spec("triton") is None:
        return False
    if device.type == "cuda":
        return from_ampere_on(device)
    return os.environ.get("TRITON_INTERPRET") == "1"


@functools.cache
def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9


@functools.cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1


def power_of_two(size: int) -> int:
    """The first that is at least `size`. Triton's own function takes several microseconds on the host."""
    return 1 << (size - 1).bit_length()
