"""When to save, what to keep, and the export at the end."""

import contextlib
import copy
import dataclasses
import functools
import json
import logging
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import lightning as L
from lightning.pytorch.callbacks.early_stopping import EarlyStoppingReason
from lightning.pytorch.plugins.environments import SLURMEnvironment

from qvltrain.checkpoint import store
from qvltrain.checkpoint.export import write_export
from qvltrain.checkpoint.files import discard, sync, write_atomically, writing
from qvltrain.checkpoint.host_buffer import HostBuffer, buffer_limit
from qvltrain.checkpoint.tuned import Tuned, describe_changes
from qvltrain.checkpoint.writer import CheckpointWrite, tensors_to_save
from qvltrain.config import to_dict
from qvltrain.errors import RunFault, UserError
from qvltrain.parallel.engines.engine import WEIGHT, Shard
from qvltrain.training.bad_rows import StoppedByBadRow
from qvltrain.training.callbacks.base import StepCallback, run_of
from qvltrain.training.callbacks.best import check_monitor, lower_is_better, new_best
from qvltrain.training.datamodule import DataModule
from qvltrain.training.overrides import has_user_code
from qvltrain.training.run import Record, Run, task_of
from qvltrain.training.user_state import early_stopping, state_shards, stopping_rules

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Position:
    """What a checkpoint holds beside the engine's tensors. Unlike those, it moves on in a step that trains nothing."""

    step: int
    state: dict[str, Any]
    shards: list[Shard]

    @classmethod
    def of(cls, trainer: L.Trainer, run: Run) -> "Position":
        state = copy.deepcopy(run.task.training_state())
        return cls(run.step, state, state_shards(trainer, run.updater.optimizers, run.mesh))


