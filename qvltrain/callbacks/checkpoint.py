"""When to save, what to keep, and the export at the end."""

import dataclasses
import json
import logging
from pathlib import Path
from typing import Any

import lightning as L

from qvltrain.callbacks.base import StepCallback
from qvltrain.checkpoint import store
from qvltrain.checkpoint.export import write_export
from qvltrain.config import to_yaml
from qvltrain.errors import UserError, suggestion
from qvltrain.model.architecture import read_json

log = logging.getLogger(__name__)


class Checkpointer(StepCallback):
    def on_fit_start(self, trainer: L.Trainer, module: Any) -> None:
        self.settings = module.config.checkpoint
        self.root: Path = module.run_folder.checkpoints
        resumed = module.resumed_from
        self.saved = module.step if resumed and resumed.folder.parent.resolve() == self.root.resolve() else None
        self.best: dict[str, Any] | None = resumed.manifest["best"] if resumed and self.saved is not None else None

    def on_step_end(self, trainer: L.Trainer, module: Any, record: dict[str, Any]) -> None:
        every = self.settings.every_n_steps
        if self._improves(record) or (every and module.step % every == 0):
            self.save(module)

    def on_fit_end(self, trainer: L.Trainer, module: Any) -> None:
        self.save(module)
        final, source = module.run_folder.final, module.blueprint.source

        def export() -> None:
            write_export(store.Checkpoint(self.root / f"step-{module.step}"), source, final, self.settings.merge_lora)
            log.info("Exported step %d to %s", module.step, final)

        module.mesh.on_first(export)

    def save(self, module: Any) -> None:
        """Every rank must call this."""
        if self.saved == module.step:
            return
        blueprint = module.blueprint
        source = blueprint.source
        facts = {
            "step": module.step,
            "state": module.training_state(),
            "best": self.best,
            "source": str(source.folder) if Path(source.name).expanduser().is_dir() else source.name,
            "lora": blueprint.adapter and dataclasses.asdict(blueprint.adapter.settings),
            "shapes": {name: blueprint.shapes[name] for name in blueprint.trained},
            "identity": module.run_folder.identity,
            "config": to_yaml(module.config),
        }
        store.save(
            self.root / f"step-{module.step}", module.engine.shards(), facts, module.mesh, self.settings.optimizer
        )
        self.saved = module.step
        module.mesh.on_first(lambda: self._prune(module.step))

    def _improves(self, record: dict[str, Any]) -> bool:
        metric = self.settings.monitor
        validated = [key for key in record if key.startswith("val/")]
        if metric is None or not validated:
            return False
        if metric not in validated:
            raise UserError(f"checkpoint.monitor: validation logs no {metric}.{suggestion(metric, validated)}")
        lower = self.settings.mode == "min" or (self.settings.mode == "auto" and "loss" in metric)
        value = record[metric]
        best = self.best["value"] if self.best and self.best["metric"] == metric else None
        if value is None or (best is not None and (value >= best if lower else value <= best)):
            return False
        self.best = {"step": record["step"], "metric": metric, "value": value}
        return True

    def _prune(self, newest: int) -> None:
        if self.best is not None:
            store.write_atomically(self.root / "best.json", json.dumps(self.best))
        best = read_json(self.root / "best.json")["step"] if (self.root / "best.json").exists() else None
        older = [(step, folder) for step, folder in store.saved_steps(self.root).items() if step <= newest]
        for step, folder in older[: -self.settings.keep]:
            if step != best:
                store.discard(folder)
