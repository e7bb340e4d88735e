"""Lightning strategies that start the ranks and hand the step loop its engine."""

from typing import Any

import torch
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy, Strategy

from qvltrain.config import Config
from qvltrain.errors import UserError
from qvltrain.model.blueprint import Blueprint
from qvltrain.parallel.engine import Engine
from qvltrain.parallel.mesh import Mesh
from qvltrain.parallel.replicated import ReplicatedEngine


class SequenceParallelStrategy(DDPStrategy):
    """Ulysses sequence parallelism over groups of `sequence` ranks, with the given sharding over all ranks."""

    def __init__(self, sharding: str = "auto", sequence: int = 1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.sharding, self.sequence = sharding, sequence

    def configure_ddp(self) -> None:
        """The engine reduces gradients itself."""

    def pre_backward(self, closure_loss: torch.Tensor) -> None:
        pass


def strategy_for(config: Config, blueprint: Blueprint) -> Strategy | str:
    """The `strategy` argument of the Trainer that `qvltrain.fit` builds."""
    if config.trainer.devices in (1, "auto") and config.trainer.num_nodes == 1 and torch.cuda.device_count() < 2:
        return "auto"
    return SequenceParallelStrategy(config.parallel.strategy, config.parallel.sequence)


def create_mesh(strategy: Strategy, config: Config) -> Mesh:
    if isinstance(strategy, SingleDeviceStrategy):
        return Mesh()
    if not isinstance(strategy, DDPStrategy):
        raise UserError(f"{type(strategy).__name__} is not supported; use qvltrain.SequenceParallelStrategy")
    return Mesh.create(getattr(strategy, "sequence", config.parallel.sequence))


def create_engine(strategy: Strategy, config: Config, blueprint: Blueprint, mesh: Mesh, dtype: torch.dtype) -> Engine:
    """An engine that is not yet set up. A task may ask for a second one, for a reference model."""
    return ReplicatedEngine(mesh, strategy.root_device, dtype)
