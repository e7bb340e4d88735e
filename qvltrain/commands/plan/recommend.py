"""The fastest way to run a job on given GPUs."""

import dataclasses

from qvltrain.config import Config
from qvltrain.errors import UserError
from qvltrain.runtime.advice import Advisor, Settings
from qvltrain.runtime.forecast import Forecast

# The config's own settings win unless others are this much faster.
WORTH_CHANGING = 1.03


def recommend(advisor: Advisor, current: Forecast) -> Forecast | None:
    config, options = advisor.config, []
    batch = dataclasses.replace(config.batch, micro_tokens="auto")
    model = dataclasses.replace(config.model, recompute="auto")
    for sequence in (1, 2, 4, 8, 16):
        variant = dataclasses.replace(
            config, parallel=type(config.parallel)(sequence=sequence), batch=batch, model=model
        )
        try:
            options.append(dataclasses.replace(advisor, config=variant).forecast())
        except UserError:
            continue  # This size does not divide the devices or the heads.
    best = min((option for option in options if option.fits), key=lambda option: option.step_seconds, default=None)
    keep = current.fits and (best is None or current.step_seconds < WORTH_CHANGING * best.step_seconds)
    return current if keep else best


def settings_for(config: Config, best: Forecast, current: Forecast) -> Settings:
    """With which the config becomes the recommendation."""
    layout, parallel = best.layout, config.parallel
    settings: Settings = {"parallel.strategy": layout.strategy}
    if 1 < layout.shard_devices < layout.devices:
        settings["parallel.shard_devices"] = layout.shard_devices
    if layout.expert > 1:
        settings["parallel.expert"] = layout.expert
    settings |= {"parallel.sequence": best.sequence, "batch.micro_tokens": best.micro_tokens}
    if best is current:
        return settings
    resets = [
        ("parallel.shard_devices", parallel.shard_devices, None),
        ("parallel.expert", parallel.expert, 1),
        ("parallel.offload", parallel.offload, "none"),
        ("parallel.keep", parallel.keep, "auto"),
        ("parallel.deepspeed", parallel.deepspeed, None),
        ("model.recompute", config.model.recompute, "auto"),
    ]
    return settings | {key: default for key, value, default in resets if value != default and key not in settings}
