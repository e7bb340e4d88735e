"""DeepSpeed ZeRO. It reduces, unscales and clips the gradients; the update itself is `ShardOptimizer`'s."""

import argparse
import logging
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import deepspeed
import torch
from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator
from deepspeed.accelerator.cuda_accelerator import CUDA_Accelerator
from torch import Tensor, nn

from qvltrain.config.schema import OptimConfig
from qvltrain.errors import UserError
from qvltrain.models.blueprint import Blueprint
from qvltrain.models.inputs import MicroBatch
from qvltrain.models.layers.block import Recompute
from qvltrain.models.network import Head
from qvltrain.models.source import ReadWeight, Room, fill
from qvltrain.parallel.engines.engine import WEIGHT, Shard, materialise, parameter_groups
from qvltrain.parallel.engines.gradient_sums import GradientSums
from qvltrain.parallel.engines.offload import ShardOptimizer
from qvltrain.parallel.engines.partitioned import ShardedEngine
from qvltrain.parallel.mesh import Mesh
from qvltrain.parallel.sizing import Layout
from qvltrain.parallel.variables import temporary_variables


class PartitionOptimizer(ShardOptimizer):
    """DeepSpeed swaps each group's parameters for flat float32 partitions, and steps these one at a time."""

    partitions: dict[Tensor, dict[str, Tensor]]
    enabled = True

    def adopt(self, masters: list[Tensor]) -> None:
        self.partitions = {master: self.with_moments(master.detach()) for master in masters}

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        with self.updating():
            for group in self.param_groups:
                for master in group["params"]:
                    self.step_partition(group, master)

    def step_partition(self, group: dict[str, Any], master: Any) -> None:
        if self.enabled:
            self.apply(group, self.partitions[master], master.grad)

    def after_step(self) -> None:
        """DeepSpeed has written the working weights."""


class HostMasterOptimizer(PartitionOptimizer):
    """Offload for stages 1 and 2, without the scaling and casting that DeepSpeed's own does on the CPU.

    DeepSpeed's masters stay on the device, but have no memory. A step leaves a partition's new weights where its
    gradient was, and the master borrows that memory until DeepSpeed has copied the working weights from it.
    """

    def adopt(self, masters: list[Tensor]) -> None:
        self.partitions = {}
        for master in masters:
            self.partitions[master] = self.with_moments(self.host_zeros(len(master)).copy_(master.detach()))
            storage = master.untyped_storage()
            _hollow_out(master)
            storage.resize_(0)  # DeepSpeed has views of it.

    def step_partition(self, group: dict[str, Any], master: Any) -> None:
        if self.enabled:
            self.apply(group, self.partitions[master], master.grad, working=master.grad)
        else:
            master.grad.copy_(self.partitions[master][WEIGHT])
        master.data = master.grad

    def after_step(self) -> None:
        for master in self.partitions:
            _hollow_out(master)


def _hollow_out(master: Tensor) -> None:
    master.data = master.new_zeros(1).expand(len(master))


