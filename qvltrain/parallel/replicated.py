"""One device, or DDP: every rank holds the whole model, and the training state lies in flat buffers."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from qvltrain.config.schema import OptimConfig
from qvltrain.model.blueprint import Blueprint
from qvltrain.model.network import Network
from qvltrain.model.source import ReadWeight, fill
from qvltrain.parallel.engine import MOMENTS, WEIGHT, Engine, Shard, clip_factor, parameter_groups
from qvltrain_kernels.adamw import AdamWStep, adamw_

# In elements; matrix products want their operands aligned to 256 bytes.
ALIGNMENT = 128


class FlatOptimizer(torch.optim.Optimizer):
    """AdamW or SGD on float32 master weights, one kernel per parameter group.

    Parameters become views of `working`, and their `main_grad` views of `grads`, where backward accumulates.
    """

    def __init__(
        self, groups: list[dict[str, Any]], optim: OptimConfig, device: torch.device, dtype: torch.dtype
    ) -> None:
        super().__init__(groups, {})
        self.optim = optim
        self.places: dict[str, slice] = {}
        self.group_places = []
        end = 0
        for group in self.param_groups:
            start = end
            for name, value in zip(group["names"], group["params"]):
                self.places[name] = slice(end, end + value.numel())
                end += -(-value.numel() // ALIGNMENT) * ALIGNMENT
            self.group_places.append(slice(start, end))
        kinds = (WEIGHT, *MOMENTS) if optim.name == "adamw" else (WEIGHT,)
        self.buffers = {kind: torch.zeros(end, device=device, dtype=torch.float32) for kind in kinds}
        self.grads = torch.zeros(end, device=device, dtype=torch.float32)
        self.working = self.buffers[WEIGHT] if dtype == torch.float32 else torch.zeros(end, device=device, dtype=dtype)

    def update(self, number: int, lr_factor: float, grad_scale: float) -> None:
        for group, place in zip(self.param_groups, self.group_places):
            group["lr"] = lr = group["base_lr"] * lr_factor
            master, grad = self.buffers[WEIGHT][place], self.grads[place]
            working = None if self.working is self.buffers[WEIGHT] else self.working[place]
            if self.optim.name == "adamw":
                beta1, beta2 = self.optim.betas
                step = AdamWStep(number, lr, beta1, beta2, self.optim.eps, group["weight_decay"], grad_scale)
                adamw_(master, working, grad, self.buffers[MOMENTS[0]][place], self.buffers[MOMENTS[1]][place], step)
                continue
            master.mul_(1 - lr * group["weight_decay"]).add_(grad, alpha=-lr * grad_scale)
            grad.zero_()
            if working is not None:
                working.copy_(master)


class ReplicatedEngine(Engine):
    name = "ddp"
    sharded = False
    optimizer: FlatOptimizer | None = None

    def setup(self, blueprint: Blueprint, read: ReadWeight, optim: OptimConfig | None) -> None:
        self.model = blueprint.build()
        flat = (
            None
            if optim is None
            else FlatOptimizer(parameter_groups(self.model, optim), optim, self.device, self.dtype)
        )
        self.optimizer = flat
        for name, value in self.model.named_parameters():
            if flat is not None and name in flat.places:
                place = flat.places[name]
                fill(flat.buffers[WEIGHT][place], read, name)
                _materialise(value, flat.working[place].copy_(flat.buffers[WEIGHT][place]))
                value.main_grad = flat.grads[place].view(value.shape)  # type: ignore[attr-defined]
                value.register_post_accumulate_grad_hook(_move_to_main_grad)
            else:
                _materialise(value, torch.empty(value.numel(), device=self.device, dtype=self.dtype))
                fill(value.requires_grad_(False), read, name)

    def backward(self, loss: Tensor, last: bool) -> None:
        # With only the tower trained, a pass without pictures has no gradient.
        if loss.requires_grad:
            loss.backward()

    def step(self, lr_factor: float, loss_scale: float, healthy: bool) -> float:
        flat = self.optimizer
        assert flat is not None
        if self.mesh.size > 1:
            dist.all_reduce(flat.grads)
        # By rows first: one long float32 sum loses digits on a CPU.
        norm = torch.linalg.vector_norm(flat.grads.view(-1, ALIGNMENT), dim=1).double().norm().item() / loss_scale
        if healthy and math.isfinite(norm):
            self.updates += 1
            flat.update(self.updates, lr_factor, clip_factor(norm, flat.optim.clip) / loss_scale)
        else:
            flat.grads.zero_()
        return norm

    def shards(self) -> Iterator[Shard]:
        assert self.optimizer is not None
        for number, (name, place) in enumerate(self.optimizer.places.items()):
            tensors = {kind: buffer[place] for kind, buffer in self.optimizer.buffers.items()}
            # The ranks take turns at saving.
            yield Shard(name, 0, tensors, replica=(self.mesh.rank - number) % self.mesh.size)

    def full_weights(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, value.detach()) for name, value in self.model.named_parameters())

    @contextlib.contextmanager
    def unsharded(self) -> Iterator[Network]:
        group, training = self.model.sequence_group, self.model.training
        self.model.sequence_group = None
        try:
            yield self.model.eval()
        finally:
            self.model.sequence_group = group
            self.model.train(training)

    def local_parameters(self) -> int:
        return sum(value.numel() for value in self.model.parameters())


def _materialise(value: torch.nn.Parameter, storage: Tensor) -> None:
    """Give a meta parameter memory while it stays the same object."""
    torch.utils.swap_tensors(value, torch.nn.Parameter(storage.view(value.shape), value.requires_grad))


def _move_to_main_grad(value: Any) -> None:
    if value.grad is not None:
        value.main_grad.add_(value.grad)
        value.grad = None
