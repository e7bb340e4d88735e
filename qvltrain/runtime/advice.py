"""Settings with which a job would fit. Each is tried on the forecast before it is named."""

import bisect
import dataclasses
import importlib.util
import math
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from qvltrain.config import Config, load_config
from qvltrain.data.batches.index import Index
from qvltrain.errors import UserError
from qvltrain.models.blueprint import Blueprint
from qvltrain.runtime.forecast import Forecast, forecast
from qvltrain.runtime.job import Job
from qvltrain.runtime.memory import GIB, PASS_TOKENS
from qvltrain.runtime.timing import Cluster

Settings = dict[str, Any]  # by dotted key
MOST_NAMED = 5
STEPS_TRIED = 4
LENGTH_MULTIPLE = 512
# After running out of memory, advice must cut what comes and goes in a step to this share, or save as much elsewhere.
AFTER_FAILURE_SHARE = 0.75


@dataclass(frozen=True)
class Advisor:
    config: Config
    blueprint: Blueprint
    job: Job
    cluster: Cluster
    element_size: int

    def forecast(self) -> Forecast:
        return forecast(self.config, self.blueprint, self.job, self.cluster, self.element_size)

    def refuse_if_hopeless(self, index: Index, done: int) -> None:
        """Refuse only what is sure to run out: the least that the steps after `done` need, against the whole card."""
        certain = Job.at_least(self.config, index, self.job.training, done)
        least = forecast(self.config, self.blueprint, certain, self.cluster, self.element_size)
        if least.least_bytes > self.cluster.memory_bytes:
            raise UserError(
                f"This job needs {least.peak_bytes / GIB:.1f} GiB on a GPU of {self.cluster.memory_bytes / GIB:.1f}: "
                f"{least.resident_bytes / GIB:.1f} for weights and optimiser under {least.layout}, and the rest for a "
                f"pass of {least.largest_pass.tokens:,} tokens. {as_sentence(self.remedies())}"
            )

    def after_running_out(self) -> str:
        """The forecast was too low, or something else holds memory, so `auto` is of no help where it was in use."""
        failed = self.forecast()
        transient = failed.peak_bytes - failed.resident_bytes
        if not failed.fits and (remedies := self.remedies()):
            return as_sentence(remedies)
        return as_sentence(self.remedies(failed.resident_bytes + AFTER_FAILURE_SHARE * transient))

    def remedies(self, most_bytes: float = math.inf) -> list[str]:
        """Each is a set of overrides, none of which the config has."""
        found: list[tuple[Settings, Forecast]] = []
        for settings, result in self._all_that_fit(most_bytes):
            # Settings that include some which are enough have nothing to add.
            if not any(earlier.items() <= settings.items() for earlier, _ in found):
                found.append((settings, result))
        return [_described(settings, result) for settings, result in found[:MOST_NAMED]]

    def _all_that_fit(self, most_bytes: float) -> Iterator[tuple[Settings, Forecast]]:
        if remedy := self._first_to_fit({}, self.job, most_bytes):
            yield remedy
            if most_bytes == math.inf:
                return  # The passes alone were at fault.
        for change in filter(None, self._changes()):
            if remedy := self._first_to_fit(change, self.job, most_bytes):
                yield remedy
        yield from self._shorter_rows(most_bytes)

    def _changes(self) -> Iterator[Settings]:
        config, gpus = self.config, self.cluster.gpus
        if (layout := self.forecast().layout) != layout.keeping("none"):
            yield {"parallel.keep": "none"}
        if gpus > 1:
            yield self._new({"parallel.strategy": "fsdp", "parallel.shard_devices": None})
            yield from ({"parallel.sequence": size} for size in (2, 4, 8) if size > config.parallel.sequence)
        lora = {"model.lora.rank": 16} if self.job.training and self.blueprint.adapter is None else {}
        if self.job.training and len(config.model.freeze) < 2 and "language" not in config.model.freeze:
            yield {"model.freeze": "[vision,aligner]"}
        if lora:
            yield lora
        nf4 = self._new({"model.quantize": "nf4"})
        yield lora | nf4
        if (teacher := config.needs.teacher) is not None:
            small_teacher = self._new({f"{teacher.key}_quantize": "nf4"})
            yield self._new({f"{teacher.key}_sharded": True}) if gpus > 1 else {}
            yield from (small_teacher, lora | small_teacher, lora | nf4 | small_teacher)
        if self.job.training and config.model.full:
            yield from ({"model.full": "[]"}, {"model.full": "[]"} | nf4)
        if importlib.util.find_spec("deepspeed") is not None and config.parallel.offload == "none":
            yield self._new({"parallel.strategy": "auto", "parallel.offload": "optimizer"})
        yield self._new({"parallel.strategy": "auto", "parallel.offload": "all"})

    def _ways_to_run_passes(self) -> Iterator[Settings]:
        """From the fastest to the most frugal."""
        sequence, now = self.config.parallel.sequence, self.config.batch.micro_tokens
        sizes = [size * sequence for size in PASS_TOKENS[2::2] if now == "auto" or size * sequence < now]
        yield from ({}, {"batch.micro_tokens": "auto"})
        if self.job.training:
            yield from ({"model.recompute": "auto"}, {"batch.micro_tokens": "auto", "model.recompute": "auto"})
        for level in ("full", "offload"):
            recompute: Settings = {"model.recompute": level} if self.job.training else {}
            yield recompute
            for size in sizes:
                yield {"batch.micro_tokens": size, **recompute}

    def _first_to_fit(self, change: Settings, job: Job, most_bytes: float) -> tuple[Settings, Forecast] | None:
        ways = list({str(way): way for way in map(self._new, self._ways_to_run_passes()) if way or change}.values())
        try:
            config = load_config(self.config, _overrides(change))
            blueprint = self.blueprint
            if config.model != self.config.model:
                blueprint = Blueprint(config.model, config.seed, config.needs.head != "none")
            if not blueprint.trained:
                return None
            sample = dataclasses.replace(job, steps=job.steps[:STEPS_TRIED])
            for way in ways:
                variant = load_config(config, _overrides(way))
                for part in (sample, job):
                    result = forecast(variant, blueprint, part, self.cluster, self.element_size)
                    if result.resident_bytes > min(most_bytes, self.cluster.memory_bytes):
                        return None
                    if not result.fits or result.peak_bytes > most_bytes:
                        break
                else:
                    return change | way, result
        except UserError:
            pass  # These settings do not go with the others, or with these devices.
        return None

    def _shorter_rows(self, most_bytes: float) -> list[tuple[Settings, Forecast]]:
        generation = self.config.needs.generation
        completion = generation.max_new_tokens if generation else 0
        longest = int(self.job.extremes["tokens"].max(initial=0)) - completion
        lengths = range((longest - 1) // LENGTH_MULTIPLE * LENGTH_MULTIPLE, 0, -LENGTH_MULTIPLE)
        # Longer rows would otherwise end the run.
        longer = {"data.on_bad_row": "skip"} if self.config.data.truncation == "none" else {}

        def attempt(length: int) -> tuple[Settings, Forecast] | None:
            change = {"data.max_length": length} | self._new(longer)
            return self._first_to_fit(change, self.job.shortened(length + completion), most_bytes)

        place = bisect.bisect_left(lengths, True, key=lambda length: attempt(length) is not None)
        return [remedy for remedy in map(attempt, lengths[place : place + 1]) if remedy]

    def _new(self, settings: Settings) -> Settings:
        """Without those that the config has."""

        def current(key: str) -> Any:
            section, name = key.split(".")
            return getattr(getattr(self.config, section), name, None)

        return {key: value for key, value in settings.items() if current(key) != value}


def as_sentence(remedies: list[str]) -> str:
    if not remedies:
        return "No setting makes it fit on these GPUs; use more of them, larger ones or a smaller model"
    return "It would fit with" + " any one of these" * (len(remedies) > 1) + ":\n  " + "\n  ".join(remedies)


def as_overrides(settings: Settings) -> str:
    """As they are typed in a shell."""
    return shlex.join(_overrides(settings))


def _overrides(settings: Settings) -> list[str]:
    return [f"{key}={'null' if value is None else value}" for key, value in settings.items()]


def _described(settings: Settings, result: Forecast) -> str:
    host = f", and {result.host_bytes / GIB:.0f} GiB of host memory" * (result.host_bytes >= GIB)
    return f"{as_overrides(settings)} ({result.peak_bytes / GIB:.1f} GiB{host})"
