"""The figures of a survey, as tables for the terminal and the page alike."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import torch

from qvltrain.commands.check.settings import setting_warnings
from qvltrain.commands.check.survey import Part, Survey
from qvltrain.commands.plan.report import advisor_for
from qvltrain.data.batches.collate import Collator
from qvltrain.data.batches.index import BadRow
from qvltrain.data.batches.schedule import Schedule
from qvltrain.data.batches.steps import StepBuilder, schedule_of
from qvltrain.errors import UserError
from qvltrain.models.flops import FlopCounter
from qvltrain.runtime.memory import GIB, card_bytes

STEPS_PACKED = 200
NO_CHANNEL = "(none)"


@dataclass
class Table:
    title: str
    header: list[str]  # empty for a list of facts
    rows: list[list[str]]
    bars: list[float] = field(default_factory=list)  # per row, from 0 to 1


@dataclass
class Report:
    tables: list[Table] = field(default_factory=list)
    bad_rows: list[BadRow] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    obstacles: list[str] = field(default_factory=list)  # What would stop training even with bad rows skipped.


def build_report(survey: Survey) -> Report:
    report = Report(warnings=setting_warnings(survey))
    for part in survey.parts:
        report.bad_rows += part.bad_rows
        if part.usable.any():
            report.tables += [_channels(part), *_kinds(part, survey.encoder.kinds), *_histograms(part)]
        else:
            report.obstacles.append(f"data.{part.name}: no usable row")
        for text, count in Counter(row.reason for row in part.suspect_rows).items():
            first = next(row for row in part.suspect_rows if row.reason == text)
            report.warnings.append(f"{first.file}:{first.line}: {text} (rows: {count:,})")
        if lost := part.lost_thoughts:
            report.warnings.append(
                f"{next(iter(lost))}: the chat template strips thoughts, which are then not trained; "
                f"docs/templates.md says how to train them (thoughts: {lost.total():,}, rows: {len(lost):,})"
            )
    report.bad_rows = sorted(set(report.bad_rows), key=lambda row: (row.file, row.line))
    for part in survey.parts[1:]:
        try:
            report.warnings += survey.encoder.validation_warnings(part.index)
        except UserError as error:
            report.obstacles.append(str(error))
    if len(survey.parts[0].index):
        try:
            report.tables.append(_steps(survey))
        except UserError as error:
            report.obstacles.append(str(error))
    return report


def _channels(part: Part) -> Table:
    index = part.index
    tokens, labels = (index.per_row(index.sequences[key]) for key in ("tokens", "labels"))
    groups = [
        (NO_CHANNEL if name is None else name, part.usable & (index.rows["channel"] == number))
        for number, name in enumerate(index.channels)
    ]
    groups = sorted((group for group in groups if group[1].any()), key=lambda group: group[0])
    rows = [
        [name, *(f"{int(count):,}" for count in (chosen.sum(), tokens[chosen].sum(), labels[chosen].sum()))]
        for name, chosen in [*groups, ("all", part.usable)]
    ]
    return Table(f"Tokens per channel ({part.name})", ["channel", "rows", "tokens", "labelled"], rows)


def _kinds(part: Part, kinds: tuple[str, ...]) -> list[Table]:
    rows = [[kind, f"{part.kinds[kind]:,}", f"{part.kinds[kind] / part.usable.sum():.1%}"] for kind in kinds]
    return [Table(f"Rows per kind ({part.name})", ["kind", "rows", "share"], rows)] if kinds else []


def _histograms(part: Part) -> list[Table]:
    lengths = part.index.sequences["tokens"][np.repeat(part.usable, part.index.rows["sequences"])]
    tables = [_histogram(f"Lengths ({part.name})", "tokens", "sequences", _counted(lengths))]
    if part.picture_tokens:
        per_row = _counted(part.pictures_per_row[part.usable])
        tables.append(_histogram(f"Pictures per row ({part.name})", "pictures", "rows", per_row))
        tables.append(_histogram(f"Picture sizes ({part.name})", "tokens", "pictures", part.picture_tokens))
    if part.clip_tokens:
        tables.append(_histogram(f"Video sizes ({part.name})", "tokens", "videos", part.clip_tokens))
    return tables


def _counted(values: np.ndarray) -> Counter[int]:
    return Counter(dict(zip(*(part.tolist() for part in np.unique(values, return_counts=True)))))


def _histogram(title: str, measure: str, things: str, counts: Counter[int]) -> Table:
    """In bins that double: 0, 1, 2-3, 4-7 and so on, the outer two narrowed to the values."""
    bins: Counter[int] = Counter()
    for value, count in counts.items():
        bins[value.bit_length()] += count
    numbers = range(min(bins), max(bins) + 1)
    edges = [(max(min(counts), 2**number // 2), min(max(counts), 2**number - 1)) for number in numbers]
    names = [f"{low:,}" if low == high else f"{low:,}-{high:,}" for low, high in edges]
    rows = [[name, f"{bins[number]:,}"] for name, number in zip(names, numbers)]
    return Table(title, [measure, things], rows, [bins[number] / max(bins.values()) for number in numbers])


def _steps(survey: Survey) -> Table:
    config = survey.encoder.config
    schedule = schedule_of(survey.parts[0].index, config)
    repeats = config.generation.steps_per_rollout if config.needs.generation else 1
    limit, epochs = config.trainer.max_steps, config.trainer.max_epochs
    assert epochs is not None
    total = schedule.total_steps(limit, epochs) * repeats
    per_epoch = schedule.total_steps(-1, 1)
    rows = [
        ["steps", f"{total if limit < 0 else min(limit, total):,}"],
        ["steps per epoch", f"{per_epoch * repeats:,}"],
    ]
    if survey.encoder.packed:
        rows += _packing(survey, schedule, min(per_epoch, STEPS_PACKED))
    else:
        rows.append(["packing efficiency", "depends on the completions, which are packed with their prompts"])
    return Table("Steps", [], rows)


def _packing(survey: Survey, schedule: Schedule, steps: int) -> list[list[str]]:
    config, index = survey.encoder.config, survey.parts[0].index
    card_gib = card_bytes(torch.device("cuda", 0), 1) / GIB if torch.cuda.is_available() else None
    advisor, width = advisor_for(config, None, card_gib, index), config.parallel.sequence
    setting, ranks = config.batch.micro_tokens, max(1, advisor.cluster.gpus // width)
    micro_tokens = advisor.forecast().micro_tokens if setting == "auto" else setting
    chosen = f" (auto: {micro_tokens:,} on a GPU of {advisor.cluster.memory_bytes / GIB:.0f} GiB)" * (setting == "auto")
    collator, flop_counter = Collator(None, sequence_size=width), FlopCounter(advisor.blueprint)
    builder = StepBuilder(index, schedule, survey.encoder, collator, flop_counter, 0, ranks, micro_tokens)
    tokens = passes = paid = 0
    for number in range(1, steps + 1):
        by_rank = builder.packs(schedule.step(number).rows)
        lengths = np.array([list(map(builder.pass_tokens, packs)) for packs in by_rank])
        tokens, passes = tokens + int(lengths.sum()), passes + lengths.size
        # Every rank waits for the one with the most to run.
        paid += ranks * width * max(sum(map(collator.slice_width, rank)) for rank in lengths.tolist())
    return [
        ["packing efficiency", f"{tokens / paid:.1%} real tokens; the rest is padding and waiting for other ranks"],
        ["tokens per step", f"{tokens / steps:,.0f}"],
        ["passes per step and rank", f"{passes / steps / ranks:.1f}"],
        [
            "tokens per pass",
            f"{tokens / passes:,.0f}, {tokens / passes / micro_tokens:.1%} of batch.micro_tokens{chosen}",
        ],
        [
            "packed for",
            f"{ranks * width} device{'s' * (ranks * width > 1)}, over the first {steps:,} of the epoch's steps",
        ],
    ]
