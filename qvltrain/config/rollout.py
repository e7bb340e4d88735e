"""The `grpo.rollout` section. docs/rollout.md describes each key."""

from dataclasses import dataclass
from typing import Any, Literal

from qvltrain.config.fields import option

COLOCATED_KEYS = (
    "tensor_parallel",
    "gpu_memory_utilization",
    "max_model_len",
    "sleep_level",
    "offload_model",
    "offload_optimizer",
    "vllm_args",
)
SERVER_KEYS = ("server_url", "asynchronous", "timeout_s", "retries", "weights_dir")


@dataclass
class RolloutConfig:
    engine: Literal["auto", "vllm", "builtin"] = "auto"
    bucket_mib: float = option(512.0, above=0)

    tensor_parallel: int = option(1, at_least=1)
    gpu_memory_utilization: float | None = option(None, above=0, at_most=1)
    max_model_len: int | None = option(None, at_least=2)
    sleep_level: int = option(2, at_least=0, at_most=2)
    offload_model: bool = False
    offload_optimizer: bool = False
    vllm_args: dict[str, Any] = option({})

    server_url: str | None = None
    asynchronous: bool = False
    timeout_s: float = option(600.0, above=0)
    retries: int = option(3, at_least=0)
    weights_dir: str | None = None
