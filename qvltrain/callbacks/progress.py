"""A progress bar in a terminal, and plain lines in a log file."""

import time
from datetime import timedelta
from typing import Any

import lightning as L
from lightning.pytorch.callbacks import ProgressBar
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from qvltrain.callbacks.base import StepCallback

SECONDS_BETWEEN_LINES = 5


class RunProgress(ProgressBar, StepCallback):
    bar: Progress | None = None
    enabled = True

    def enable(self) -> None:
        self.enabled = True

    def disable(self) -> None:
        self.enabled = False

    def on_train_start(self, trainer: L.Trainer, module: Any) -> None:
        self.console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        self.first: tuple[int, float] | None = None
        self.last_line = float("-inf")
        if self.enabled and self.console.is_terminal:
            columns = MofNCompleteColumn(), BarColumn(), TextColumn("{task.description}", markup=False)
            self.bar = Progress(*columns, console=self.console, auto_refresh=False)
            self.task = self.bar.add_task("", total=module.total_steps, completed=module.step)
            self.bar.start()

    def on_step_end(self, trainer: L.Trainer, module: Any, record: dict[str, Any]) -> None:
        if not self.enabled:
            return
        now, status = time.monotonic(), self._status(record, module.total_steps)
        if self.bar is not None:
            self.bar.update(self.task, completed=module.step, description=status, refresh=True)
        elif now - self.last_line >= SECONDS_BETWEEN_LINES or module.step == module.total_steps:
            self.console.print(f"step {module.step}/{module.total_steps}  {status}")
            self.last_line = now
        if validation := [
            f"{key} {value:.4g}" for key, value in record.items() if key[:4] == "val/" and value is not None
        ]:
            self.console.print(f"step {module.step}  {'  '.join(validation)}")

    def on_train_end(self, trainer: L.Trainer, module: Any) -> None:
        if self.bar is not None:
            self.bar.stop()
            self.bar = None

    def on_exception(self, trainer: L.Trainer, module: Any, exception: BaseException) -> None:
        self.on_train_end(trainer, module)

    def _status(self, record: dict[str, Any], total_steps: int) -> str:
        parts = [f"{key} {record[key]:.4f}" for key in ("loss", "reward") if record.get(key) is not None]
        parts += [
            f"{record['tokens_per_s']:,.0f} tokens/s",
            f"MFU {record['mfu']:.0%}",
            f"{record['peak_gib']:.1f} GiB",
        ]
        # The first step compiles, so the estimate starts after it.
        self.first = self.first or (record["step"], time.monotonic())
        if steps := record["step"] - self.first[0]:
            seconds = (time.monotonic() - self.first[1]) / steps * (total_steps - record["step"])
            parts.append(f"{timedelta(seconds=round(seconds))} left")
        return "  ".join(parts)
