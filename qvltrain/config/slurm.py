"""The `slurm` section."""

from dataclasses import dataclass


@dataclass
class SlurmConfig:
    partition: str | None = None
