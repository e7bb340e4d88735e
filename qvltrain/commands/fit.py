"""From a config to a Lightning Trainer, and through a run."""

import contextlib
import logging
import pkgutil
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import lightning as L
import torch
from lightning.fabric.plugins.environments import LightningEnvironment

from qvltrain.checkpoint.run_folder import RunFolder
from qvltrain.config import Config, ConfigSource, load_config
from qvltrain.errors import OutOfMemory
from qvltrain.runtime.advice import Advisor
from qvltrain.runtime.devices import local_devices
from qvltrain.runtime.job import Job
from qvltrain.runtime.memory import card_bytes
from qvltrain.runtime.precision import resolve_precision, working_dtype
from qvltrain.runtime.timing import Cluster
from qvltrain.training.callbacks.metrics import read_records
from qvltrain.training.datamodule import DataModule
from qvltrain.training.launchers import check_slurm_tasks, follow_torchrun
from qvltrain.training.loggers import create_logger
from qvltrain.training.module import StepModule
from qvltrain.training.strategy import strategy_for

# Advice that does not apply: the step loop shards the data, sizes the loaders and counts the steps itself.
MOOT_WARNINGS = (
    ".*does not have many workers.*",
    ".*Total length of `list` across ranks is zero.*",
    ".*It is recommended to use `self.log.*",
    ".*GPU available but not used.*",
    ".*The `srun` command is available.*",
    r".*isinstance\(treespec, LeafSpec\).*",
)


@dataclass(frozen=True)
class Result:
    output_dir: Path
    steps: int
    metrics: dict[str, Any]  # the last line of metrics.jsonl
    final: Path | None  # the export; None where checkpoints are off


def fit(
    config: ConfigSource,
    overrides: Sequence[str] = (),
    *,
    module: type[StepModule] | None = None,
    callbacks: Sequence[L.Callback] = (),
) -> Result:
    """Train, or go on training. `module` is a subclass of the task's module to use in its place."""
    with _prepared(load_config(config, overrides), module, callbacks, training=True) as (trainer, task, data):
        trainer.fit(task, datamodule=data)
    folder = Path(task.config.output_dir).expanduser()
    last = (read_records(folder / "metrics.jsonl") or [{"step": 0}])[-1]
    return Result(folder, last["step"], last, folder / "final" if task.config.checkpoint.enabled else None)


def validate(
    config: ConfigSource, overrides: Sequence[str] = (), *, module: type[StepModule] | None = None
) -> dict[str, float]:
    """The `val/` metrics of the checkpoint that `resume` selects, or else of `model.path`."""
    with _prepared(load_config(config, overrides), module, (), training=False) as (trainer, task, data):
        trainer.validate(task, datamodule=data, verbose=False)
    # Where the ranks were spawned, this process has only what Lightning sent back.
    return task.validation_metrics or {name: float(value) for name, value in trainer.callback_metrics.items()}


@contextlib.contextmanager
def _prepared(
    config: Config, module: type[StepModule] | None, callbacks: Sequence[L.Callback], training: bool
) -> Iterator[tuple[L.Trainer, StepModule, DataModule]]:
    show_log()
    check_slurm_tasks()
    follow_torchrun(config.trainer)
    task = (module or pkgutil.resolve_name(config.spec.module))(config)
    data = DataModule(config)
    folder = task.preflight(data, training)
    try:
        with warnings.catch_warnings():
            for message in MOOT_WARNINGS:
                warnings.filterwarnings("ignore", message)
            trainer = _build_trainer(config, task, folder, callbacks, training)
            yield trainer, task, data
    except torch.OutOfMemoryError as error:
        advice = _advisor(trainer, task, data, training).after_running_out()
        raise OutOfMemory(f"{'. '.join(str(error).split('. ')[:2])}. {advice}") from None
    finally:
        if hasattr(task, "run"):
            task.run.folder.release()


def _advisor(trainer: L.Trainer, task: StepModule, data: DataModule, training: bool) -> Advisor:
    """It runs no collective, as the other ranks may not have failed."""
    job, per_node = Job.of(task.config, data.rows_for(training), training), trainer.num_devices
    cluster = Cluster(trainer.world_size, per_node, card_bytes(trainer.strategy.root_device, per_node))
    return Advisor(task.config, task.blueprint, job, cluster, working_dtype(trainer.precision).itemsize)


def show_log() -> None:
    """Send our messages to the terminal, unless the program has set up logging itself."""
    log = logging.getLogger("qvltrain")
    if log.level == logging.NOTSET:
        log.setLevel(logging.INFO)
    if not log.hasHandlers():
        log.addHandler(logging.StreamHandler())
        log.propagate = False
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)


def _build_trainer(
    config: Config, task: StepModule, folder: RunFolder, callbacks: Sequence[L.Callback], training: bool
) -> L.Trainer:
    settings = config.trainer
    on_gpu = local_devices(settings)[0].type == "cuda"
    precision = resolve_precision(settings.precision, on_gpu)
    strategy = strategy_for(config, task.blueprint)
    return L.Trainer(
        accelerator="cuda" if on_gpu else "cpu",
        devices=settings.devices if on_gpu or settings.devices != -1 else 1,
        num_nodes=settings.num_nodes,
        strategy=strategy,
        # One process needs no cluster, and Lightning's search for one starts MPI where that is installed.
        plugins=LightningEnvironment() if strategy == "auto" else None,
        precision=precision,  # type: ignore[arg-type]
        max_steps=settings.max_steps,
        max_epochs=settings.max_epochs,
        val_check_interval=settings.val_check_interval,
        check_val_every_n_epoch=None if settings.val_check_interval else 1,
        log_every_n_steps=settings.log_every_n_steps,
        logger=[create_logger(name, folder) for name in settings.logger] if training and settings.logger else False,
        callbacks=list(callbacks),
        enable_progress_bar=settings.enable_progress_bar,
        default_root_dir=config.output_dir,
        enable_checkpointing=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
        use_distributed_sampler=False,
        inference_mode=False,
    )
