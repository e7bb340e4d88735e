"""The whole config. docs/configuration.md describes its keys, or names the page that does."""

import pkgutil
import re
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Literal, get_args

from qvltrain.config.data import DataConfig
from qvltrain.config.fields import Section, option
from qvltrain.config.parallel import ParallelConfig
from qvltrain.config.predict import PredictConfig
from qvltrain.config.slurm import SlurmConfig
from qvltrain.config.tasks import TASKS, Generation, Needs, TaskSpec, task_spec
from qvltrain.errors import UserError

Part = Literal["vision", "aligner", "language"]
PARTS = get_args(Part)


def _check_regex(regex: str | None, key: str) -> None:
    try:
        re.compile(regex or "")
    except (re.error, OverflowError, RecursionError) as error:
        raise UserError(f"{key}: not a regular expression: {error}") from None


@dataclass
class LoraConfig:
    rank: int = option(16, at_least=1)
    alpha: float = option(32.0, above=0)
    dropout: float = option(0.0, at_least=0, below=1)
    targets: list[str] = option([])
    target_regex: str | None = option(None, text=True)
    rank_pattern: dict[str, int] = option({}, at_least=1)
    alpha_pattern: dict[str, float] = option({}, above=0)
    use_rslora: bool = False
    use_dora: bool = False

    def __post_init__(self) -> None:
        _check_regex(self.target_regex, "model.lora.target_regex")
        if self.targets and self.target_regex is not None:
            raise UserError("model.lora.target_regex: set it or model.lora.targets, not both")


@dataclass
class ModelConfig:
    path: str = option("", free=True)  # A run is tied to the model's content, which may move.
    freeze: list[Part] = option(["vision", "aligner"])
    lora: LoraConfig | None = None
    adapter: str | None = None
    recompute: Literal["auto", "none", "cheap", "mlp", "full", "tiled", "offload"] = option("auto", free=True)
    compile: bool | Literal["auto"] = option("auto", free=True)
    attention: Literal["auto", "flash_attn", "triton", "varlen", "sdpa"] = option("auto", free=True)
    fp8: bool = option(False, free=True)
    cuda_graphs: bool | Literal["auto"] = option("auto", free=True)
    quantize: Literal["nf4"] | None = None
    router_loss: float = option(0.0, at_least=0)
    full: list[str] = option([])
    new_tokens: list[str] = option([], text=True)
    freeze_parameters: list[str] = option([])
    freeze_parameters_regex: str | None = option(None, text=True)
    trainable_parameters: list[str] = option([])
    trainable_parameters_regex: str | None = option(None, text=True)

    def __post_init__(self) -> None:
        for key in ("freeze_parameters_regex", "trainable_parameters_regex"):
            _check_regex(getattr(self, key), f"model.{key}")
        if not all(map(str.strip, self.new_tokens)) or len(set(self.new_tokens)) < len(self.new_tokens):
            raise UserError("model.new_tokens: each must be more than white space, and stand there once")

    @property
    def adapted(self) -> bool:
        return self.lora is not None or self.adapter is not None


@dataclass
class BatchConfig:
    rows: int | None = option(64, at_least=1)
    tokens: int | None = option(None, at_least=1)
    micro_tokens: int | Literal["auto"] = option("auto", at_least=1, free=True)

    def __post_init__(self) -> None:
        if self.tokens is not None:
            self.rows = None
        elif self.rows is None:
            raise UserError("batch.rows: set it, or batch.tokens")


@dataclass
class OptimConfig:
    name: Literal["adamw", "sgd", "muon"] = "adamw"
    lr: float = option(1e-5, at_least=0)
    vision_lr: float | None = option(None, at_least=0)
    aligner_lr: float | None = option(None, at_least=0)
    weight_decay: float = option(0.1, at_least=0)
    betas: list[float] = option([0.9, 0.95], at_least=0, below=1)
    eps: float = option(1e-8, above=0)
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    warmup_ratio: float = option(0.0, at_least=0, at_most=1)
    warmup_steps: int = option(0, at_least=0)
    min_lr_ratio: float = option(0.0, at_least=0, at_most=1)
    clip: float | None = option(1.0, at_least=0)
    max_skipped_steps: int = option(10, at_least=1, free=True)
    lorap_lr_ratio: float | None = option(None, above=0)

    def __post_init__(self) -> None:
        if len(self.betas) != 2:
            raise UserError(f"optim.betas: expected two numbers, got {self.betas}")
        if self.warmup_ratio and self.warmup_steps:
            raise UserError("optim.warmup_steps: set it or optim.warmup_ratio, not both")


class Derived(int):
    """A default that follows from other keys, and so is worked out again when they change."""


