"""The step loop that all tasks share, and the hooks by which a task or a researcher shapes it."""

import contextlib
import logging
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Self

import lightning as L
import torch
from torch import Tensor

from qvltrain.checkpoint.identity import identity
from qvltrain.checkpoint.run_folder import RunFolder
from qvltrain.config import ConfigSource, load_config
from qvltrain.data.batches.steps import Step
from qvltrain.errors import RunFault, UserError
from qvltrain.models.blueprint import Blueprint
from qvltrain.models.flops import FlopCounter
from qvltrain.models.inputs import MicroBatch, Targets
from qvltrain.models.network import Head
from qvltrain.parallel.engines.engine import Engine
from qvltrain.parallel.mesh import Mesh
from qvltrain.runtime.memory import prefer_expandable_segments
from qvltrain.runtime.runtime import Runtime
from qvltrain.training.agreement import adopt_trainer, agreed_data, create_mesh
from qvltrain.training.bad_rows import BadRows
from qvltrain.training.callbacks.defaults import count_empty_step, install_callbacks
from qvltrain.training.datamodule import DataModule
from qvltrain.training.extra_losses import HiddenTerm
from qvltrain.training.lightning_internals import set_limits
from qvltrain.training.optimizers import muon
from qvltrain.training.overrides import is_users
from qvltrain.training.routers import Routers
from qvltrain.training.run import Run
from qvltrain.training.start import begin_training
from qvltrain.training.tally import Tally


