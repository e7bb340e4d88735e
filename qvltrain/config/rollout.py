"""The `grpo.rollout` section."""

from dataclasses import dataclass
from typing import Literal


@dataclass
class RolloutConfig:
    engine: Literal["auto", "vllm", "builtin"] = "auto"
    server_url: str | None = None
    asynchronous: bool = False
