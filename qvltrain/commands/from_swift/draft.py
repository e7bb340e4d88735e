"""A config in the making, and its YAML, in which every setting of the job is accounted for."""

import math
import textwrap
from collections.abc import Callable, Iterator
from typing import Any

import yaml

from qvltrain.commands.from_swift import flags
from qvltrain.commands.from_swift.job import Job
from qvltrain.commands.from_swift.values import FALSE, TRUE, text
from qvltrain.commands.from_swift.words import Word
from qvltrain.config import Config
from qvltrain.config.fields import walk
from qvltrain.errors import suggestion

FIELDS = dict(walk(Config))
WIDTH = 118


class Draft:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.values: dict[str, Any] = {}
        self.sources: dict[str, list[str]] = {}
        self.explanations: dict[str, str] = {}
        self.refusals: list[tuple[str, str]] = []
        self.unneeded, self.impossible = dict(flags.UNNEEDED), dict(flags.UNSUPPORTED)

    def set(self, key: str, value: Any, names: str = "", why: str = "") -> None:
        """`names` are the settings that decide the value, where the job has them."""
        self.values[key] = value
        self.sources[key] = [name for name in names.split() if name in self.job.given]
        self.explanations[key] = why

    def unset(self, key: str) -> None:
        del self.values[key], self.sources[key], self.explanations[key]

    def copy(self, name: str, key: str, kind: Callable[[list[str]], Any] = text, default: Any = None) -> None:
        """Without the setting and without a default, the key keeps ours."""
        if (value := self.job.get(name, kind, default)) is not None:
            self.set(key, value, name)

    def choose(self, name: str, choices: dict[str, Any], default: str) -> Any:
        """What `choices` makes of the setting. Another value is named as unsupported, and the default stands in."""
        value = self.job.get(name, default=default).lower()
        if value not in choices:
            self.refuse(name, f"{default} stands in; supported are {', '.join(choices)}")
        return choices.get(value, choices[default])

    def refuse(self, name: str, reason: str) -> None:
        self.refusals.append((name, reason))

    def nested(self) -> dict[str, Any]:
        """The values as a config, in the schema's order."""
        order = list(FIELDS)
        config: dict[str, Any] = {}
        for key in sorted(self.values, key=lambda key: order.index(key if key in order else key.rpartition(".")[0])):
            *sections, last = key.split(".")
            section = config
            for name in sections:
                section = section.setdefault(name, {})
            section[last] = _escaped(self.values[key]) if not _is_prose(key) else self.values[key]
        return config

    def unsupported(self) -> list[str]:
        return self._unmapped()[0]

    def to_yaml(self, title: str) -> str:
        unsupported, unneeded = self._unmapped()
        lines = [*_comment(title), *_comment("Beside each key stands where its value comes from.")]
        for heading, notes in (("Unsupported:", unsupported), ("Check:", self._doubts())):
            lines += _block(heading, notes)
        lines += ["", *self._lines(self.nested()), ""]
        lines += _block("Unneeded:", unneeded)[1:]
        return "\n".join(lines).rstrip() + "\n"

    def _lines(self, section: dict[str, Any], prefix: str = "") -> Iterator[str]:
        indent = "  " * prefix.count(".")
        for name, value in section.items():
            key = prefix + str(name)
            yield from _comment(self.explanations.get(key, ""), indent)
            origin = ", ".join(self.job.spelling[source] for source in self.sources.get(key, []))
            if isinstance(value, dict) and any(other.startswith(f"{key}.") for other in self.values):
                yield f"{indent}{_flow(name)}:" + (f" # {_printable(origin)}" if origin else "")
                yield from self._lines(value, f"{key}.")
            else:
                remark = f" # {_printable(origin) or 'as in ms-swift'}" if key in self.values else ""
                yield f"{indent}{_flow(name)}: {_flow(value)}{remark}"

    def _mapped(self) -> list[str]:
        return list(dict.fromkeys(name for names in self.sources.values() for name in names))

    def _unmapped(self) -> tuple[list[str], list[str]]:
        job, needless, impossible = self.job, flags.by_name(self.unneeded), flags.by_name(self.impossible)
        neutral = flags.neutral_values(self.impossible)
        unsupported = [f"{job.show(name)}: {reason}" for name, reason in self.refusals]
        unneeded: dict[str, list[str]] = {}
        settled = {*self._mapped(), *(name for name, _ in self.refusals)}
        for name in [name for name in job.given if name not in settled]:
            if name in needless:
                reason = needless[name]
            elif name in flags.MAPPED:
                reason = "no effect in this job"
            elif name in ("model_kwargs", "config"):
                reason = "its entries are named one by one"
            elif name in neutral and _equal(Word.join(job.given[name], " ").text, neutral[name]):
                reason = "that is how qvltrain works"
            elif name.startswith("SBATCH_"):
                reason = "`qvltrain slurm` asks for the nodes, tasks and GPUs; slurm.options takes the rest"
            elif name not in impossible and (name.isupper() or name.startswith("$")):
                reason = "no setting of ms-swift's that is known here; export it when you launch, if it is needed"
            else:
                reason = impossible.get(name, f"qvltrain has nothing like it.{suggestion(name, sorted(flags.KNOWN))}")
                unsupported.append(f"{job.show(name)}: {reason}")
                continue
            unneeded.setdefault(reason, []).append(job.show(name))
        return unsupported, [f"{', '.join(names)}: {reason}" for reason, names in unneeded.items()]

    def _doubts(self) -> list[str]:
        job = self.job
        notes = [
            f"{job.spelling[name]}: {'; '.join(doubts)}."
            for name in self._mapped()
            if (doubts := Word.join(job.given[name]).doubts)
        ]
        notes += [
            f"{name} is set but not exported, so ms-swift never saw it. It is not used here either."
            for name in job.unexported
            if name.isupper() and name in flags.KNOWN and name not in job.given
        ]
        return notes + job.remarks


def _is_prose(key: str) -> bool:
    return key in FIELDS and bool(FIELDS[key].metadata.get("text"))


def _escaped(value: Any) -> Any:
    """A config would take ${...} for an interpolation."""
    if isinstance(value, dict):
        return {name: _escaped(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_escaped(item) for item in value]
    return value.replace("${", "\\${") if isinstance(value, str) else value


def _equal(given: str, off: str) -> bool:
    try:
        return float(given) == float(off)
    except ValueError:
        return (given.lower() or "true") in {"true": TRUE, "false": FALSE}.get(off, (off,))


class _Dumper(yaml.SafeDumper):
    def represent_text(self, value: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", value, None if value.isprintable() else '"')


_Dumper.add_representer(str, _Dumper.represent_text)


def _flow(value: Any) -> str:
    """On one line."""
    dumped = yaml.dump([value], None, _Dumper, default_flow_style=True, width=math.inf, allow_unicode=True)
    return dumped.strip()[1:-1]


def _printable(note: str) -> str:
    """A line break in a user's text must not end the comment."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in note)


def _comment(note: str, indent: str = "", first: str = "# ", rest: str = "# ") -> list[str]:
    options: dict[str, Any] = {"break_long_words": False, "break_on_hyphens": False}
    return textwrap.wrap(
        _printable(note), WIDTH, initial_indent=indent + first, subsequent_indent=indent + rest, **options
    )


def _block(heading: str, notes: list[str]) -> list[str]:
    lines = [line for note in notes for line in _comment(note, first="# - ", rest="#   ")]
    return ["#", f"# {heading}", *lines] if notes else []
