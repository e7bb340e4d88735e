"""Rows of JSONL files, addressed by byte offset so that any one can be read alone."""

import codecs
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qvltrain.errors import RowError, UserError


@dataclass(frozen=True)
class Row:
    fields: dict[str, Any]
    folder: Path  # of its file, for relative picture paths


@dataclass(frozen=True)
class RowFile:
    name: str  # as the user wrote it, for messages
    path: Path

    def stamp(self) -> list[Any]:
        """Changes when the file does."""
        status = self.path.stat()
        return [str(self.path), status.st_size, status.st_mtime_ns, status.st_ctime_ns]

    def addresses(self) -> Iterator[tuple[int, int]]:
        """The byte offset and line number of each row."""
        with open(self.path, "rb") as file:
            offset = 0
            for number, line in enumerate(file, start=1):
                if line.strip():
                    yield offset, number
                offset += len(line)

    def read(self, offset: int) -> Row:
        try:
            with open(self.path, "rb") as file:
                file.seek(offset)
                fields = json.loads(file.readline().removeprefix(codecs.BOM_UTF8))
        except OSError as error:
            raise RowError(f"cannot read the file: {error.strerror}") from None
        except (ValueError, RecursionError) as error:
            raise RowError(f"not valid JSON: {getattr(error, 'msg', error)}") from None
        if not isinstance(fields, dict):
            raise RowError("expected a JSON object")
        return Row(fields, self.path.parent)


def open_files(names: list[str], key: str) -> list[RowFile]:
    for name in names:
        if not Path(name).expanduser().is_file():
            raise UserError(f"{key}: {name}: no such file")
    return [RowFile(name, Path(name).expanduser().resolve()) for name in names]
