"""Runs many cases in one launch of several ranks, each through the real Trainer.

    results = launch(tmp_path, ranks=2, cases={"zero3": config_dict, "other": (function, argument, ...)})

A dict goes to `qvltrain.fit`, with `trainer.devices` and `trainer.num_nodes` filled in. A function stands at the top of
an importable module and is called on every rank; `on_all_ranks(config)` fills in the same two keys for it.
`results[name]` lists each rank's return value; for a case that raised, looking it up raises that error.
"""

import multiprocessing
import multiprocessing.connection
import os
import pickle
import socket
import sys
import time
import traceback
from pathlib import Path

import torch

from qvltrain.errors import RunFault, UserError

# The ranks are forked from a server that has imported these once for the whole test session.
PRELOAD = [
    "qvltrain.commands.fit",
    "qvltrain.tasks.sft.module",
    "qvltrain.parallel.engines.fsdp",
    "qvltrain.parallel.engines.zero3",
    "tests.support.launch",
]


class Results:
    def __init__(self, folder, ranks, names):
        self.folder, self.ranks, self.names = folder, ranks, names

    def __getitem__(self, name):
        files = [self.folder / f"case-{self.names.index(name)}-rank-{rank}.pickle" for rank in range(self.ranks)]
        outcomes = [pickle.loads(file.read_bytes()) for file in files if file.exists()]
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
        assert len(outcomes) == self.ranks, f"{name} did not finish:\n" + "\n".join(map(self.log, range(self.ranks)))
        return outcomes

    def log(self, rank=0):
        """The end of what a rank printed."""
        return (self.folder / f"rank-{rank}.log").read_text()[-20_000:]


def launch(folder, ranks, cases, nodes=1, timeout=850, environment=lambda rank: {}):
    """A fault ends the launch, and fails the cases after it; a UserError or RunFault on all ranks does not."""
    folder = Path(folder) / f"launch-{time.monotonic_ns()}"
    folder.mkdir(parents=True)
    port = free_port()
    # Beside a GPU, importing DeepSpeed starts CUDA, which a fork cannot inherit.
    context = multiprocessing.get_context("spawn" if torch.cuda.device_count() else "forkserver")
    context.set_forkserver_preload(PRELOAD)
    per_node, processes = ranks // nodes, []
    for rank in range(ranks):
        place = {"RANK": rank, "LOCAL_RANK": rank % per_node, "NODE_RANK": rank // per_node, "WORLD_SIZE": ranks}
        place |= {"LOCAL_WORLD_SIZE": per_node, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        variables = os.environ | {key: str(value) for key, value in (place | environment(rank)).items()}
        processes.append(context.Process(target=_run_rank, args=(folder, variables, list(cases.values()))))
        processes[-1].start()
    deadline = time.monotonic() + timeout
    try:
        while running := [process.sentinel for process in processes if process.exitcode is None]:
            if any(process.exitcode for process in processes):
                deadline = min(deadline, time.monotonic() + 5)
            if not multiprocessing.connection.wait(running, max(0, deadline - time.monotonic())):
                break
    finally:
        for process in processes:
            process.kill()
            process.join()
    return Results(folder, ranks, list(cases))


def as_its_own_node(rank):
    """NCCL refuses two ranks on one GPU unless it takes them for two hosts."""
    return {
        "NCCL_HOSTID": f"node-{rank}",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
        "GLOO_SOCKET_IFNAME": "lo",
    }


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def on_all_ranks(config):
    per_node = int(os.environ["LOCAL_WORLD_SIZE"])
    return config | {"trainer": config.get("trainer", {}) | {"devices": per_node, "num_nodes": _ranks // per_node}}


def _run_rank(folder, variables, cases):
    global _ranks
    import qvltrain
    from qvltrain.parallel.mesh import close_groups

    os.environ.update(variables)
    multiprocessing.set_start_method("fork", force=True)  # for the loaders' workers
    rank, _ranks = int(variables["RANK"]), int(variables["WORLD_SIZE"])
    log = os.open(folder / f"rank-{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    for number, case in enumerate(cases):
        fault = None
        try:
            outcome = qvltrain.fit(on_all_ranks(case)) if isinstance(case, dict) else case[0](*case[1:])
        except (UserError, RunFault) as error:
            outcome = error
        except Exception:
            outcome = fault = AssertionError(f"rank {rank}: {traceback.format_exc()}")
        (folder / f"case-{number}-rank-{rank}.pickle").write_bytes(pickle.dumps(outcome))
        if fault is not None:
            print(fault, file=sys.stderr, flush=True)
            os._exit(1)
    close_groups()
