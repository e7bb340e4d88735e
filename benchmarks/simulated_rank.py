"""The peak memory of one real rank of a simulated job, beside what `qvltrain plan` predicts.

    python -m benchmarks.simulated_rank --config CONFIG --gpus 16 [--slice 1] [key=value ...]

The other ranks are PyTorch's fake process group: buffers have their true sizes, but no data moves, so the loss and the
speed mean nothing. The model folder needs no weights. Under sequence parallelism the ranks differ by their slice of
the tokens, as only one that holds labels computes logits. Under expert parallelism the other ranks route evenly.
"""

import argparse
import contextlib
import json
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

import qvltrain
from qvltrain.commands.plan.report import GPUS_PER_NODE, advisor_for
from qvltrain.errors import UserError
from qvltrain.models.layers.experts import Experts
from qvltrain.parallel.experts import ExpertExchange
from qvltrain.parallel.mesh import Mesh
from qvltrain.runtime.forecast import Forecast
from qvltrain.runtime.memory import card_bytes, peak_gib, prefer_expandable_segments
from qvltrain.runtime.runtime import Placement, Runtime
from qvltrain.training.tally import Tally

STEPS, DTYPE = 2, torch.bfloat16


class SimulatedMesh(Mesh):
    def gather(self, value: Any) -> list[Any]:
        return [value] * self.size


class EvenExchange(ExpertExchange):
    """The fake group would leave the counts undefined, and they size the buffers."""

    def trade_counts(self, counts: torch.Tensor) -> torch.Tensor:
        return super().trade_counts(counts).fill_(counts.sum() // counts.numel())


@contextlib.contextmanager
def simulated_module(
    config: qvltrain.Config, gpus: int, token_slice: int, device: torch.device, plan: Forecast | None = None
) -> Iterator[Any]:
    """Rank 0 of `gpus`, with weights of zero, ready for `run_step`. `plan` replaces the choices for this device."""
    module, data = qvltrain.SFTModule(config), qvltrain.DataModule(config)
    per_node, sequence = min(gpus, GPUS_PER_NODE), config.parallel.sequence
    dist.init_process_group("fake", rank=0, world_size=gpus, store=FakeStore())
    try:
        mesh = SimulatedMesh(0, gpus, sequence, dist.new_group(list(range(sequence))))
        blueprint = module.blueprint
        if plan is None:
            placement = Placement.choose(config, blueprint, mesh, device, DTYPE, per_node, data.indexes[0], True)
        else:
            placement = Placement(device, DTYPE, mesh, plan.layout, plan.micro_tokens, plan.largest_pass)

        def zeros(name: str, start: int, stop: int) -> torch.Tensor:
            return torch.zeros(1, device=device).expand(stop - start)

        runtime = Runtime(config, blueprint, placement, zeros, training=True)
        for layer in runtime.model.modules():
            if isinstance(layer, Experts) and isinstance(layer.group, ExpertExchange):
                layer.group = EvenExchange(layer.group.group)
        place = 0, mesh.data_size, token_slice, sequence
        data.plan_steps(module.flop_counter, *place, runtime.engine.sharded, placement.micro_tokens)
        module.run, module.data = SimpleNamespace(runtime=runtime, updater=runtime.engine, mesh=mesh), data
        module.check_data(data)
        module.setup_task(training=True)
        runtime.budget_memory()
        yield module
    finally:
        dist.destroy_process_group()


def run_step(module: Any, number: int) -> None:
    module._run_passes(module.data.train_steps[number], Tally())
    module.engine.step(1.0, healthy=True)


def simulate(config: qvltrain.Config, gpus: int, token_slice: int) -> dict[str, Any]:
    prefer_expandable_segments()
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    plan = advisor_for(config, gpus, card_bytes(device, 1) / 2**30).forecast()
    with simulated_module(config, gpus, token_slice, device) as module:
        peak_gib(device)
        for number in range(STEPS):
            run_step(module, number + 1)
    measured = {"measured_gib": round(peak_gib(device), 2), "recompute": str(module.runtime.recompute.most)}
    return {"simulated_gpus": gpus, "slice": token_slice, **measured, "plan": describe_plan(plan)}


def describe_plan(plan: Forecast) -> dict[str, Any]:
    return {"layout": str(plan.layout), "peak_gib": round(plan.peak_bytes / 2**30, 2), "recompute": str(plan.recompute)}


def run_command(parser: argparse.ArgumentParser, measure: Callable[..., dict[str, Any]]) -> None:
    """`measure` gets the config, and each flag by its name."""
    parser.add_argument("--config", required=True)
    parser.add_argument("--gpus", type=int, required=True)
    parser.add_argument("--slice", dest="token_slice", type=int, default=0, help="from 0, below parallel.sequence")
    arguments, overrides = parser.parse_known_args()
    options = vars(arguments)
    try:
        config = qvltrain.load_config(options.pop("config"), [*overrides, f"trainer.max_steps={STEPS}"])
        if arguments.token_slice not in range(config.parallel.sequence):
            raise UserError(f"--slice: parallel.sequence is {config.parallel.sequence}")
        if config.trainer.precision.startswith("32"):
            raise UserError("trainer.precision: a simulated rank runs in 16 bits")
        print(json.dumps(measure(config, **options)))
    except UserError as error:
        parser.error(str(error))


if __name__ == "__main__":
    run_command(argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter), simulate)
