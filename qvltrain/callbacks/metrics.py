"""metrics.jsonl, the Trainer's loggers and the loss plot."""

import json
from pathlib import Path
from typing import Any

import lightning as L

from qvltrain.callbacks.base import StepCallback
from qvltrain.checkpoint.store import write_atomically


def read_records(path: Path, last_step: float = float("inf")) -> list[dict[str, Any]]:
    """The whole lines of a JSONL log, up to a step. A kill may have cut the last line short."""
    lines = path.read_text(encoding="utf-8").split("\n")[:-1] if path.exists() else []
    return [record for record in map(json.loads, lines) if record["step"] <= last_step]


def rewind(path: Path, last_step: int) -> None:
    """Drop the lines of steps that will run again."""
    if path.exists():
        write_atomically(path, "".join(json.dumps(record) + "\n" for record in read_records(path, last_step)))


class MetricsLog(StepCallback):
    def on_fit_start(self, trainer: L.Trainer, module: Any) -> None:
        self.path = module.run_folder.path / "metrics.jsonl"
        module.mesh.on_first(lambda: rewind(self.path, module.step))

    def on_step_end(self, trainer: L.Trainer, module: Any, record: dict[str, Any]) -> None:
        notable = module.step == module.total_steps or any(key.startswith(("val/", "skipped")) for key in record)
        if not trainer.is_global_zero or (module.step % trainer.log_every_n_steps and not notable):  # type: ignore[attr-defined]
            return
        with open(self.path, "a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")
        for logger in trainer.loggers:
            logger.log_metrics({key: value for key, value in record.items() if value is not None}, module.step)

    def on_fit_end(self, trainer: L.Trainer, module: Any) -> None:
        if trainer.is_global_zero and (records := read_records(self.path)):
            plot_losses(records, self.path.with_name("loss.png"))


def plot_losses(records: list[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 5), layout="constrained")
    axes = figure.subplots()
    names = sorted({key.removeprefix("val/") for record in records for key in record})
    losses = [name for name in names if name == "loss" or name.startswith("loss/")]
    for number, name in enumerate(losses):
        colour = "black" if name == "loss" else f"C{(number - 1) % 10}"
        for key, style in ((name, "-"), (f"val/{name}", "o--")):
            points = [(record["step"], record[key]) for record in records if record.get(key) is not None]
            if points:
                # A channel's name is text, not a formula.
                axes.plot(*zip(*points), style, color=colour, linewidth=1, label=key.replace("$", r"\$"))
    axes.set(xlabel="step", ylabel="loss")
    axes.grid(alpha=0.3)
    if axes.lines:
        figure.legend(loc="outside right upper", fontsize="small")
    figure.savefig(path, dpi=110)
