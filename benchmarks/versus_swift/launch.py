"""Starts one process per rank, on this machine or through SLURM, in the same way for both trainers."""

import os
import socket
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

from qvltrain.errors import RunFault, UserError

ROOT = Path(__file__).parents[2]
# Several nodes on one machine talk through its loopback, which a single socket does not fill.
LOOPBACK = {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
LOOPBACK |= {"NCCL_SOCKET_NTHREADS": "2", "NCCL_NSOCKS_PERTHREAD": "1", "NCCL_MIN_NCHANNELS": "4"}
# Ranks that share a card take turns on it, and each turn moves one buffer.
LOOPBACK |= {"NCCL_BUFFSIZE": str(16 * 2**20)}


@dataclass(frozen=True)
class Layout:
    nodes: int = 1
    gpus: int = 1  # per node; on the CPU, processes
    cpu: bool = False
    slurm: bool = False
    share_gpus: bool = False  # All local nodes use the same cards.

    @property
    def ranks(self) -> int:
        return self.nodes * self.gpus


def launch(command: list[str], layout: Layout, log: Path) -> None:
    """Runs until every rank has ended, or one has failed. All write to `log`."""
    shared = {
        "PYTHONUNBUFFERED": "1",
        "PYTHONPATH": os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), str(ROOT)])),
    }
    if layout.cpu:
        shared["CUDA_VISIBLE_DEVICES"] = ""
    if layout.ranks > 1:
        shared |= {"WORLD_SIZE": str(layout.ranks), "LOCAL_WORLD_SIZE": str(layout.gpus), "NNODES": str(layout.nodes)}
        shared["OMP_NUM_THREADS"] = os.getenv("OMP_NUM_THREADS", "1")
    starts = [_through_slurm(command, layout)] if layout.slurm else _on_this_machine(command, layout)
    processes: list[subprocess.Popen[bytes]] = []
    try:
        with open(log, "w") as file:
            for words, environment in starts:
                processes += [subprocess.Popen(words, env=environment | shared, stdout=file, stderr=subprocess.STDOUT)]
        while None in (codes := [process.poll() for process in processes]) and not any(codes):
            time.sleep(0.1)
    except OSError as error:
        raise UserError(f"cannot start {error.filename}: {error.strerror}") from None
    finally:
        for process in processes:
            _stop(process)
    if any(codes):
        tail = "\n".join(line[:300] for line in log.read_text(errors="replace").splitlines()[-40:])
        raise RunFault(f"a rank ended with status {next(filter(None, codes))}. The end of {log}:\n{tail}")


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    try:
        process.wait(timeout=10)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def _on_this_machine(command: list[str], layout: Layout) -> list[tuple[list[str], dict[str, str]]]:
    # Lightning would take its rank from SLURM's variables.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("SLURM_")}
    wanted = layout.gpus if layout.share_gpus else layout.ranks
    cards = (os.getenv("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(wanted)))).split(",")
    if len(cards) < wanted and not layout.cpu:
        raise UserError(f"--gpus: {wanted} are needed, but CUDA_VISIBLE_DEVICES names {len(cards)}; see --share-gpus")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    starts = []
    for rank in range(layout.ranks):
        node, local_rank = divmod(rank, layout.gpus)
        first = 0 if layout.share_gpus else node * layout.gpus
        own = {"CUDA_VISIBLE_DEVICES": ",".join(cards[first : first + layout.gpus])}
        if layout.ranks > 1:
            own |= {"RANK": str(rank), "LOCAL_RANK": str(local_rank), "NODE_RANK": str(node)}
            own |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
        if layout.nodes > 1:
            # NCCL tells nodes apart by this name.
            own["NCCL_HOSTID"] = f"node-{node}"
        starts.append((command, (LOOPBACK if layout.nodes > 1 else {}) | inherited | own))
    return starts


def _through_slurm(command: list[str], layout: Layout) -> tuple[list[str], dict[str, str]]:
    if "SLURM_JOB_ID" not in os.environ:
        raise UserError("--slurm: run the command inside an allocation, under salloc or sbatch")
    hosts = subprocess.run(["scontrol", "show", "hostnames"], capture_output=True, text=True, check=True).stdout.split()
    if len(hosts) != layout.nodes:
        raise UserError(f"--nodes: {layout.nodes} asked for, but the allocation has {len(hosts)}")
    meeting = {"MASTER_ADDR": hosts[0], "MASTER_PORT": str(20000 + int(os.environ["SLURM_JOB_ID"]) % 10000)}
    size = [f"--nodes={layout.nodes}", f"--ntasks={layout.ranks}", f"--ntasks-per-node={layout.gpus}"]
    # Lightning takes a job named "bash" or "interactive", as under salloc, for one whose ranks it must start itself.
    name = ["env", "SLURM_JOB_NAME=versus-swift"]
    return ["srun", *size, "--kill-on-bad-exit=1", *name, *command], meeting | dict(os.environ)
