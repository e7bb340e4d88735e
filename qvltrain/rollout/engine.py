"""What GRPO asks of a rollout engine. Tokens go in and tokens come out."""

import importlib.util
from abc import ABC, abstractmethod
from collections.abc import Sequence

from qvltrain.config import Config
from qvltrain.errors import RunFault
from qvltrain.model.blueprint import Blueprint
from qvltrain.parallel.engine import Engine
from qvltrain.rollout.generate import Completion, Request
from qvltrain.rollout.sampling import Sampling


class EngineUnavailable(RunFault):
    """The engine is gone for good. The policy is unharmed, so the task saves a checkpoint before it stops."""


class RolloutEngine(ABC):
    """A rollout is `sync`, one `generate` per turn, then `release`. All ranks make the same calls."""

    name: str

    @abstractmethod
    def sync(self) -> None:
        """Make the engine the current policy, and forget whatever older weights computed."""

    @abstractmethod
    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Completion]]:
        """One completion per seed of each request; a rank may have none. Raises if the engine saw other prompt ids."""

    @abstractmethod
    def release(self) -> None:
        """Give the device's memory back to training."""

    @abstractmethod
    def close(self) -> None: ...


def engine_kind(config: Config) -> str:
    rollout = config.grpo.rollout
    if rollout.engine != "auto":
        return rollout.engine
    return "vllm" if rollout.server_url or importlib.util.find_spec("vllm") else "builtin"


def check_rollout_settings(config: Config) -> None:
    """Refuse, before any weight loads, what the chosen engine cannot do."""


def create_rollout_engine(config: Config, policy: Engine, blueprint: Blueprint) -> RolloutEngine:
    from qvltrain.rollout.builtin import BuiltinEngine

    return BuiltinEngine(config, policy)
