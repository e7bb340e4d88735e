"""What the step loop asks of whoever holds the weights, the gradients and the optimiser."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from qvltrain.config.schema import OptimConfig
from qvltrain.models.blueprint import Blueprint
from qvltrain.models.inputs import MicroBatch
from qvltrain.models.lora import weights_fixed
from qvltrain.models.network import Head, Network, part_of
from qvltrain.models.source import ReadWeight
from qvltrain.parallel.mesh import Mesh

if TYPE_CHECKING:
    # DTensor takes a second to import.
    from qvltrain.parallel.engines.torch_optimizers import TorchOptimizers

WEIGHT, MOMENTS = "weight", ("exp_avg", "exp_avg_sq")


@dataclass
class Shard:
    """Consecutive elements of one flattened parameter, as writable views of the engine's own state."""

    name: str
    start: int
    tensors: dict[str, Tensor]  # WEIGHT is the master copy; AdamW adds the MOMENTS
    replica: int = 0  # Where several ranks hold the same shard, only replica 0 saves it.


class Engine(ABC):
    """The methods with a body suit an engine whose ranks each hold all working weights."""

    name: str
    sharded: bool  # Then every rank must run every module in every pass.
    divides_experts = False  # Then ranks of different rows exchange tokens.
    model: Network
    optimizer: torch.optim.Optimizer | None = None
    updates = 0  # Optimiser steps taken, for Adam's bias correction; a resume sets it.

    def __init__(self, mesh: Mesh, device: torch.device, dtype: torch.dtype) -> None:
        self.mesh, self.device, self.dtype = mesh, device, dtype

    @abstractmethod
    def setup(self, blueprint: Blueprint, read: ReadWeight, optim: OptimConfig | None) -> None:
        """Build the model and fill this rank's part, master weights included. Without `optim` it only runs forward."""

    def forward(self, batch: MicroBatch, head: Head) -> Any:
        """`head` must return what backward starts from as a tensor, or in a tuple, list or dict: engines hook it."""
        return self.model(batch, head)

    @abstractmethod
    def backward(self, loss: Tensor, last: bool) -> None:
        """The step's gradient is the sum over all calls on all ranks. `last` marks the step's last call."""

    @abstractmethod
    def step(self, loss_scale: float, healthy: bool) -> float:
        """Unscale, clip, update and clear the gradients, and return their norm before clipping.

        Nothing but the gradients changes when the step is not healthy or the norm is not finite.
        """

    @abstractmethod
    def shards(self) -> Iterator[Shard]:
        """This rank's training state, complete from setup on."""

    def full_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Each working weight whole, in the model's order, valid until the next. Every rank must consume them all."""
        return ((name, value.detach()) for name, value in self.model.named_parameters())

    @contextlib.contextmanager
    def unsharded(self) -> Iterator[Network]:
        """The current model whole on this rank, for forward passes without collectives. Every rank must enter."""
        group, training = self.model.sequence_group, self.model.training
        self.model.sequence_group = None
        try:
            with weights_fixed(self.model):
                yield self.model.eval()
        finally:
            self.model.sequence_group = group
            self.model.train(training)

    def rows_in_use(self, name: str, rows: int) -> range:
        """The part of a weight's first axis that this rank's passes compute with."""
        return range(rows)

    def local_parameters(self) -> int:
        """How many parameter elements this rank stores."""
        return sum(value.numel() for value in self.model.parameters())

    def weight_memory(self) -> Iterable[Tensor]:
        """Plain tensors over the memory where this rank keeps its working weights between steps. They may overlap."""
        return [value.detach() for value in self.model.parameters()]

    def optimizer_memory(self) -> Iterable[Tensor]:
        """Likewise for masters, moments and lasting gradient buffers. A master may be a working weight as well."""
        return [] if self.optimizer is None else [view for shard in self.shards() for view in shard.tensors.values()]

    def transient_bytes(self) -> int:
        """Device memory that a step needs beyond activations and what is allocated after setup."""
        return 0


class TorchCompatible(Engine):
    """An engine whose parameters, with a `.grad` each, can be handed to code that was written for plain PyTorch."""

    torch_optimizers: "TorchOptimizers | None" = None

    @abstractmethod
    def expose_gradients(self, loss_scale: float) -> None:
        """After the last backward, make each `.grad` the step's unscaled gradient. `step` then uses what they hold."""

    @abstractmethod
    def use_optimizers(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        """Update with these, which were built over the model's parameters, in place of `optimizer`."""

    def optimizer_state(self, name: str) -> dict[str, Tensor]:
        return {} if self.torch_optimizers is None else self.torch_optimizers.local_state(name)


def materialise(value: torch.nn.Parameter, storage: Tensor) -> None:
    """Give a meta parameter memory while it stays the same object."""
    torch.utils.swap_tensors(value, torch.nn.Parameter(storage.view(value.shape), value.requires_grad))


def parameter_groups(model: Network, optim: OptimConfig) -> list[dict[str, Any]]:
    """By learning rate and decay. Biases and norms do not decay. Call it while parameters have their full shapes."""
    rates = {"vision": optim.vision_lr, "aligner": optim.aligner_lr, "language": optim.lr}
    adapted = any(name.endswith(".lora_B") for name, _ in model.named_parameters())
    groups: dict[tuple[float, float], dict[str, Any]] = {}
    for name, value in model.named_parameters():
        if value.requires_grad:
            rate = rates[part_of(name)]
            rate, decay = optim.lr if rate is None else rate, optim.weight_decay if value.ndim > 1 else 0.0
            if optim.lorap_lr_ratio and adapted and (name.endswith(".lora_B") or value.ndim == 1):
                rate *= optim.lorap_lr_ratio
            new = {"params": [], "names": [], "lr": rate, "base_lr": rate, "weight_decay": decay}
            group = groups.setdefault((rate, decay), new)
            group["params"].append(value)
            group["names"].append(name)
    return list(groups.values())


def clip_factor(norm: float, limit: float | None) -> float:
    return min(1.0, limit / (norm + 1e-6)) if limit else 1.0
