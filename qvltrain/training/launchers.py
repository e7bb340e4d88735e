"""Starts the other ranks of a node, from a script or from a notebook."""

import atexit
import contextlib
import logging
import multiprocessing
import os
import subprocess
import threading
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric.plugins import ClusterEnvironment
from lightning.fabric.plugins.environments import LightningEnvironment, SLURMEnvironment, TorchElasticEnvironment

from qvltrain.config.schema import TrainerConfig
from qvltrain.errors import OutOfMemory, RunFault, UserError
from qvltrain.parallel.mesh import close_groups
from qvltrain.parallel.variables import temporary_variables
from qvltrain.runtime.precision import is_interactive
from qvltrain.training.lightning_internals import ProcessLauncher, SubprocessLauncher, share_cores

log = logging.getLogger(__name__)

# How long the ranks have to end by themselves once one of them has failed.
GRACE_SECONDS = 30
# In this order, as torchrun may run under SLURM.
CLUSTERS: tuple[type[ClusterEnvironment], ...] = (TorchElasticEnvironment, SLURMEnvironment, LightningEnvironment)


def follow_torchrun(settings: TrainerConfig) -> None:
    """Under torchrun, take from it the numbers of devices and nodes that the config leaves at their defaults."""
    if not dist.is_torchelastic_launched():
        return
    per_node = int(os.environ["LOCAL_WORLD_SIZE"])
    if settings.devices in ("auto", -1):
        settings.devices = per_node
    if settings.num_nodes == 1:
        settings.num_nodes = int(os.environ["WORLD_SIZE"]) // per_node


def check_slurm_tasks() -> None:
    """Lightning would end in a traceback."""
    tasks = int(os.environ.get("SLURM_NTASKS", "1"))
    uncounted = tasks > 1 and "SLURM_NTASKS_PER_NODE" not in os.environ
    if uncounted and SLURMEnvironment.detect() and not dist.is_torchelastic_launched():
        raise UserError(
            f"SLURM has {tasks} tasks and no --ntasks-per-node. Set that to trainer.devices, "
            "and --nodes to trainer.num_nodes"
        )


def check_cluster(environment: ClusterEnvironment, per_node: int, nodes: int) -> None:
    try:
        environment.validate_settings(num_devices=per_node, num_nodes=nodes)
    except ValueError as error:
        raise UserError(f"trainer.devices and trainer.num_nodes must match the launcher's: {error}") from None


def launch_ranks(function: Callable[[ClusterEnvironment], Any], per_node: int, nodes: int) -> Any:
    """Without a Trainer: start this node's other ranks, unless torchrun or SLURM has, and call `function` on each."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*The `srun` command is available.*")
        cluster = next(kind() for kind in CLUSTERS if kind.detect())
    if per_node * nodes == 1:
        check_cluster(cluster, 1, 1)
        return function(cluster)
    if cluster.creates_processes_externally or not is_interactive():
        return ScriptLauncher(cluster, per_node, nodes).launch(function, cluster)
    method = _fork_or_spawn()
    results = multiprocessing.get_context(method).SimpleQueue()
    arguments = function, cluster.main_port, results
    ranks = torch.multiprocessing.start_processes(_notebook_rank, arguments, per_node, join=False, start_method=method)
    # Before the join, as a large result fills the pipe.
    while results.empty() and not ranks.join(timeout=0.1):
        pass
    result = None if results.empty() else results.get()
    while not ranks.join():
        pass
    if isinstance(result, Exception):
        raise result
    return result


def _notebook_rank(local_rank: int, function: Callable[[ClusterEnvironment], Any], port: int, results: Any) -> None:
    os.environ.update(LOCAL_RANK=str(local_rank), MASTER_PORT=str(port))
    result = _run_rank(function, LightningEnvironment())
    if isinstance(result, OutOfMemory):
        raise result  # The other ranks do not know of it, and would wait.
    if local_rank == 0:
        results.put(result)
    close_groups()


def _fork_or_spawn() -> str:
    """A fork keeps the classes that a notebook defines, but cannot inherit CUDA or a process group."""
    return "spawn" if torch.cuda.is_initialized() or dist.is_initialized() else "fork"


class ScriptLauncher(SubprocessLauncher):
    """Runs the script again for each rank.

    Lightning's own kills rank 0 as soon as it sees a child fail, which loses its message and its exit status.
    """

    failed = False

    def launch(self, function: Callable[..., Any], *args: Any, trainer: Any = None, **kwargs: Any) -> Any:
        check_cluster(self.cluster_environment, self.num_processes, self.num_nodes)
        if not self.cluster_environment.creates_processes_externally:
            self.start_children()
            atexit.register(self._wait_for_children)
            for local_rank, child in enumerate(self.procs, start=1):
                threading.Thread(target=self._watch, args=(local_rank, child), daemon=True).start()
        share_cores(num_processes=self.num_processes)
        try:
            return function(*args, **kwargs)
        except BaseException:
            self.failed = True
            raise

    def _watch(self, local_rank: int, child: subprocess.Popen) -> None:
        if child.wait() == 0:
            return
        time.sleep(GRACE_SECONDS)
        if not self.failed:
            log.error("qvltrain: local rank %d ended with status %d; stopping the others", local_rank, child.returncode)
            self._kill_children()
            # The main thread may be waiting inside a collective, where no exception reaches it.
            os._exit(1)

    def _wait_for_children(self) -> None:
        deadline = time.monotonic() + GRACE_SECONDS
        for child in self.procs:
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(max(0.0, deadline - time.monotonic()))
        if self.failed:
            self._kill_children()

    def _kill_children(self) -> None:
        for child in self.procs:
            child.kill()


class NotebookLauncher(ProcessLauncher):
    """Runs every rank in a new process. The weights stay there; what comes back is the results, or a plain error."""

    @property
    def is_interactive_compatible(self) -> bool:
        return True

    def launch(self, function: Callable[..., Any], *args: Any, trainer: Any = None, **kwargs: Any) -> Any:
        with temporary_variables("MASTER_PORT"):
            result = self.launch_by(_fork_or_spawn(), _run_rank, function, *args, trainer=trainer, **kwargs)
        if isinstance(result, Exception):
            raise result
        return result

    def end_rank(self) -> None:
        # A child of multiprocessing runs no atexit handlers.
        close_groups()


def _run_rank(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    # OpenMP's threads do not survive a fork, and waiting for them would hang.
    torch.set_num_threads(1)
    try:
        return function(*args, **kwargs)
    except (UserError, RunFault) as error:
        return error
