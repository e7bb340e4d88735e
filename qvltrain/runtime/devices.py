"""The devices that `trainer.accelerator` and `trainer.devices` mean."""

import torch

from qvltrain.config.schema import TrainerConfig
from qvltrain.errors import UserError


def local_devices(settings: TrainerConfig) -> list[torch.device]:
    """The device of each of this node's ranks."""
    gpus, devices = torch.cuda.device_count() if settings.accelerator != "cpu" else 0, settings.devices
    if settings.accelerator in ("gpu", "cuda") and not gpus:
        raise UserError(f"trainer.accelerator: {settings.accelerator} was asked for, but no CUDA device is visible")
    if isinstance(devices, list):
        numbers = devices
    else:
        numbers = list(range(max(1, gpus) if devices in ("auto", -1) else int(devices)))
    if (gpus or isinstance(devices, list)) and max(numbers) >= gpus:
        raise UserError(f"trainer.devices: {devices} asked for, but {gpus} GPUs are visible")
    return [torch.device("cuda", number) if gpus else torch.device("cpu") for number in numbers]
