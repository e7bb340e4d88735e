"""The `slurm` section."""

import re
from dataclasses import dataclass

from qvltrain.config.fields import option
from qvltrain.errors import UserError

TIME = re.compile(r"(\d+-)?\d+(:\d+){0,2}|infinite|unlimited", re.IGNORECASE)
# sbatch options that follow from a key, and so may not stand in `options`.
DERIVED_OPTIONS = {
    "partition": "slurm.partition",
    "account": "slurm.account",
    "time": "slurm.time",
    "cpus-per-task": "slurm.cpus_per_task",
    "signal": "slurm.warning_seconds",
    "requeue": "slurm.requeue",
    "no-requeue": "slurm.requeue",
    "nodes": "trainer.num_nodes",
    "ntasks": "trainer.devices",
    "ntasks-per-node": "trainer.devices",
}


@dataclass
class SlurmConfig:
    partition: str | None = None
    account: str | None = None
    time: str | None = None
    cpus_per_task: int | None = option(None, at_least=1)
    warning_seconds: int = option(300, at_least=0, at_most=65535)
    requeue: bool = True
    setup: str | None = option(None, text=True)
    options: dict[str, str | bool] = option({})

    def __post_init__(self) -> None:
        if self.time is not None and not TIME.fullmatch(self.time):
            raise UserError(f"slurm.time: expected minutes, hours:minutes:seconds or days-hours, got {self.time!r}")
        for name in self.options:
            if not re.fullmatch(r"[a-z][a-z-]+", name):
                raise UserError(f"slurm.options: expected a long sbatch option without its dashes, got {name!r}")
            if name in DERIVED_OPTIONS:
                raise UserError(f"slurm.options.{name}: set {DERIVED_OPTIONS[name]} instead")
