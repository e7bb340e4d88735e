"""A run under way, as the step loop and its callbacks share it."""

import logging
import time
from dataclasses import dataclass, field
from typing import Any, Protocol, cast

import lightning as L

from qvltrain.checkpoint.run_folder import RunFolder
from qvltrain.checkpoint.store import Checkpoint
from qvltrain.config import Config
from qvltrain.data.batches.index import Index
from qvltrain.data.batches.steps import Step
from qvltrain.models.blueprint import Blueprint
from qvltrain.models.flops import peak_flops
from qvltrain.parallel.mesh import Mesh
from qvltrain.runtime.precision import working_dtype
from qvltrain.runtime.runtime import Placement, Runtime
from qvltrain.training.overrides import refuse_idle_hooks
from qvltrain.training.tally import Tally
from qvltrain.training.times import Times
from qvltrain.training.update import Updater

Record = dict[str, Any]  # a line of metrics.jsonl


class Task(Protocol):
    """What callbacks ask of the task's module. `StepModule` describes each."""

    config: Config
    run: "Run"
    validation_metrics: dict[str, float]

    def check_monitor(self, metric: str, channels: list[str | None]) -> None: ...

    def start_validation(self) -> None: ...

    def finish_validation(self) -> dict[str, float]: ...

    def training_state(self) -> dict[str, Any]: ...


@dataclass
class Run:
    config: Config
    task: Task
    folder: RunFolder
    runtime: Runtime
    resumed_from: Checkpoint | None
    step: int  # Finished steps. This, not `global_step`, drives data, schedule, stopping and checkpoints.
    total_steps: int = 0
    finished: bool = False  # It had no step left when it was started.
    updater: Updater = field(init=False)  # only in training

    batch_rows: int = 1  # of the training or validation step under way
    validation_tally: Tally = field(default_factory=Tally)
    open_record: Record | None = None  # The newest step's, until its validation and the user's hooks are done.
    own_metrics: set[str] = field(default_factory=set)  # the names that we have recorded so far
    user_metrics: set[str] = field(default_factory=set)  # the names in records that came from `self.log`
    ended_epoch: bool = False
    clock: float = 0.0  # When the step under way began, less any pauses.
    times: Times = field(default_factory=Times)

    @property
    def mesh(self) -> Mesh:
        return self.runtime.mesh

    @classmethod
    def open(
        cls, trainer: L.Trainer, task: Task, blueprint: Blueprint, mesh: Mesh, folder: RunFolder, index: Index
    ) -> "Run":
        """Take the folder, and load the weights that `resume` selects for these rows. Every rank must call this."""
        config, training = task.config, trainer.state.fn == "fit"
        try:
            if training:
                mesh.on_first(folder.claim)
            checkpoint = folder.checkpoint_to_load(mesh, training)
            device, dtype = trainer.strategy.root_device, working_dtype(trainer.precision)
            step = 0 if checkpoint is None else checkpoint.step
            per_node = trainer.num_devices
            placement = Placement.choose(config, blueprint, mesh, device, dtype, per_node, index, training, step)
            refuse_idle_hooks(trainer, placement.layout)
            read = None if checkpoint is None else checkpoint.over(blueprint.read)
            runtime = Runtime(config, blueprint, placement, read, training)
        except BaseException:
            folder.release()
            raise
        mesh.announce("Model: %s", blueprint.describe())
        for warning in blueprint.warnings:
            mesh.announce("%s", warning, level=logging.WARNING)
        mesh.announce("Kernels: %s, %s", trainer.precision, runtime.kernels)
        if not training:
            mesh.announce("Validating %s", checkpoint.folder if checkpoint else config.model.path)
        return cls(config, task, folder, runtime, checkpoint, step)

    def record_step(self, step: Step, outcome: Record) -> Record:
        now, runtime = time.perf_counter(), self.runtime
        seconds, self.clock, self.step = now - self.clock, now, step.number
        self.ended_epoch = step.ends_epoch
        self.times.tokens += step.tokens
        self.open_record = {
            "step": step.number,
            **outcome,
            "epoch": step.epoch,
            "tokens": step.tokens,
            "tokens_per_s": step.tokens / seconds,
            "seconds": seconds,
            **self.times.figures(),
            "mfu": step.flops / seconds / self.peak_flops,
            "peak_gib": runtime.peak_gib(),
            "local_params": self.local_parameters,
        }
        self.own_metrics.update(self.open_record)
        return self.open_record

    def __post_init__(self) -> None:
        runtime = self.runtime
        self.local_parameters = runtime.engine.local_parameters()
        self.peak_flops = peak_flops(runtime.device, runtime.dtype) * self.mesh.size


def task_of(module: L.LightningModule) -> Task:
    return cast(Task, module)
