"""The best step so far, by `checkpoint.monitor`."""

import contextlib
import re
from pathlib import Path
from typing import Any

from qvltrain.checkpoint.store import DamagedCheckpoint, read_manifest, saved_steps
from qvltrain.config import Config
from qvltrain.config.schema import CheckpointConfig
from qvltrain.data.batches.index import Index
from qvltrain.errors import UserError, suggestion
from qvltrain.training.run import Task

# Of a metric's name, what stands between val/ and any channel, width or reward.
LOWER_IS_BETTER = re.compile(r"(.*_)?loss.*|cer|divergence")
HIGHER_IS_BETTER = re.compile(
    r"reward.*|exact_match|accuracy|anls|iou|format|repetition|length|spearman|pearson|(recall|ndcg|mrr)(@\d+)?"
)


def check_monitor(task: Task, validation: Index, has_user_code: bool) -> None:
    """Before the model loads, refuse a metric that is sure not to be logged."""
    settings = task.config.checkpoint
    if (metric := settings.monitor) is None:
        return
    if not (len(validation) or has_user_code):
        raise UserError("data.val: checkpoint.monitor needs validation data")
    if not settings.enabled:
        raise UserError("checkpoint.monitor: no checkpoint is kept, as checkpoint.enabled is false")
    if not metric.startswith("val/"):
        raise UserError(f"checkpoint.monitor: expected a validation metric. Did you mean val/{metric}?")
    # The user's code may log more; its metrics are checked at the first validation.
    if not has_user_code:
        task.check_monitor(metric, validation.channels)
    if settings.mode == "auto" and not (_has_known_direction(task.config, metric) or _began_unasked(task.config)):
        raise UserError(f"checkpoint.mode: it is not known whether more of {metric} is better; set it to min or max")


def _has_known_direction(config: Config, metric: str) -> bool:
    """A function of the user's may bear any name."""
    name = metric.split("/")[1]
    is_users = any(function.endswith(f":{name}") for function in config.validation.metrics)
    return not is_users and any(names.fullmatch(name) for names in (LOWER_IS_BETTER, HIGHER_IS_BETTER))


def _began_unasked(config: Config) -> bool:
    """Release 0.1.0 did not ask, and a run that it began keeps the direction that it had."""
    own = saved_steps(Path(config.output_dir).expanduser() / "checkpoints").values()
    for folder in (*own, Path(config.resume).expanduser()):
        with contextlib.suppress(DamagedCheckpoint):
            began = read_manifest(folder)["config"]["checkpoint"]
            if (began["monitor"], began["mode"]) == (config.checkpoint.monitor, "auto"):
                return True
    return False


def require_logged(metric: str, logged: list[str]) -> None:
    if metric not in logged:
        hint = suggestion(metric, logged) or f" It logs {', '.join(logged)}."
        raise UserError(f"checkpoint.monitor: validation logs no {metric}.{hint}")


def lower_is_better(settings: CheckpointConfig) -> bool:
    if settings.mode != "auto":
        return settings.mode == "min"
    name = str(settings.monitor).split("/")[1]
    return "loss" in name or bool(LOWER_IS_BETTER.fullmatch(name))


def new_best(best: dict[str, Any] | None, record: dict[str, Any], settings: CheckpointConfig) -> dict[str, Any] | None:
    """This step's metric, if it beats `best`."""
    metric, validated = settings.monitor, [key for key in record if key.startswith("val/")]
    if metric is None or not validated:
        return None
    if metric not in validated and best is not None and best["metric"] == metric:
        return None  # It is logged more rarely than the others.
    require_logged(metric, validated)
    lower = lower_is_better(settings)
    value, before = record[metric], best["value"] if best and best["metric"] == metric else None
    if value is None or (before is not None and (value >= before if lower else value <= before)):
        return None
    return {"step": record["step"], "metric": metric, "value": value}
