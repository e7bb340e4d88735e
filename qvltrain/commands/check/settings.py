"""Settings that do not fit the data."""

import contextlib
import dataclasses
import pkgutil
from collections.abc import Iterator

from qvltrain.commands.check.survey import Survey
from qvltrain.data.batches.unread import describe_unread
from qvltrain.data.files.columns import folded, nested_columns
from qvltrain.errors import RowError, UserError, suggestion
from qvltrain.training.callbacks.best import check_monitor
from qvltrain.training.datamodule import DataModule


def check_as_fit(survey: Survey) -> None:
    """Those of `fit`'s own checks that need no weights, and give the same answer on any machine."""
    config = survey.encoder.config
    task, data = pkgutil.resolve_name(config.spec.module)(config), DataModule(config)
    data.encoder, data.indexes = survey.encoder, survey.indexes
    task.check_settings(data, training=True)
    # The config may be one for a Python program, whose callbacks log further metrics.
    check_monitor(task, data.indexes[1], has_user_code=True)


def setting_warnings(survey: Survey) -> list[str]:
    return [*_idle_renames(survey), *_task_faults(survey), *_unread(survey)]


def _idle_renames(survey: Survey) -> Iterator[str]:
    missing = {folded(name): name for name in survey.encoder.config.data.columns}
    seen: set[str] = set()
    for index in (part.index for part in survey.parts if missing):
        files = [dataclasses.replace(file, renames={}) for file in index.files]
        for file, offset in index.rows[["file", "offset"]][list(index.searched_rows())].tolist():
            # It may be the renames that make a row readable.
            with contextlib.suppress(RowError):
                fields = files[file].read(offset).fields
                seen.update(map(folded, fields), nested_columns(fields, missing))
    for key, name in missing.items():
        if seen and key not in seen:
            yield f"data.columns: found no row with the column {name}.{suggestion(name, seen)}"


def _unread(survey: Survey) -> list[str]:
    found = [one for part in survey.parts for one in part.index.unread]
    try:
        return describe_unread(found, survey.encoder.reads_later)
    except UserError:
        # The task's code does not load, as another warning says, so any column may be one that it reads.
        return describe_unread(found, lambda column: True)


def _task_faults(survey: Survey) -> Iterator[str]:
    """Only warnings, as this machine may lack what the task's code imports."""
    try:
        for part in survey.parts:
            survey.encoder.check_rows(map(part.index.read, part.index.searched_rows()), f"data.{part.name}")
    except UserError as error:
        yield f"training would stop here: {error}"
