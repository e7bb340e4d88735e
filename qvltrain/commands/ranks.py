"""How a command that trains nothing gets its ranks, and on each the model that `resume` selects."""

import dataclasses
import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import numpy as np
import torch
import torch.distributed as dist
from lightning.fabric.plugins import ClusterEnvironment

from qvltrain.checkpoint.identity import identity
from qvltrain.checkpoint.run_folder import RunFolder
from qvltrain.checkpoint.store import Checkpoint
from qvltrain.commands.fit import show_log
from qvltrain.config import Config
from qvltrain.data.batches.index import ROW, Index
from qvltrain.data.batches.row_sizes import SEQUENCE
from qvltrain.errors import OutOfMemory, UserError
from qvltrain.models.blueprint import Blueprint
from qvltrain.parallel.mesh import Mesh, close_groups
from qvltrain.parallel.sizing import Layout
from qvltrain.runtime.devices import local_devices
from qvltrain.runtime.memory import prefer_expandable_segments
from qvltrain.runtime.precision import resolve_precision, working_dtype
from qvltrain.runtime.runtime import Placement, Runtime
from qvltrain.training.launchers import check_slurm_tasks, follow_torchrun, launch_ranks
from qvltrain.training.lightning_internals import init_process_group

Result = TypeVar("Result")


@dataclass(frozen=True)
class Rank:
    """One process of a command. Ranks divide rows, so the config's `parallel` section gives only its timeout."""

    config: Config
    blueprint: Blueprint
    mesh: Mesh
    device: torch.device
    per_node: int
    checkpoint: Checkpoint | None

    def load(self, sharded: bool = False) -> Runtime:
        """The model in eval mode. Unless it is `sharded`, each rank has all of it, and passes need no collective."""
        config, blueprint, mesh = self.config, self.blueprint, self.mesh
        layout = Layout("fsdp", mesh.size, mesh.size) if sharded and mesh.size > 1 else Layout("ddp", mesh.size, 1)
        dtype = working_dtype(resolve_precision(config.trainer.precision, self.device.type == "cuda"))
        weights = config.model.path if self.checkpoint is None else self.checkpoint.folder
        mesh.announce("Loading %s in %s: %s", weights, str(dtype).removeprefix("torch."), layout)
        read = None if self.checkpoint is None else self.checkpoint.over(blueprint.read)
        runtime = Runtime(config, blueprint, Placement(self.device, dtype, mesh, layout), read)
        runtime.model.eval()
        return runtime


def run_on_ranks(config: Config, work: Callable[[Rank], Result]) -> Result:
    """Call `work`, without gradients, on each device of `config.trainer`, and return this process's result.

    The ranks start as those of `fit` do. A notebook gets rank 0's result, and `work` must be fit to pickle there.
    """
    show_log()
    prefer_expandable_segments()
    config.write_demo()
    check_slurm_tasks()
    follow_torchrun(config.trainer)
    devices = local_devices(config.trainer)
    return launch_ranks(functools.partial(_run_rank, config, devices, work), len(devices), config.trainer.num_nodes)


def _run_rank(
    config: Config, devices: list[torch.device], work: Callable[[Rank], Result], cluster: ClusterEnvironment
) -> Result:
    # FP8 only speeds up training; an export is served without it.
    blueprint = Blueprint(dataclasses.replace(config.model, fp8=False), config.seed, config.needs.head != "none")
    blueprint.check()
    local_rank = cluster.local_rank() if len(devices) > 1 else 0
    device = devices[local_rank]
    if device.type == "cuda":
        torch.cuda.set_device(device)
    mesh = _join(config, cluster, device, local_rank, len(devices))
    for warning in blueprint.warnings:
        mesh.announce("%s", warning, level=logging.WARNING)
    no_rows = Index([], np.empty(0, ROW), np.empty(0, SEQUENCE), [], [])
    checkpoint = RunFolder(config, identity(config, blueprint, no_rows)).checkpoint_to_load(mesh, training=False)
    try:
        with torch.no_grad():
            return work(Rank(config, blueprint, mesh, device, len(devices), checkpoint))
    except torch.OutOfMemoryError as error:
        advice = "Lower batch.micro_tokens or data.image_max_tokens, or use a GPU with more room beside the weights"
        raise OutOfMemory(f"{'. '.join(str(error).split('. ')[:2])}. {advice}") from None


def _join(config: Config, cluster: ClusterEnvironment, device: torch.device, local_rank: int, per_node: int) -> Mesh:
    size, timeout = per_node * config.trainer.num_nodes, timedelta(seconds=config.parallel.timeout)
    if size == 1:
        return Mesh()
    if dist.is_initialized() and dist.get_world_size() == 1:
        close_groups()
    on_gpu, rank = device.type == "cuda", cluster.node_rank() * per_node + local_rank
    backend, device_id = ("nccl", device) if on_gpu else ("gloo", None)
    init_process_group(cluster, backend, rank, size, timeout=timeout, device_id=device_id)
    if dist.get_world_size() != size:
        raise UserError(f"trainer.devices: this process is one of {dist.get_world_size()} ranks; use them all")
    return Mesh.create(timeout=timeout)
