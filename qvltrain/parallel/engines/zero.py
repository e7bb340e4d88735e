"""DeepSpeed ZeRO. It reduces the gradients, and in stage 3 gathers the weights; the update is `ShardOptimizer`'s."""

import argparse
import functools
import logging
import math
from collections.abc import Iterable, Iterator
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
from qvltrain.models.layers.block import Recompute, blocks_of
from qvltrain.models.network import Head, part_of
from qvltrain.models.source import ReadWeight, fill
from qvltrain.parallel.engines.engine import WEIGHT, Shard, clip_factor, load_whole, materialise, parameter_groups
from qvltrain.parallel.engines.gradient_sums import GradientSums
from qvltrain.parallel.engines.offload import ShardOptimizer
from qvltrain.parallel.engines.partitioned import PartitionedEngine, Piece, ShardedEngine, norm_of, return_freed_weights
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
        for shard in self.shards() if optim is not None and self.dtype != torch.float32 else ():
            fill(shard.tensors[WEIGHT], read, shard.name, shard.start)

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
        for name, value in self.parameters.items():
            load_whole(value, read, name, self.device, self.dtype)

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


class Zero3Engine(PartitionedEngine, ZeroEngine):
    reduced = False  # Whether DeepSpeed's gradients are this step's.

    def _load(self, read: ReadWeight) -> None:
        """Partition one empty parameter at a time. `zero.Init` is never entered, so it patches nothing."""
        return_freed_weights(self.device)
        first, *others = self.parameters.values()
        self._allocate(first)
        deepspeed.zero.Init(nn.ParameterList([first]), config_dict_or_path=self.settings)
        for value in others:
            self._allocate(value)
            first.convert_to_zero_parameters([value])
        self.shapes = self.blueprint.shapes
        self.fill_pieces(read)

        # Blocks read their layers' weights themselves, and the root all the others, so each is fetched as one.
        in_blocks: set[nn.Parameter] = set()
        for block in self.model.blocks():
            deepspeed.utils.set_z3_leaf_module(block, True)
            in_blocks.update(block.parameters())
            if any(value.requires_grad for value in block.parameters()):
                block.register_forward_pre_hook(_require_input_gradient)
        for value in self.parameters.values():
            if value not in in_blocks:
                deepspeed.zero.register_external_parameter(self.model, value)

    def setup(self, blueprint: Blueprint, read: ReadWeight, optim: OptimConfig | None) -> None:
        super().setup(blueprint, read, optim)
        tower = [value for block in blocks_of(self.model.visual) for value in block.parameters()]
        self.forward_only: list[Any] = [] if any(part_of(name) == "vision" for name in blueprint.trained) else tower
        for block in self.model.blocks():
            if summed := [value for value in block.parameters() if value in self.sums.shapes]:
                block.register_full_backward_hook(functools.partial(self._drop_zeros, summed))

    def _drop_zeros(self, weights: list[nn.Parameter], *_: Any) -> None:
        """DeepSpeed has just made them up for the block's weights, which gave it no gradient."""
        for value in () if self.sums.last else weights:
            value.grad = None

    def backward(self, loss: Tensor, last: bool) -> None:
        for value in self.sums.shapes:
            value.ds_grad_is_ready = last
        self.reduced = last
        if last and self.keeping:
            # Now, while the device is busy.
            self.keep_weights(False)
            for value in self.forward_only:
                value.partition()
        super().backward(loss, last)

    def step(self, loss_scale: float, healthy: bool) -> float:
        """In place of DeepSpeed's, which takes each weight's norm apart and passes over the state three more times."""
        optimizer, stage = self.optimizer, self.runtime.optimizer
        assert optimizer is not None
        self.sums.end_step()
        grads = stage.grad_partitions_flat_buffer.split([len(master) for master in self._masters()])
        if not self.reduced:
            stage.grad_partitions_flat_buffer.zero_()
        # DeepSpeed took the mean over the ranks.
        scale = self.mesh.size / loss_scale
        norm = self.whole_norm(norm_of(grads, self.device)) * scale
        with optimizer.updating():
            if healthy and math.isfinite(norm):
                self.updates += 1
                optimizer.prepare(self.updates, clip_factor(norm, optimizer.optim.clip) * scale)
                for number, (master, grad) in enumerate(zip(self._masters(), grads)):
                    group = optimizer.param_groups[stage.sub_group_to_group_id[number]]
                    working = stage.fp16_partitioned_groups_flat[number].detach()
                    optimizer.apply(group, optimizer.partitions[master], grad, working)
            stage.parameter_offload.partition_all_parameters()
        stage.zero_grad()
        self.reduced = False
        # Short of a boundary, DeepSpeed's step only keeps its timers and its profiler.
        self.runtime.set_gradient_accumulation_boundary(False)
        self.runtime.step()
        self.runtime.global_steps += 1
        return norm

    def _adopt_masters(self, optimizer: PartitionOptimizer) -> None:
        masters = self._masters()
        for number, master in enumerate(masters if self.moves_masters else ()):
            masters[number] = optimizer.host_zeros(len(master)).copy_(master.detach())
        super()._adopt_masters(optimizer)

    def set_resharding(self, reshard: bool) -> None:
        # DeepSpeed frees such a parameter only when told to.
        for value in self.parameters.values():
            value.is_external_param = not reshard

    def _allocate(self, value: nn.Parameter) -> None:
        materialise(value, torch.empty(value.numel(), device=self.device, dtype=self.dtype))

    def piece(self, name: str) -> Piece:
        value = self.parameters[name]
        start = self.mesh.rank * value.partition_numel()
        return Piece(start, value.ds_tensor[: max(0, value.ds_numel - start)], value.partition_numel())

    def _masters(self) -> list[Tensor]:
        return self.runtime.optimizer.fp32_partitioned_groups_flat

    def _pieces(self) -> Iterator[tuple[nn.Parameter, int, Tensor, slice]]:
        for values, master in zip(self.runtime.optimizer.fp16_groups, self._masters()):
            offset = 0
            for value in values:
                stride = value.partition_numel()
                start = self.mesh.rank * stride
                if start < value.ds_numel:
                    yield value, start, master, slice(offset, offset + min(stride, value.ds_numel - start))
                offset += stride

    def optimizer_memory(self) -> Iterable[Tensor]:
        gradients = [] if self.optimizer is None else self.runtime.optimizer.grad_partitions_flat_buffers.values()
        return [*super().optimizer_memory(), *gradients]


def _require_input_gradient(block: nn.Module, inputs: tuple[Any, ...]) -> None:
    """DeepSpeed reduces a leaf's gradients when its input's is ready; without one, before they exist."""
    if torch.is_grad_enabled() and not inputs[1].requires_grad:
        inputs[1].requires_grad_()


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