@dataclass
class TrainerConfig:
    max_steps: int = option(-1, at_least=-1)
    max_epochs: int | None = option(None, at_least=-1)
    accelerator: Literal["auto", "cpu", "gpu", "cuda"] = "auto"
    devices: int | list[int] | Literal["auto"] = option("auto", at_least=-1)
    num_nodes: int = option(1, at_least=1)
    precision: Literal["auto", "32-true", "32", "bf16-mixed", "bf16-true", "bf16", "16-mixed", "16-true", "16"] = "auto"
    log_every_n_steps: int = option(1, at_least=1)
    val_check_interval: int | None = option(None, at_least=1)
    logger: list[Literal["tensorboard", "csv", "wandb", "mlflow", "comet"]] = option([])
    enable_progress_bar: bool = True

    def __post_init__(self) -> None:
        if self.max_epochs is None:
            # One epoch by default; but, as in Lightning and ms-swift, a step limit alone is not cut short by it.
            self.max_epochs = Derived(1 if self.max_steps == -1 else -1)
        if self.max_steps == self.max_epochs == -1:
            raise UserError("trainer.max_steps: the schedule needs an end; set it or trainer.max_epochs")
        if self.devices in (0, []):
            raise UserError(f"trainer.devices: expected at least one device, got {self.devices}")


@dataclass
class CheckpointConfig:
    every_n_steps: int = option(500, at_least=0)
    keep: int = option(2, at_least=1)
    enabled: bool = True
    optimizer: bool = True
    monitor: str | None = None
    mode: Literal["auto", "min", "max"] = "auto"
    merge_lora: bool = False
    buffer_gib: float | Literal["auto"] = option("auto", at_least=0)


@dataclass
class ValidationConfig:
    generate: bool = False
    max_new_tokens: int = option(256, at_least=1)
    metrics: list[str] = option(["exact_match"])


def _with_tasks(config: type[Section]) -> type[Section]:
    """Make the tasks' names the choices of `task`, and give each task a section."""
    config.__annotations__["task"] = Literal[tuple(TASKS)]
    for task in TASKS:
        section = config.__annotations__[task] = task_spec(task).section
        setattr(config, task, option(section()))
    return config


@dataclass
@_with_tasks
class Config:
    """A whole run. `load_config` makes a checked one from YAML, a dict or one of these."""

    task: str = "sft"
    output_dir: str = option("runs/demo", free=True)
    seed: int = option(42, at_least=0, below=2**32)
    resume: str = option("auto", free=True)
    demo_dir: str | None = option(None, free=True)
    model: ModelConfig = option(ModelConfig())
    data: DataConfig = option(DataConfig())
    batch: BatchConfig = option(BatchConfig())
    optim: OptimConfig = option(OptimConfig())
    parallel: ParallelConfig = option(ParallelConfig(), free=True)
    trainer: TrainerConfig = option(TrainerConfig(), free=True)
    checkpoint: CheckpointConfig = option(CheckpointConfig(), free=True)
    validation: ValidationConfig = option(ValidationConfig(), free=True)
    slurm: SlurmConfig = option(SlurmConfig(), free=True)
    # By keyword, so that the tasks' sections, which follow, keep their places among the arguments.
    predict: PredictConfig = option(PredictConfig(), free=True, kw_only=True)

    @property
    def spec(self) -> TaskSpec:
        return task_spec(self.task)

    @property
    def settings(self) -> Any:
        """The section of this run's task."""
        return getattr(self, self.task)

    @property
    def needs(self) -> Needs:
        return self.spec.needs(self.settings)

    @property
    def generation(self) -> Generation:
        """For code that serves only tasks which sample."""
        generation = self.needs.generation
        assert generation is not None, f"task {self.task} samples nothing"
        return generation

    def write_demo(self) -> None:
        """The demo is named, not imported: only a config with `demo_dir` depends on it."""
        if self.demo_dir is not None:
            pkgutil.resolve_name("qvltrain.demo:write_demo")(self.demo_dir)

    def idle_keys(self) -> list[str]:
        """Shared keys that are set to no effect. They are not refused, as one override can leave them so."""
        optim, model = self.optim, self.model
        thawed = model.full or model.trainable_parameters or model.trainable_parameters_regex
        frozen = [] if thawed else model.freeze
        only_predict = not self.validation.generate, "except on predict, as validation.generate is false"
        conditions = {
            "data.loss_scale": ("data.loss_scale" not in self.spec.optional_keys, f"as task is {self.task}"),
            "optim.vision_lr": ("vision" in frozen, "as model.freeze holds vision"),
            "optim.aligner_lr": ("aligner" in frozen, "as model.freeze holds aligner"),
            "optim.lorap_lr_ratio": (not model.adapted, "as there is no model.lora"),
            "optim.betas": (optim.name == "sgd", "as optim.name is sgd"),
            "optim.eps": (optim.name == "sgd", "as optim.name is sgd"),
            "optim.min_lr_ratio": (optim.schedule == "constant", "as optim.schedule is constant"),
            "trainer.val_check_interval": (not (self.data.val or self.data.val_ratio), "as there is no data.val"),
            "checkpoint.mode": (self.checkpoint.monitor is None, "as there is no checkpoint.monitor"),
            "validation.max_new_tokens": only_predict,
            "validation.metrics": only_predict,
        }
        return [
            f"{key} has no effect, {reason}"
            for key, (idle, reason) in conditions.items()
            if idle and attrgetter(key)(self) != attrgetter(key)(Config())
        ]
