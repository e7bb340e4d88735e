"""One device, or DDP: every rank holds the whole model, and the training state lies in flat buffers."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from qvltrain.config.schema import OptimConfig
from qvltrain.models.blueprint import Blueprint
from qvltrain.models.network import Network
from qvltrain.models.source import ReadWeight, Room
from qvltrain.parallel.engines.engine import (
    WEIGHT,
    Shard,
    TorchCompatible,
    clip_factor,
    materialise,
    parameter_groups,
)
from qvltrain.parallel.engines.optimizer import MasterOptimizer
from qvltrain_kernels.accumulate import add_term_, finish_sum, restart_sum
from qvltrain_kernels.mapped import mapped_empty

# In elements; matmuls want their operands aligned to 256 bytes.
ALIGNMENT = 128


class FlatOptimizer(MasterOptimizer):
    """One kernel per parameter group.

    Parameters become views of `working`, and their `main_grad` views of `grads`, where backward accumulates.
    """

    clears_gradients = False  # The next step overwrites them.

    def __init__(
        self, groups: list[dict[str, Any]], optim: OptimConfig, device: torch.device, dtype: torch.dtype
    ) -> None:
        super().__init__(groups, optim)
        self.places: dict[str, slice] = {}
        self.parameters: dict[str, Any] = {}
        self.group_places = []
        end = 0
        for group in self.param_groups:
            start = end
            for name, value in zip(group["names"], group["params"]):
                self.parameters[name], self.places[name] = value, slice(end, end + value.numel())
                end += _aligned(value.numel())
            self.group_places.append(slice(start, end))
        self.buffers = {kind: torch.zeros(end, device=device, dtype=torch.float32) for kind in (WEIGHT, *self.moments)}
        self.grads = torch.zeros(end, device=device, dtype=torch.float32)
        self.working = self.buffers[WEIGHT] if dtype == torch.float32 else torch.zeros(end, device=device, dtype=dtype)

    def update(self, number: int, grad_scale: float) -> None:
        self.prepare(number, grad_scale)
        for group, place in zip(self.param_groups, self.group_places):
            working = None if self.working is self.buffers[WEIGHT] else self.working[place]
            self.apply(
                group, {kind: buffer[place] for kind, buffer in self.buffers.items()}, self.grads[place], working
            )


class ReplicatedEngine(TorchCompatible):
    name = "ddp"
    sharded = False
    optimizer: FlatOptimizer | None = None
    exposed = False

    def setup(self, blueprint: Blueprint, read: ReadWeight, optim: OptimConfig | None) -> None:
        self.model = blueprint.build(self.dtype)
        self.dequantization_bytes = blueprint.dequantization_bytes(self.dtype.itemsize)
        if optim is not None:
            blueprint.check_trainable()
            self.optimizer = FlatOptimizer(parameter_groups(self.model, optim), optim, self.device, self.dtype)
        flat = self.optimizer
        # Frozen weights share a buffer too: those that adjoin can be multiplied as one.
        on_host = blueprint.host_weights()
        on_device = (value for name, value in self.model.named_parameters() if name not in on_host)
        frozen = [value for value in on_device if flat is None or not value.requires_grad]
        sizes = [_aligned(value.numel()) for value in frozen if value.is_floating_point()]
        stretches = iter(torch.empty(sum(sizes), device=self.device, dtype=self.dtype).split(sizes))
        rooms = []
        for name, value in self.model.named_parameters():
            if flat is not None and name in flat.places:
                place = flat.places[name]
                room = flat.buffers[WEIGHT][place]
                materialise(value, flat.working[place])
                value.main_grad = flat.grads[place].view(value.shape)  # type: ignore[attr-defined]
                value.register_post_accumulate_grad_hook(_move_to_main_grad)
            elif name in on_host:
                materialise(value, room := mapped_empty(value.numel(), self.dtype, self.device))
            else:
                value.requires_grad_(False)
                room = next(stretches) if value.is_floating_point() else torch.empty_like(value, device=self.device)
                materialise(value, room := room[: value.numel()])
            rooms.append(Room(room, name))
        blueprint.fill(rooms, read, self.device)
        if flat is not None:
            flat.working.copy_(flat.buffers[WEIGHT])
        self.reducer = _Reducer(self.model, flat) if flat is not None and self.mesh.size > 1 else None

    def backward(self, loss: Tensor, last: bool) -> None:
        if self.reducer is not None:
            self.reducer.begin_pass(last)
        # With only the tower trained, a pass without pictures has no gradient.
        if loss.requires_grad:
            loss.backward()

    def expose_gradients(self, loss_scale: float) -> None:
        flat = self._finish_gradients()
        if loss_scale != 1:
            flat.grads.div_(loss_scale)
        self._set_gradients(flat)

    def _set_gradients(self, flat: FlatOptimizer) -> None:
        for value in flat.parameters.values():
            value.grad_dtype = torch.float32
            value.grad = value.main_grad
        self.exposed = True

    def use_optimizers(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        from qvltrain.parallel.engines.torch_optimizers import TorchOptimizers

        flat = self.optimizer
        assert flat is not None
        flat.buffers = {WEIGHT: flat.buffers[WEIGHT]}
        masters = {
            value: flat.buffers[WEIGHT][flat.places[name]].view(value.shape) for name, value in flat.parameters.items()
        }
        self.torch_optimizers = TorchOptimizers(optimizers, flat.parameters, masters)

    def step(self, loss_scale: float, healthy: bool) -> float:
        flat = self._take_gradients_back() if self.exposed else self._finish_gradients()
        # By rows first on a CPU, where one long float32 sum loses digits.
        rows = flat.grads.view(1, -1) if flat.grads.is_cuda else flat.grads.view(-1, ALIGNMENT)
        norm = torch.linalg.vector_norm(rows, dim=1).double().norm().item() / loss_scale
        if healthy and math.isfinite(norm):
            self.updates += 1
            self._update(flat, clip_factor(norm, flat.optim.clip) / loss_scale)
        for value in flat.parameters.values():
            restart_sum(value)
        return norm

    def _finish_gradients(self) -> FlatOptimizer:
        assert self.optimizer is not None
        for value in self.optimizer.parameters.values():
            finish_sum(value)
        if self.reducer is not None:
            self.reducer.finish()
        return self.optimizer

    def _take_gradients_back(self) -> FlatOptimizer:
        assert self.optimizer is not None
        for value in self.optimizer.parameters.values():
            if value.grad is None:
                value.main_grad.zero_()
            elif not value.grad.is_set_to(value.main_grad):
                value.main_grad.copy_(value.grad)
            value.grad = None
            value.grad_dtype = value.dtype
        self.exposed = False
        return self.optimizer

    def _update(self, flat: FlatOptimizer, grad_scale: float) -> None:
        if self.torch_optimizers is None:
            flat.update(self.updates, grad_scale)
            return
        flat.grads.mul_(grad_scale)
        self._set_gradients(flat)
        self.torch_optimizers.step()
        self._take_gradients_back()
        flat.working.copy_(flat.buffers[WEIGHT])

    def shards(self) -> Iterator[Shard]:
        assert self.optimizer is not None
        for number, (name, place) in enumerate(self.optimizer.places.items()):
            tensors = {kind: buffer[place] for kind, buffer in self.optimizer.buffers.items()}
            tensors |= self.optimizer_state(name)
            # The ranks take turns at saving.
            yield Shard(name, 0, tensors, replica=(self.mesh.rank - number) % self.mesh.size)

    def optimizer_memory(self) -> Iterable[Tensor]:
        return [] if self.optimizer is None else [*super().optimizer_memory(), self.optimizer.grads]

    def transient_bytes(self) -> int:
        return self.dequantization_bytes


class _Reducer:
    """Sums gradients over the ranks: each decoder block's matrices as the last backward leaves it, then the rest.

    Only the decoder overlaps, as it alone runs on every rank whatever the rows hold.
    """

    def __init__(self, model: Network, flat: FlatOptimizer) -> None:
        self.buckets: list[tuple[Tensor, list[Tensor]]] = []  # A stretch of gradients, and the weights that it covers.
        self.started: list[Any] = []
        self.last = False
        covered = [(0, 0), (len(flat.grads),) * 2]
        for layer, block in reversed(list(enumerate(model.language.layers))):
            named, before = block.named_parameters(f"language.layers.{layer}"), len(self.buckets)
            matrices = {name for name, value in named if value.ndim > 1}
            # They adjoin within a group; under LoRA+ they lie in two.
            for group in flat.param_groups:
                if names := [name for name in group["names"] if name in matrices]:
                    covered.append((flat.places[names[0]].start, flat.places[names[-1]].stop))
                    self.buckets.append((flat.grads[slice(*covered[-1])], [flat.parameters[name] for name in names]))
            if len(self.buckets) > before:
                block.register_forward_pre_hook(functools.partial(self._watch_input, len(self.buckets)))
        gaps = itertools.pairwise(sorted(covered))
        self.rest = [flat.grads[start:stop] for (_, start), (stop, _) in gaps if start < stop]

    def begin_pass(self, last: bool) -> None:
        if self.last:
            raise RuntimeError("a backward pass came after the one marked as the step's last")
        self.last = last

    def finish(self) -> None:
        self._start(len(self.buckets))
        for work in self.started + [dist.all_reduce(grads, async_op=True) for grads in self.rest]:
            work.wait()
        self.started, self.last = [], False

    def _watch_input(self, count: int, block: torch.nn.Module, inputs: tuple[Any, ...]) -> None:
        # Autograd runs later nodes first, so this fires when the block and all above it are done.
        if inputs[1].requires_grad:
            inputs[1].register_hook(lambda _: self._start(count) if self.last else None)

    def _start(self, count: int) -> None:
        for grads, weights in self.buckets[len(self.started) : count]:
            for value in weights:
                finish_sum(value)
            self.started.append(dist.all_reduce(grads, async_op=True))


def _aligned(elements: int) -> int:
    return -(-elements // ALIGNMENT) * ALIGNMENT


def _move_to_main_grad(value: Any) -> None:
    if value.grad is not None and not value.grad.is_set_to(value.main_grad):
        add_term_(value, value.grad)
        value.grad = None