class StepModule(L.LightningModule):
    """A task supplies `run_step`, and whichever other hooks it needs. Every rank calls each of them.

    Lightning's own event hooks are all free for a subclass: our bookkeeping is in callbacks.
    """

    task: str
    run: Run  # From `setup` on, as are `data` and `model`.

    def __init__(self, config: ConfigSource, overrides: Sequence[str] = ()) -> None:
        super().__init__()
        self.config = load_config(config, overrides)
        if self.config.task != self.task:
            raise UserError(f"task: {type(self).__name__} trains {self.task}, but the config says {self.config.task}")
        prefer_expandable_segments()
        self.config.write_demo()
        self.automatic_optimization = False
        self.blueprint = Blueprint(self.config.model, self.config.seed, self.config.needs.head != "none")
        self.flop_counter = FlopCounter(self.blueprint)
        self.validation_metrics: dict[str, float] = {}
        self._hidden_term: HiddenTerm | None = None
        self._routers: Routers | None = None

    # Hooks for research.

    def hidden_loss(self, hidden: Tensor, targets: Targets) -> Tensor:
        """Override this to add a term: a value for each target, from the final hidden states [targets, width].

        The values' mean over the whole step joins the loss.
        """
        raise NotImplementedError

    def extra_loss(self) -> Tensor:
        """Override this to add a term that depends on the weights of `self.model` alone, once in each step."""
        raise NotImplementedError

    def configure_optimizers(self) -> Any:
        return muon(self.model, self.config.optim) if self.config.optim.name == "muon" else self.engine.optimizer

    def training_state(self) -> dict[str, Any]:
        """What a resume needs beside tensors, as JSON values."""
        return self.run.updater.state()

    def restore_training_state(self, state: dict[str, Any]) -> None:
        self.run.updater.restore_state(state)

    # Hooks for tasks.

    def check_data(self, data: DataModule) -> None:
        """Refuse settings that do not fit the indexed data. No device is in use yet, and `check` calls this too."""

    def check_resources(self, data: DataModule) -> None:
        """Refuse what the machine that runs `check` may lack: the user's code, a rollout engine, further weights."""

    def check_monitor(self, metric: str, channels: list[str | None]) -> None:
        """Refuse a metric that validation on rows of these channels is sure not to log."""

    def plan_steps(self) -> None:
        mesh = self.mesh
        layout = mesh.data_rank, mesh.data_size, mesh.sequence_rank, mesh.sequence_size
        self.data.plan_steps(self.flop_counter, *layout, self.engine.sharded, self.runtime.placement.micro_tokens)

    def setup_task(self, training: bool) -> None:
        """Build what the task needs beside the runtime."""

    def prepare_step(self, step: Step) -> Step:
        """Work that must not be repeated when fp16 overflows and the step runs again."""
        return step

    def run_step(self, step: Step, tally: Tally) -> None:
        """Run the step's passes and tally `loss`. It also serves validation, where `backward_pass` does nothing."""
        raise NotImplementedError

    def training_batches(self, step: Step) -> Sequence[MicroBatch]:
        """Those that `run_step` will take gradients on."""
        return step.micro_batches

    def count_targets(self, step: Step) -> int:
        """In all passes on all ranks."""
        return step.labels

    def finish_step(self, step: Step) -> dict[str, float]:
        """After the update. Returns further metrics."""
        return {}

    def start_validation(self) -> None:
        pass

    def evaluate_step(self, step: Step, tally: Tally) -> None:
        self.run_step(step, tally)

    def finish_validation(self) -> dict[str, float]:
        """Metrics that are no means over rows."""
        return {}

    # What hooks use.

    @property
    def runtime(self) -> Runtime:
        return self.run.runtime

    @property
    def engine(self) -> Engine:
        return self.run.runtime.engine

    @property
    def mesh(self) -> Mesh:
        return self.run.mesh

    @property
    def step(self) -> int:
        """The number of finished steps."""
        return self.run.step if hasattr(self, "run") else 0

    @property
    def total_steps(self) -> int:
        return self.run.total_steps

    def announce(self, message: str, *arguments: object, level: int = logging.INFO) -> None:
        self.mesh.announce(message, *arguments, level=level)

    def forward_pass(self, batch: MicroBatch, head: Head) -> Any:
        """`batch` must be on the device."""
        if not torch.is_grad_enabled():
            return self.runtime.forward(batch, head)
        with contextlib.nullcontext(batch) if self._routers is None else self._routers.watching(batch) as batch:
            if self._hidden_term is not None:
                return self._hidden_term.forward(self.runtime, batch, head)
            return self.runtime.forward(batch, head)

    def backward_pass(self, share: Tensor, last: bool) -> None:
        """`share` is this pass's part of the step's objective, which is the sum of the shares on all ranks."""
        if torch.is_grad_enabled():
            share = share + self._hidden_term.take_share() if self._hidden_term else share
            if self._routers is not None:
                self._routers.before_backward(share)
            self.run.updater.backward(share, last)

    def log(self, name: str, *arguments: Any, **options: Any) -> None:  # type: ignore[override]
        """Means over an epoch weigh each step by its rows, which Lightning cannot count."""
        if not hasattr(self, "run"):
            return super().log(name, *arguments, **options)
        if name in self.run.own_metrics:
            warnings.warn(
                f"self.log: {name} is one of qvltrain's own metrics, so this value is not logged", stacklevel=2
            )
            return
        options["batch_size"] = options.get("batch_size") or self.run.batch_rows
        super().log(name, *arguments, **options)

    # Set-up.

    @property
    def trainer(self) -> L.Trainer:
        return super().trainer

    @trainer.setter
    def trainer(self, trainer: L.Trainer | None) -> None:
        """This comes before every hook, by the first of which Lightning has given a Trainer without limits its own."""
        L.LightningModule.trainer.fset(self, trainer)  # type: ignore[attr-defined]
        if trainer is not None:
            install_callbacks(trainer)
            if trainer.max_steps == -1 and trainer.max_epochs is None:
                set_limits(trainer, self.config.trainer.max_steps, self.config.trainer.max_epochs)

    def check_settings(self, data: DataModule, training: bool) -> None:
        """The checks that need no weights, and give the same answer on any machine."""
        if not len(data.indexes[1]) and (self.config.validation.generate or not training):
            key = "validation.generate" if self.config.validation.generate else "validate"
            raise UserError(f"data.val: {key} needs validation data")
        self.check_data(data)

    def preflight(self, data: DataModule, training: bool) -> RunFolder:
        """Every check that needs no device."""
        self.check_settings(data, training)
        self.blueprint.check()
        self.check_resources(data)
        folder = RunFolder(self.config, identity(self.config, self.blueprint, data.indexes[0]))
        if training:
            folder.check()
        return folder

    def setup(self, stage: str) -> None:
        trainer, training = self.trainer, stage == "fit"
        self.data = agreed_data(trainer, self.config, stage)
        if not training and hasattr(self, "run"):
            self.plan_steps()
            return
        adopt_trainer(trainer, self.config)
        mesh = create_mesh(trainer, self.config, self.blueprint)
        folder = self.preflight(self.data, training)
        self.run = run = Run.open(trainer, self, self.blueprint, mesh, folder, self.data.rows_for(training))
        self.model = run.runtime.model
        self.plan_steps()
        self.bad_rows = BadRows(
            self.config.data.on_bad_row, mesh, run.folder.path / "skipped.jsonl" if training else None
        )
        self.bad_rows.report(row for index in self.data.indexes for row in index.skipped)
        self.setup_task(training)
        if training:
            begin_training(trainer, run, self.data)
            if run.resumed_from is not None:
                self.restore_training_state(run.resumed_from.manifest["state"])

    def teardown(self, stage: str) -> None:
        self.run.folder.release()

    # The loop.

    def training_step(self, step: Step, batch_idx: int) -> dict[str, Tensor]:
        trainer, run = self.trainer, self.run
        if step.number != run.step + 1:
            raise RunFault(f"step {step.number} follows step {run.step}; a Trainer may not skip or repeat batches")
        step, skipped_rows = self.bad_rows.settle(step, self.data.train_steps)
        if skipped_rows and not len(step.rows):
            count_empty_step(trainer, run, f"step {step.number} lost all its rows, such as {skipped_rows[0]}")
        step = self.prepare_step(step)
        optimizers = self.optimizers()
        first: Any = optimizers[0] if isinstance(optimizers, list) else optimizers
        outcome = first.step(closure=lambda: run.updater.update(step, self._run_passes)) | self.finish_step(step)
        record = run.record_step(step, outcome | ({"skipped_rows": len(skipped_rows)} if skipped_rows else {}))
        metrics = {key: torch.tensor(value, dtype=torch.float64) for key, value in record.items()}
        trainer.callback_metrics.update(metrics)
        trainer.should_stop |= run.step >= run.total_steps
        return {"loss": metrics["loss"]}

    def _run_passes(self, step: Step, tally: Tally) -> None:
        if is_users(self, "hidden_loss"):
            self._hidden_term = HiddenTerm(self.hidden_loss, self.count_targets(step), tally)
        if self.blueprint.architecture.text.mixture is not None:
            self._routers = Routers(self.runtime)
            if self.config.model.router_loss:
                self._routers.survey(self.training_batches(step))
        self.run_step(step, tally)
        if self._routers is not None:
            for name, value in self._routers.metrics().items():
                tally.add(name, value, 1)

    def validation_step(self, step: Step, batch_idx: int) -> None:
        assert self.data.val_steps is not None
        # Inference tensors would outlive validation in caches and sharded parameters.
        with torch.inference_mode(False), torch.no_grad():
            self.evaluate_step(self.bad_rows.settle(step, self.data.val_steps)[0], self.run.validation_tally)

    # What Lightning offers and the engine cannot allow.

    def manual_backward(self, *arguments: Any, **options: Any) -> None:
        raise UserError("manual_backward: the step loop runs backward itself; add a term in extra_loss or hidden_loss")

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        raise UserError("Trainer.save_checkpoint writes no run that can resume; set the config's checkpoint section")

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # The engine places and casts the weights; Lightning's moves would tear them from its buffers.
        return self
