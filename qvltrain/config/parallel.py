"""The `parallel` section."""

from dataclasses import dataclass
from typing import Literal

from qvltrain.config.fields import option


@dataclass
class ParallelConfig:
    strategy: Literal["auto", "ddp", "fsdp", "zero1", "zero2", "zero3"] = "auto"
    sequence: int = option(1, at_least=1)
