"""The `parallel` section. docs/distributed.md describes each key."""

from dataclasses import dataclass
from typing import Literal

from qvltrain.config.fields import option
from qvltrain.errors import UserError

OFFLOADS = {
    "ddp": ("none",),
    "fsdp": ("none", "all"),
    "zero1": ("none", "optimizer"),
    "zero2": ("none", "optimizer"),
    "zero3": ("none", "optimizer", "all"),
}


@dataclass
class ParallelConfig:
    strategy: Literal["auto", "ddp", "fsdp", "zero1", "zero2", "zero3"] = "auto"
    sequence: int = option(1, at_least=1)
    expert: int = option(1, at_least=1)
    offload: Literal["none", "optimizer", "all"] = "none"
    keep: Literal["auto", "none", "weights", "gradients", "all"] = "auto"
    shard_devices: int | None = option(None, at_least=1)
    deepspeed: str | None = None
    timeout: float = option(1800.0, above=0)

    def __post_init__(self) -> None:
        if self.strategy != "auto" and self.offload not in OFFLOADS[self.strategy]:
            able = ", ".join(name for name, offloads in OFFLOADS.items() if self.offload in offloads)
            raise UserError(f"parallel.offload: {self.offload} works with {able}, not with {self.strategy}")
        if self.deepspeed is not None and self.strategy in ("ddp", "fsdp"):
            raise UserError(f"parallel.deepspeed: it has no use with parallel.strategy: {self.strategy}")
        if self.keep != "auto" and self.strategy == "ddp":
            raise UserError("parallel.keep: it has no use with parallel.strategy: ddp, which shards nothing")
        wants_zero = self.strategy.startswith("zero") or self.deepspeed is not None or self.offload == "optimizer"
        if self.shard_devices is not None and (wants_zero or self.strategy == "ddp"):
            raise UserError("parallel.shard_devices: only fsdp shards within groups of devices")
        if self.expert > 1 and (wants_zero or self.strategy == "ddp"):
            raise UserError("parallel.expert: only fsdp divides the experts; ddp and ZeRO train a mixture without it")
