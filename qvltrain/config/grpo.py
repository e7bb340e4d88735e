"""The `grpo` section."""

from dataclasses import dataclass

from qvltrain.config.fields import option
from qvltrain.config.rollout import RolloutConfig


@dataclass
class GRPOConfig:
    num_generations: int = option(8, at_least=2)
    max_completion_length: int = option(512, at_least=1)
    temperature: float = option(0.9, above=0)
    beta: float = option(0.04, at_least=0)
    rewards: list[str] = option(["accuracy"])
    rollout: RolloutConfig = option(RolloutConfig(), free=True)