class ZeroEngine(ShardedEngine):
    """Stages 1 and 2: every rank holds the working weights whole."""

    optimizer: PartitionOptimizer | None = None

    def __init__(
        self, mesh: Mesh, device: torch.device, dtype: torch.dtype, layout: Layout, settings: dict[str, Any]
    ) -> None:
        super().__init__(mesh, device, dtype, layout)
        self.name, self.settings = layout.strategy, settings
        self.runtime: Any = None
        self.sums = GradientSums(device, dtype)
        # DeepSpeed would offload the gradients with them, so it is told of no offload.
        self.moves_masters = layout.offload != "none" and not layout.offloads_gradients

    def setup(self, blueprint: Blueprint, read: ReadWeight, optim: OptimConfig | None) -> None:
        self.blueprint, self.model = blueprint, blueprint.build()
        self.parameters: dict[str, Any] = dict(self.model.named_parameters())
        if optim is None:
            self.model.requires_grad_(False)
        else:
            self.optimizer = self._build_optimizer(optim)
        _select_accelerator(self.device)
        with _local_rank(self.device):
            deepspeed.init_distributed()
            _check_settings(self.settings)
            self._load(read)
            for name in blueprint.trained if optim is not None and self.layout.keeps_gradients else ():
                self.sums.watch(self.parameters[name], blueprint.shapes[name])
            if optim is not None or self.name == "zero3":
                place = argparse.Namespace(device_rank=self.device.index or 0)
                self.runtime = deepspeed.initialize(place, self.model, self.optimizer, config=self.settings)[0]
        if self.optimizer is not None:
            self._adopt_masters(self.optimizer)
        # DeepSpeed made its masters from the rounded working weights.
        if optim is not None and self.dtype != torch.float32:
            fill((Room(shard.tensors[WEIGHT], shard.name, shard.start) for shard in self.shards()), read)

    def _build_optimizer(self, optim: OptimConfig) -> PartitionOptimizer:
        zero, offloaded = dict(self.settings["zero_optimization"]), self.layout.offload != "none"
        pinned = offloaded and zero["offload_optimizer"]["pin_memory"]
        if self.moves_masters:
            del zero["offload_optimizer"]
            self.settings = self.settings | {"zero_optimization": zero}
        kind = HostMasterOptimizer if self.moves_masters and self.name != "zero3" else PartitionOptimizer
        return kind(parameter_groups(self.model, optim), optim, self.device, offloaded, pinned)

    def _adopt_masters(self, optimizer: PartitionOptimizer) -> None:
        optimizer.adopt(self._masters())

    def _load(self, read: ReadWeight) -> None:
        for value in self.parameters.values():
            materialise(value, torch.empty(value.numel(), device=self.device, dtype=self.dtype))
        fill((Room(value, name) for name, value in self.parameters.items()), read)

    def _masters(self) -> list[Tensor]:
        return self.runtime.optimizer.single_partition_of_fp32_groups

    def _pieces(self) -> Iterator[tuple[nn.Parameter, int, Tensor, slice]]:
        """Each parameter's shard on this rank: its start in the parameter, its master partition and its place there."""
        for values, master in zip(self.runtime.optimizer.bit16_groups, self._masters()):
            for value in values:
                # The working weights are views of one buffer, which the ranks' partitions divide equally.
                offset = value.storage_offset() - self.mesh.rank * len(master)
                first, end = max(0, offset), min(len(master), offset + value.numel())
                if first < end:
                    yield value, first - offset, master, slice(first, end)

    def shards(self) -> Iterator[Shard]:
        assert self.optimizer is not None
        names = {value: name for name, value in self.parameters.items()}
        for value, start, master, place in self._pieces():
            tensors = {kind: flat[place] for kind, flat in self.optimizer.partitions[master].items()}
            yield Shard(names[value], start, tensors)

    def forward(self, batch: MicroBatch, head: Head) -> Any:
        if self.name != "zero3" and self.optimizer is not None and (torch.is_grad_enabled() or self.model.training):
            self._agree_on_recomputation()
        with _local_rank(self.device):
            return (self.model if self.runtime is None else self.runtime)(batch, head)

    def _agree_on_recomputation(self) -> None:
        """Buckets fill in the order in which gradients appear, so ranks with unlike graphs could sum unlike weights."""
        blocks = self.model.blocks()
        for block, *levels in zip(blocks, *self.mesh.gather([int(block.recompute) for block in blocks])):
            block.recompute = Recompute(max(levels))

    def backward(self, loss: Tensor, last: bool) -> None:
        self.sums.begin_pass(last)
        # Reducing ends with a wait for the device, even when there is nothing to reduce.
        self.runtime.enable_backward_allreduce = last or not self.layout.keeps_gradients
        self.runtime.set_gradient_accumulation_boundary(last)
        self.runtime.optimizer.override_loss_scale(1.0)
        self.runtime.backward(loss)

    def step(self, loss_scale: float, healthy: bool) -> float:
        assert self.optimizer is not None
        self.sums.end_step()
        self.optimizer.enabled = healthy
        self.optimizer.prepare(self.updates + 1, 1.0)
        # DeepSpeed took the mean over the ranks; dividing by this leaves the unscaled sum.
        self.runtime.optimizer.override_loss_scale(loss_scale / self.mesh.size)
        self.runtime.step()
        self.optimizer.after_step()
        if self.runtime.optimizer.overflow:
            return math.inf
        self.updates += healthy
        return float(self.runtime.get_global_grad_norm())


def _check_settings(settings: dict[str, Any]) -> None:
    try:
        deepspeed.DeepSpeedConfig(settings)
    except (ValueError, AssertionError) as error:
        raise UserError(f"parallel.deepspeed: DeepSpeed refuses it: {' '.join(str(error).split())}") from None


class _PlainCPU(CPU_Accelerator):
    """Needs no compiler and no numactl, and takes fp16, which PyTorch computes on any CPU."""

    def create_op_builder(self, name: str) -> Any:
        return None if name == "ShareMemCommBuilder" else super().create_op_builder(name)

    def device_count(self) -> int:
        return 1

    def is_fp16_supported(self) -> bool:
        return True


class _PlainCUDA(CUDA_Accelerator):
    def is_fp64_supported(self) -> bool:
        """Otherwise DeepSpeed copies every gradient to float64 for its norm."""
        return False


def _select_accelerator(device: torch.device) -> None:
    """DeepSpeed's own choice is a GPU wherever it sees one."""
    deepspeed.utils.logger.setLevel(logging.ERROR)
    kind = _PlainCUDA if device.type == "cuda" else _PlainCPU
    if not isinstance(deepspeed.get_accelerator(), kind):
        deepspeed.accelerator.set_accelerator(kind())


def _local_rank(device: torch.device) -> AbstractContextManager[None]:
    """To DeepSpeed, LOCAL_RANK is the device's index; to Lightning, a sign that someone else starts the ranks."""
    return temporary_variables(LOCAL_RANK=device.index or 0)
