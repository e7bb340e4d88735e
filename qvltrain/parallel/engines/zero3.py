"""DeepSpeed ZeRO-3, which also partitions the weights, and gathers them a block at a time."""

import functools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import deepspeed
import torch
from torch import Tensor, nn

from qvltrain.config.schema import OptimConfig
from qvltrain.models.blueprint import Blueprint
from qvltrain.models.layers.block import blocks_of
from qvltrain.models.network import part_of
from qvltrain.models.source import ReadWeight
from qvltrain.parallel.engines.engine import clip_factor, materialise
from qvltrain.parallel.engines.partitioned import PartitionedEngine, Piece, norm_of, return_freed_weights
from qvltrain.parallel.engines.zero import PartitionOptimizer, ZeroEngine


class Zero3Engine(PartitionedEngine, ZeroEngine):
    reduced = False  # Whether DeepSpeed's gradients are this step's.

    def setup(self, blueprint: Blueprint, read: ReadWeight, optim: OptimConfig | None) -> None:
        super().setup(blueprint, read, optim)
        tower = [value for block in blocks_of(self.model.visual) for value in block.parameters()]
        self.forward_only: list[Any] = [] if any(part_of(name) == "vision" for name in blueprint.trained) else tower
        for block in self.model.blocks():
            if summed := [value for value in block.parameters() if value in self.sums.shapes]:
                block.register_full_backward_hook(functools.partial(self._drop_zeros, summed))
        if self.sums.shapes:
            # To bound the gradients' memory, DeepSpeed lets the host lead by only three buckets, and the device then
            # waits for its hooks. Kept gradients have their room already.
            self.runtime.optimizer.max_param_reduce_events += len(self.sums.shapes)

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

    def _allocate(self, value: nn.Parameter) -> None:
        materialise(value, torch.empty(value.numel(), device=self.device, dtype=self.dtype))

    def _adopt_masters(self, optimizer: PartitionOptimizer) -> None:
        masters = self._masters()
        for number, master in enumerate(masters if self.moves_masters else ()):
            masters[number] = optimizer.host_zeros(len(master)).copy_(master.detach())
        super()._adopt_masters(optimizer)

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
        stage.invalidate_secondary_tensor()
        stage.zero_grad()
        self.reduced = False
        # Short of a boundary, DeepSpeed's step only keeps its timers and its profiler.
        self.runtime.set_gradient_accumulation_boundary(False)
        self.runtime.step()
        self.runtime.global_steps += 1
        return norm

    def set_resharding(self, reshard: bool) -> None:
        # DeepSpeed frees such a parameter only when told to.
        for value in self.parameters.values():
            value.is_external_param = not reshard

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
