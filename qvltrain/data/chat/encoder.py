"""What a task makes of a row."""

import pkgutil
from collections.abc import Iterable
from typing import Any

from qvltrain.config import Config
from qvltrain.config.started import started_by_release
from qvltrain.data.chat.sequence import TokenSequence
from qvltrain.data.chat.template import Template
from qvltrain.data.files.rows import Row
from qvltrain.data.files.sources import Entry, open_entries
from qvltrain.models.blueprint import open_model


class RowEncoder:
    packed = True  # Whether loaders pack the sequences into micro-batches, or leave that to the task.
    inseparable = False  # Whether a row's sequences must share a pass, in their order, even beyond `micro_tokens`.
    uses_chat_template = True
    passes_columns_on = False  # Then the task names the unread ones itself, once it has loaded the user's code.
    kinds: tuple[str, ...] = ()  # of rows, which `check` counts

    def __init__(self, config: Config, template: Template) -> None:
        self.config, self.template = config, template

    def entries(self, part: str) -> list[Entry]:
        """The sources of `data.train` or `data.val`."""
        return open_entries(self.config.data, part)

    def encode(self, row: Row) -> list[TokenSequence]:
        """A pure function of the row that reads picture headers only. Raises RowError."""
        raise NotImplementedError

    def completed(self, row: Row) -> Row:
        """A usable row with the columns that the task works out from it."""
        return row

    def check_rows(self, rows: Iterable[Row], key: str) -> None:
        """For `check`: refuse settings that do not fit these usable rows, which are spread over the source `key`."""

    def validation_warnings(self, index: Any) -> list[str]:
        """For `check`: what is amiss with the `Index` of `data.val` as a whole. Raises UserError where `fit` would."""
        return []

    def reads_later(self, column: str) -> bool:
        """For `check`: whether the task reads a column that `encode` does not."""
        return False

    def lost_thoughts(self, row: Row) -> int:
        """For `check`: how many of a usable row's thoughts would be trained, did the template not leave them out."""
        return 0

    def kind(self, row: Row) -> str | None:
        """For `check`: which of `kinds` a usable row is."""
        return None

    def settings(self) -> object:
        """Whatever outside the `data` section changes the result, as JSON values."""
        return None


def encoder_for(config: Config) -> RowEncoder:
    template = Template(open_model(config.model)[0], config.data, started_by_release(config))
    encoder = pkgutil.resolve_name(config.spec.rows)(config, template)
    if encoder.uses_chat_template:
        # Name a template's fault now, and once, and not in each worker.
        _ = template.writer
    return encoder