class Checkpointer(StepCallback):
    first_step: int | None = None  # The number of finished steps when this fit began.
    write: CheckpointWrite | None = None  # At most one is in flight.

    def setup(self, trainer: L.Trainer, module: L.LightningModule, stage: str) -> None:
        stray = next(Path(trainer.default_root_dir).glob("hpc_ckpt_*"), None) if SLURMEnvironment.detect() else None
        if stray:
            raise UserError(f"{stray}: under SLURM, Lightning would load this checkpoint of another trainer; move it")
        data = trainer.datamodule  # type: ignore[attr-defined]
        if stage == "fit" and isinstance(data, DataModule):
            check_monitor(task_of(module), data.indexes[1], has_user_code(trainer))

    def on_fit_start(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        run = run_of(module)
        self.settings, self.first_step = run.config.checkpoint, run.step
        self.root: Path = run.folder.checkpoints
        self.saved: int | None = None  # or in flight
        self.buffer, self.buffer_bytes = HostBuffer(pinned=run.runtime.device.type == "cuda"), 0.0
        self.held: Position | None = None  # from before the empty steps that are under way
        self.best: dict[str, Any] | None = None
        if resumed := run.resumed_from:
            self._take_over(resumed, run)
        run.mesh.on_first(lambda: self._name_best(self.best))

    def _take_over(self, resumed: store.Checkpoint, run: Run) -> None:
        if resumed.folder.resolve() == self.folder(resumed.step).resolve():
            self.saved, best = resumed.step, resumed.manifest["best"]
            # After a fall back, the best of that time may have been deleted for a better one.
            self.best = best if best and run.mesh.on_first(self.folder(best["step"]).exists) else None
        planned = resumed.manifest["total_steps"]
        if run.finished:
            run.mesh.announce("The run is finished, at step %d", run.step)
        elif planned != run.total_steps:
            message = "The run was planned for %d steps and now has %d; the learning rate follows the new length"
            run.mesh.announce(message, planned, run.total_steps, level=logging.WARNING)

    def folder(self, step: int) -> Path:
        return self.root / f"step-{step}"

    def hold(self, trainer: L.Trainer, run: Run) -> None:
        """An empty step is next. Until a step trains again, saves stand for this point, so that no row is lost."""
        if self.held is None and self.settings.enabled:
            self.held = Position.of(trainer, run)

    def step_to_save(self, run: Run) -> int:
        return run.step if self.held is None else self.held.step

    def on_step_end(self, trainer: L.Trainer, run: Run, record: Record) -> None:
        if run.step - 1 == self.first_step:
            run.mesh.on_first(run.folder.reopen)
            self._reserve_buffer(trainer, run)
        if self.write is not None:
            self._settle(run, wait=False)
        if "skipped" not in record:
            self.held = None
        try:
            improved = None if self.held else new_best(self.best, record, self.settings)
        except UserError:
            self.save(trainer, run)
            raise
        if improved and self.best is None and self.settings.mode == "auto" and improved["metric"] in run.user_metrics:
            kept = "lowest" if lower_is_better(self.settings) else "highest"
            message = "Keeping the %s %s, by its name; checkpoint.mode decides"
            run.mesh.announce(message, kept, improved["metric"], level=logging.WARNING)
        self.best = improved or self.best
        every = self.settings.every_n_steps
        # The end of the fit saves anyway, unless the user's hooks fail first.
        end_is_next = run.step == run.total_steps and not has_user_code(trainer)
        if (improved or (every and run.step % every == 0)) and not end_is_next:
            self.save(trainer, run, wait=self.settings.buffer_gib == 0)

    def _reserve_buffer(self, trainer: L.Trainer, run: Run) -> None:
        """Not before the first step: by now the loader's workers have their memory."""
        settings, every = self.settings, self.settings.every_n_steps
        self.buffer_bytes = buffer_limit(settings.buffer_gib, trainer.num_devices)
        periodic = every and math.ceil(run.step / every) * every < run.total_steps
        if settings.enabled and (periodic or settings.monitor):
            tensors = tensors_to_save(run.runtime.engine.shards(), settings.optimizer).values()
            self.buffer.reserve(min(self.buffer_bytes, sum(tensor.nbytes for tensor in tensors)))

    def on_exception(self, trainer: L.Trainer, module: L.LightningModule, exception: BaseException) -> None:
        if self.first_step is None:
            return
        run = run_of(module)
        # In validation, the step is not logged yet, and a checkpoint must never be ahead of the log.
        between_steps = isinstance(exception, StoppedByBadRow) and trainer.training
        if between_steps and (self.held or run.step > self.first_step) and self.settings.enabled:
            try:
                self.save(trainer, run)
                run.mesh.announce("Saved %s", self.folder(self.step_to_save(run)))
            except RunFault as fault:
                run.mesh.announce("%s", fault, level=logging.ERROR)
        write, self.write = self.write, None
        if write is not None and isinstance(exception, KeyboardInterrupt):
            write.abandon()
        elif write is not None:
            try:
                write.finish_alone()
            except Exception as error:  # It must not take the place of the one that stops the run.
                log.error("%s", error)
        self.buffer.release()

    def on_fit_end(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        run, self.held = run_of(module), None
        ended = run.times.figures()
        ending = {"step": run.step, "merge_lora": self.settings.merge_lora}
        is_exported = ending.items() <= (run.folder.finished or {}).items() and run.folder.final.exists()
        to_export = self.settings.enabled and not is_exported
        self._settle(run)
        if to_export and run.mesh.size == 1 and self.saved != run.step:
            to_export = not self._save_and_export_at_once(trainer, run)
        self.save(trainer, run)
        run.mesh.on_first(lambda: self._finish(trainer, run, ending, to_export))
        if run.step != self.first_step:
            run.mesh.announce("Time: %s", run.times.summary(ended))
        self.first_step = None
        self.buffer.release()

    def _save_and_export_at_once(self, trainer: L.Trainer, run: Run) -> bool:
        """False if one fails. The disk may have room for the checkpoint alone, so they are then tried in turn."""
        write = self._begin_write(trainer, run, limit=0)
        write.copy_in_background()
        with contextlib.suppress(RunFault):
            self._export(store.UnwrittenCheckpoint(write.folder, write.facts, write.tensors), run)
            return True
        with contextlib.suppress(RunFault):
            self._settle(run)
        return False

    def _export(self, checkpoint: store.Checkpoint, run: Run) -> None:
        tuned = Tuned.of_checkpoint(checkpoint, run.runtime.blueprint.source)
        # A folder with an export and no checkpoint could not be resumed.
        write_export(tuned, run.folder.final, self.settings.merge_lora, wait=lambda: self._settle(run))
        log.info("Exported step %d to %s", run.step, run.folder.final)

    def _finish(self, trainer: L.Trainer, run: Run, ending: dict[str, Any], to_export: bool) -> None:
        if to_export:
            self._export(store.Checkpoint(self.folder(run.step)), run)
        stopped = any(one.stopping_reason != EarlyStoppingReason.NOT_STOPPED for one in early_stopping(trainer))
        stopped_by = stopping_rules(trainer) if stopped or (run.finished and run.step < run.total_steps) else []
        run.folder.finish(ending | {"stopped_by": stopped_by})
        if best := self.best:
            log.info("The best %s, %.4g, is that of %s", best["metric"], best["value"], self.folder(best["step"]))

    def save(self, trainer: L.Trainer, run: Run, wait: bool = True) -> None:
        """Every rank must call this. Without `wait`, it returns once the state is in host memory."""
        self._settle(run)
        if self.saved == self.step_to_save(run) or not self.settings.enabled:
            return
        with run.times.saving():
            self._begin_write(trainer, run, limit=0 if wait else self.buffer_bytes).copy()
        if wait:
            self._settle(run)

    def _settle(self, run: Run, wait: bool = True) -> None:
        """Raise the error of the write in flight, if it has failed. Every rank must call this."""
        if self.write is None:
            return
        try:
            with run.times.saving():
                if wait:
                    self.write.wait()
                elif not self.write.is_whole():
                    return
        except RunFault:
            self.write = self.saved = None
            raise
        self.write = None

    def _begin_write(self, trainer: L.Trainer, run: Run, limit: float) -> CheckpointWrite:
        position = self.held or Position.of(trainer, run)
        blueprint, metrics = run.runtime.blueprint, run.folder.path / "metrics.jsonl"
        idle = sorted(set(blueprint.changed) - set(blueprint.trained))
        facts = {
            "step": position.step,
            "total_steps": run.total_steps,
            "optimizer": self.settings.optimizer,
            "state": position.state,
            "best": self.best,
            **describe_changes(blueprint),
            "identity": run.folder.identity,
            "config": to_dict(run.config),
        }
        with writing(metrics):
            run.mesh.on_first(lambda: sync(metrics) if metrics.exists() else None)
        folder, shards = self.folder(position.step), [*_shards(run, idle), *position.shards]
        prune = functools.partial(self._prune, self.best)
        self.write = CheckpointWrite(folder, shards, facts, run.mesh, self.buffer, limit, afterwards=prune)
        self.saved = position.step
        return self.write

    def _name_best(self, best: dict[str, Any] | None) -> None:
        if best is None:
            (self.root / "best.json").unlink(missing_ok=True)
        else:
            write_atomically(self.root / "best.json", json.dumps(best))

    def _prune(self, best: dict[str, Any] | None) -> None:
        """On the writer's thread, and so by the best step as of that save."""
        with writing(self.root):
            self._name_best(best)
            for step, folder in list(store.saved_steps(self.root).items())[: -self.settings.keep]:
                if best is None or step != best["step"]:
                    discard(folder)


def _shards(run: Run, idle: list[str]) -> Iterator[Shard]:
    yield from run.runtime.engine.shards()
    for name in idle if run.mesh.rank == 0 else ():
        values = run.runtime.blueprint.read(name, 0, math.prod(run.runtime.blueprint.shapes[name]))
        yield Shard(name, 0, {WEIGHT: values.float()})
