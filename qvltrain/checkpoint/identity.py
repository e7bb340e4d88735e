"""What makes a run this run: the settings that shape its result, its starting weights and its rows."""

import functools
import json
from collections.abc import Mapping
from typing import Any

from qvltrain.config import Config, to_dict
from qvltrain.config.data import RELEASED_TEMPLATE
from qvltrain.config.fields import build, walk
from qvltrain.config.schema import LoraConfig, ModelConfig
from qvltrain.config.started import started_by_release
from qvltrain.config.tasks import TASKS, task_spec
from qvltrain.data.batches.index import Index
from qvltrain.models.blueprint import Blueprint

# They shape training, but neither the model's parameters nor what it computes from them.
TRAINING_KEYS = ("model.router_loss", "model.lora.dropout")
# How the keys begin that select which weights train.
SELECTING_PREFIXES = ("model.freeze", "model.trainable_parameters", "model.full")


def identity(config: Config, blueprint: Blueprint, train: Index) -> dict[str, Any]:
    settings = _settings(config)
    if started_by_release(config):
        # The gap is how its next resume knows it.
        del settings["data.template"]
    weights = {"model": blueprint.source.fingerprint, "adapter": blueprint.adapter_fingerprint}
    return {"settings": settings, **weights, "data": train.fingerprints()}


def _settings(config: Config) -> dict[str, Any]:
    values = json.loads(json.dumps(to_dict(config)))
    keys = dict(walk(Config))
    free = [key for key, field in keys.items() if field.metadata.get("free")]
    free += [task for task in TASKS if task != config.task]
    prefixes = tuple(f"{key}." for key in free)
    sections = {key.rpartition(".")[0] for key in keys}
    return {
        key: functools.reduce(lambda section, name: section and section[name], key.split("."), values)
        for key in keys
        if key not in sections and not f"{key}.".startswith(prefixes)
    }


def model_difference(old: dict[str, Any], new: dict[str, Any]) -> str | None:
    """The first change that keeps the old run's weights from fitting the new run's model."""
    settings = new["settings"]
    # The selection also places new adapters and new tokens' rows, and says what a reference shares with the policy.
    structural = (
        settings["model.lora.rank"] or settings["model.new_tokens"] or f"{settings['task']}.reference" in settings
    )
    ignored = TRAINING_KEYS + SELECTING_PREFIXES * (not structural)
    return _changed_setting(old, new, "model.", ignored) or (
        "model.path holds other weights" if old["model"] != new["model"] else None
    )


def difference(old: dict[str, Any], new: dict[str, Any]) -> str | None:
    """The first change between two identities."""
    if change := _changed_setting(old, new) or model_difference(old, new):
        return change
    # A reference and frozen parts are read from it at every start. Release 0.1.0 did not note it.
    if old.get("adapter") not in (None, new["adapter"]):
        return "model.adapter holds other weights"
    if len(old["data"]) != len(new["data"]):
        return f"data.train changed: it had {len(old['data'])} files and now has {len(new['data'])}"
    for before, now in zip(old["data"], new["data"]):
        if before["rows"] != now["rows"]:
            return f"data.train changed: {now['file']} gives {now['rows']} rows, where it gave {before['rows']}"
        if before["digest"] != now["digest"]:
            return f"data.train changed: {now['file']} differs in its text, its order or the size of a picture"
    return None


def _changed_setting(
    old: dict[str, Any], new: dict[str, Any], prefix: str = "", ignored: tuple[str, ...] = ()
) -> str | None:
    released = {"data.template": RELEASED_TEMPLATE}
    # Any other key that the old run's version did not know was at its default.
    model = ModelConfig(lora=LoraConfig() if old["settings"].get("model.lora.rank") else None)
    before = _settings(Config(task=new["settings"]["task"], model=model)) | released | old["settings"]
    for key, value in (released | new["settings"]).items():
        if key.startswith(prefix) and not key.startswith(ignored) and before[key] != value:
            return f"{key} was {json.dumps(before[key])} and is now {json.dumps(value)}"
    return None


def stored_config(values: Mapping[str, Any]) -> Config:
    """The settings of a manifest that an export needs, whichever version wrote it: keys since dropped are left out."""
    keys = {key for key, _ in walk(Config)}

    def known(section: Mapping[str, Any], prefix: str) -> dict[str, Any]:
        return {
            name: known(value, f"{key}.") if value and any(other.startswith(f"{key}.") for other in keys) else value
            for name, value in section.items()
            if (key := prefix + name) in keys
        }

    needed = ["task", "model", "data"] + [values["task"]] * (task_spec(values["task"]).export is not None)
    sections = {name: values[name] for name in needed} | {"data": {"template": RELEASED_TEMPLATE} | values["data"]}
    return build(Config, known(sections, ""))
