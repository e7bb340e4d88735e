"""The step loop owns precision: 16-bit working weights over float32 masters, and loss scaling for fp16."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch.plugins import Precision

from qvltrain.errors import UserError

DTYPES = {"32": torch.float32, "bf16": torch.bfloat16, "16": torch.float16}


def resolve_precision(name: str, on_gpu: bool) -> str:
    """A config's precision as Lightning spells it."""
    if name == "auto":
        if not on_gpu:
            return "32-true"
        return "bf16-mixed" if torch.cuda.get_device_capability() >= (8, 0) else "16-mixed"
    return {"32": "32-true", "bf16": "bf16-mixed", "16": "16-mixed"}.get(name, name)


class StepPrecision(Precision):
    """Remembers the Trainer's precision and does nothing about it: no autocast, no casting, no scaler."""

    def __init__(self, precision: str) -> None:
        if precision.split("-")[0] not in DTYPES:
            raise UserError(f"trainer.precision: {precision} is not supported; use 32-true, bf16-mixed or 16-mixed")
        self.precision = precision  # type: ignore[assignment]
        self.dtype = DTYPES[precision.split("-")[0]]

    def optimizer_step(self, optimizer: Any, model: Any, closure: Callable[[], Any], **kwargs: Any) -> Any:
        """The closure is the engine's whole update. Passing through here runs Lightning's hooks and step count."""
        self._after_closure(model, optimizer)
        return closure()


@dataclass
class LossScale:
    """Halved on overflow, doubled after a stretch without one. Always 1 outside fp16."""

    dynamic: bool
    value: float = 1.0
    good_steps: int = 0
    GROWTH_INTERVAL = 1000
    LARGEST = 2.0**16

    @classmethod
    def for_dtype(cls, dtype: torch.dtype) -> "LossScale":
        return cls(True, cls.LARGEST) if dtype == torch.float16 else cls(False)

    def back_off(self) -> bool:
        """Whether a smaller scale was left to try."""
        if not self.dynamic or self.value <= 1:
            return False
        self.value, self.good_steps = self.value / 2, 0
        return True

    def count_good_step(self) -> None:
        self.good_steps += 1
        if self.dynamic and self.good_steps % self.GROWTH_INTERVAL == 0:
            self.value = min(self.LARGEST, self.value * 2)
