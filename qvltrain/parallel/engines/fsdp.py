"""FSDP2: float32 masters are the sharded parameters, gathered in the working dtype one block at a time."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from qvltrain.config.schema import OptimConfig
from qvltrain.models.blueprint import Blueprint
from qvltrain.models.layers.experts import Experts
from qvltrain.models.source import ReadWeight
from qvltrain.parallel.engines.engine import WEIGHT, Shard, TorchCompatible, clip_factor, parameter_groups
from qvltrain.parallel.engines.gradient_sums import GradientSums
from qvltrain.parallel.engines.offload import ShardOptimizer
from qvltrain.parallel.engines.partitioned import PartitionedEngine, Piece, norm_of, return_freed_weights
from qvltrain.parallel.engines.torch_optimizers import TorchOptimizers
from qvltrain.parallel.experts import ExpertExchange
from qvltrain.parallel.mesh import Mesh
from qvltrain.parallel.sizing import Layout
from qvltrain_kernels.nf4 import NF4Weight


class FSDPEngine(PartitionedEngine, TorchCompatible):
    name = "fsdp"

    def __init__(self, mesh: Mesh, device: torch.device, dtype: torch.dtype, layout: Layout) -> None:
        super().__init__(mesh, device, dtype, layout)
        self.replica, self.shard_rank = divmod(mesh.rank, layout.shard_devices)
        self.divides_experts = layout.expert > 1
        self.sums = GradientSums(device, torch.float32)
        self.measured: tuple[dict[str, Tensor], Tensor] | None = None

    def setup(self, blueprint: Blueprint, read: ReadWeight, optim: OptimConfig | None) -> None:
        if optim is not None:
            blueprint.check_trainable()
        return_freed_weights(self.device)
        self.blueprint, self.model = blueprint, blueprint.build(self.dtype)
        self.shapes = {name: tuple(value.shape) for name, value in self.model.named_parameters()}
        for value in self.model.parameters():
            if optim is None or not value.requires_grad:
                value.requires_grad_(False).data = value.data.to(self.dtype)
        self._shard()
        # In torch 2.11, FSDP2 shards only floats, so quantised weights turn back into bytes afterwards.
        for weight in self.model.modules():
            if isinstance(weight, NF4Weight):
                weight.packed = torch.nn.Parameter(weight.packed.byte(), requires_grad=False)
        self.model.to_empty(device="cpu" if self.layout.offload == "all" else self.device)
        # While a unit is gathered, the model shows other parameter objects.
        self.parameters: dict[str, Any] = dict(self.model.named_parameters())
        self.fill_pieces(read)
        if optim is not None:
            groups, offloaded = parameter_groups(self.model, optim), self.layout.offload == "all"
            self.optimizer = optimizer = ShardOptimizer(groups, optim, self.device, offloaded, pinned=True)
            self.state = {name: optimizer.with_moments(self.piece(name).values) for name in blueprint.trained}
        for unit in self.units if optim is not None and self.layout.keeps_gradients else ():
            self._watch_when_gathered(unit)

    def _shard(self) -> None:
        ranks = torch.arange(self.mesh.size).view(-1, self.layout.shard_devices)
        mesh = self._device_mesh(ranks)
        if len(ranks) > 1:
            self.shard_group = mesh.get_group("shard")
        # RoPE tables and loss weights must stay float32.
        precision = MixedPrecisionPolicy(self.dtype, torch.float32, cast_forward_inputs=False)
        on_gpu = self.device.type == "cuda"
        offload = CPUOffloadPolicy(pin_memory=on_gpu) if self.layout.offload == "all" else OffloadPolicy()
        # The root keeps the embedding and the head, and stays gathered from forward to backward.
        units = [*self._divide_experts(ranks), *((module, mesh) for module in (*self.model.blocks(), self.model))]
        self.units: list[Any] = []
        for module, devices in units:
            self.root: Any = fully_shard(module, mesh=devices, mp_policy=precision, offload_policy=offload)
            self.units.append(self.root)
            # Alone, FSDP2 has no mean to take, and would make a copy to divide it by 1.
            if devices.size() > 1:
                self.root.set_gradient_divide_factor(1.0)
                self.root.set_force_sum_reduction_for_comms(True)
        # By itself FSDP2 prefetches in a forward pass only as far as the host runs ahead of the device.
        blocks: list[Any] = self.model.blocks()
        for block, following in itertools.pairwise(blocks):
            experts = [module for module in block.modules() if isinstance(module, Experts) and self.divides_experts]
            block.set_modules_to_forward_prefetch([*experts, following])

    def _watch_when_gathered(self, unit: torch.nn.Module) -> None:
        """FSDP2 makes the parameters that passes compute with at a unit's first gather, and refills them thereafter."""

        def watch(*_: Any) -> None:
            hook.remove()
            for value in unit.parameters():
                if value.requires_grad and not isinstance(value, DTensor):
                    self.sums.watch(value, value.shape)

        hook = unit.register_forward_pre_hook(watch)

    def set_resharding(self, reshard: bool) -> None:
        for unit in self.units:
            unit.set_reshard_after_forward(reshard and unit is not self.root, recurse=False)
            unit.set_reshard_after_backward(reshard, recurse=False)

    def _reshard(self) -> None:
        """A forward pass without a backward leaves units gathered, and so about to be stale."""
        for unit in self.units:
            unit.reshard()

    def _divide_experts(self, ranks: Tensor) -> list[tuple[torch.nn.Module, DeviceMesh]]:
        """Neighbours divide a layer's experts. The ranks with the same stretch shard it, as a unit of its own."""
        if not self.divides_experts:
            return []
        by_stretch = ranks.unflatten(1, (-1, self.layout.expert))
        exchange, mesh = ExpertExchange(self._own_group(by_stretch)), self._device_mesh(by_stretch.movedim(2, 0))
        layers = [module for module in self.model.modules() if isinstance(module, Experts)]
        for experts in layers:
            experts.divide(exchange)
        return [(experts, mesh) for experts in layers]

    def _device_mesh(self, ranks: Tensor) -> DeviceMesh:
        """This rank's, of one or more [replicas, shards]."""
        if ranks.shape[-1] == self.mesh.size:
            return DeviceMesh.from_group(dist.group.WORLD, self.device.type)  # type: ignore[arg-type]
        if ranks.shape[-2] == 1:
            return DeviceMesh.from_group(self._own_group(ranks), self.device.type)
        groups = [self._own_group(ranks.mT), self._own_group(ranks)]
        own = next(one for one in ranks.reshape(-1, *ranks.shape[-2:]) if self.mesh.rank in one)
        return DeviceMesh.from_group(groups, self.device.type, own, mesh_dim_names=("replicate", "shard"))

    def _own_group(self, ranks: Tensor) -> Any:
        """The groups lie along the last axis."""
        return dist.new_subgroups_by_enumeration(ranks.flatten(0, -2).tolist(), timeout=self.mesh.timeout)[0]

    def _stretches(self, name: str) -> int:
        """Into how many parts a weight is divided before FSDP2 shards each."""
        return self.layout.expert if ".mlp.experts." in name else 1

    def rows_in_use(self, name: str, rows: int) -> range:
        stretch, length = self.shard_rank % self._stretches(name), rows // self._stretches(name)
        return range(stretch * length, (stretch + 1) * length)

    def piece(self, name: str) -> Piece:
        (count, *row), stretches = self.shapes[name], self._stretches(name)
        rows = self.rows_in_use(name, count)
        stride = -(-len(rows) // (self.layout.shard_devices // stretches)) * math.prod(row)
        start = rows.start * math.prod(row) + self.shard_rank // stretches * stride
        return Piece(start, _local(self.parameters[name]), stride)

    def join_pieces(self, name: str, pieces: Tensor) -> Tensor:
        by_stretch = pieces.unflatten(0, (-1, self._stretches(name))).transpose(0, 1).flatten(1)
        return by_stretch[:, : math.prod(self.shapes[name]) // len(by_stretch)].flatten()

    def backward(self, loss: Tensor, last: bool) -> None:
        # Replicas sum once a step, even where the ranks within one scatter after every pass.
        self.root.set_requires_all_reduce(last)
        if last:
            self.keep_weights(False)
        self.sums.begin_pass(last)
        loss.backward()
        if last:
            # Now, while the device is still busy.
            self._reshard()
            self.measured = self._measure_gradients()

    def _measure_gradients(self) -> tuple[dict[str, Tensor], Tensor]:
        """This rank's flat gradients, and their norm."""
        self.sums.end_step()
        grads = {name: self._gradient(name) for name in self.state}
        return grads, norm_of(list(grads.values()), self.device)

    @torch.no_grad()
    def expose_gradients(self, loss_scale: float) -> None:
        self._reshard()
        self.measured = None
        for name in self.state:
            self._gradient(name).div_(loss_scale)

    def use_optimizers(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        self.state = {name: {WEIGHT: tensors[WEIGHT]} for name, tensors in self.state.items()}
        trained = {name: self.parameters[name] for name in self.state}
        self.torch_optimizers = TorchOptimizers(optimizers, trained, masters={})

    def step(self, loss_scale: float, healthy: bool) -> float:
        optimizer = self.optimizer
        assert optimizer is not None
        self._reshard()
        (grads, own_norm), self.measured = self.measured or self._measure_gradients(), None
        norm = self.whole_norm(own_norm) / loss_scale
        if healthy and math.isfinite(norm):
            self.updates += 1
            self._update(optimizer, grads, clip_factor(norm, optimizer.optim.clip) / loss_scale)
        optimizer.zero_grad()
        return norm

    def _update(self, optimizer: ShardOptimizer, grads: dict[str, Tensor], grad_scale: float) -> None:
        if self.torch_optimizers is not None:
            torch._foreach_mul_(list(grads.values()), grad_scale)
            self.torch_optimizers.step()
            return
        optimizer.prepare(self.updates, grad_scale)
        with optimizer.updating():
            for group in optimizer.param_groups:
                for name in group["names"]:
                    optimizer.apply(group, self.state[name], grads[name])

    @torch.no_grad()
    def _gradient(self, name: str) -> Tensor:
        """This rank's flat part. A weight that no pass reached has zeros, as under every engine."""
        value = self.parameters[name]
        if value.grad is None:
            value.grad = torch.zeros_like(value)
        elif value.grad.placements != value.placements:
            # A hook has replaced it.
            value.grad = value.grad.redistribute(placements=value.placements)
        return _local(value.grad)

    def shards(self) -> Iterator[Shard]:
        replicas = self.mesh.size // self.layout.shard_devices
        for number, (name, tensors) in enumerate(self.state.items()):
            tensors = tensors | self.optimizer_state(name)
            yield Shard(name, self.piece(name).start, tensors, replica=(self.replica - number) % replicas)


@torch.no_grad()
def _local(value: Any) -> Tensor:
    return value.to_local().detach().view(-1)
