"""Callbacks that act once a step is wholly over."""

from typing import Any

import lightning as L


class StepCallback(L.Callback):
    def on_step_end(self, trainer: L.Trainer, module: Any, record: dict[str, Any]) -> None:
        """After the update and any validation. `record` is the step's line of metrics.jsonl, the same on every rank."""
