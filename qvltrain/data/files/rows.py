"""Rows of data files, addressed by byte offset so that any one can be read alone."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from qvltrain.config.rows_in_memory import is_dataset
from qvltrain.config.text_files import NOT_UTF8
from qvltrain.data.cache import cache_name, code_digest, file_stamp, writing
from qvltrain.data.files.arrow import ARROW_KINDS
from qvltrain.data.files.columns import IMAGES, VIDEOS, folded, standard_fields
from qvltrain.data.files.formats import IN_PLACE, layout_of, naming_faults, read_records
from qvltrain.data.files.memory import memory_digest, memory_records
from qvltrain.data.files.padding import without_padding
from qvltrain.data.files.records import MAX_ROW_BYTES, PADDING, TOO_LARGE, Record, Remark
from qvltrain.data.values import as_list, brief, parse_json
from qvltrain.errors import RowError

# In a converted file, this stands before the reason why a row could not be read.
FAULT_MARK = "!"
MAX_REMARKS = 20  # different ones, of one file
PICTURE_SUFFIXES = ("jpg", "jpeg", "png", "webp", "gif", "bmp", "tif", "tiff", "avif")
VIDEO_SUFFIXES = ("mp4", "webm", "mkv", "mov", "avi")
COLUMN, KEPT_FAULT = "column", "kept fault"  # kinds of what goes unread


@dataclass(frozen=True)
class Row:
    """It notes what is read of it, so that the rest can be named. Copies with other fields share these notes."""

    fields: dict[str, Any]
    folder: Path  # of its file, for relative picture paths
    top: Path | None = None  # of its data set, where that was named as a folder or on the hub
    as_released: bool = False  # Release 0.1.0 started the run, which could not resume with other rows or tokens.
    taken: set[str] = field(default_factory=set, compare=False)
    left: dict[tuple[str, str], None] = field(default_factory=dict, compare=False)  # kinds and names, in order

    def take(self, column: str) -> Any:
        """A column's value, to be used. To look at `fields` is not to use it."""
        self.taken.add(column)
        return self.fields.get(column)

    def leave(self, kind: str, rest: Mapping[str, Any]) -> None:
        """Note the keys that remain of a message, a part or a call once it has been read."""
        for name, value in rest.items():
            if value not in (None, "", [], {}):
                self.left[kind, name] = None

    def corrects(self, fault: str) -> bool:
        """Ask before reading a row otherwise than release 0.1.0 did. Its runs keep the fault, and are told of it."""
        if self.as_released:
            self.left[KEPT_FAULT, fault] = None
        return not self.as_released

    def kept_faults(self) -> tuple[tuple[str, str], ...]:
        return tuple(key for key in self.left if key[0] == KEPT_FAULT)

    def unread(self) -> tuple[tuple[str, str], ...]:
        self.leave(COLUMN, {name: value for name, value in self.fields.items() if name not in self.taken})
        return tuple(self.left)


@dataclass(frozen=True)
class RowFile:
    name: str  # as the user wrote it, for messages
    path: Path
    renames: Mapping[str, str] = field(default_factory=dict)
    # Only UTF-8 JSONL is read in place. Any other file is converted once, to lines of a line number, a tab and JSON.
    # The reader's remarks follow as line 0.
    converted: Path | None = None
    top: Path | None = None  # the folder or hub data set in which it was found
    table: bool = False  # Its cells are all text.
    padded: bool = False  # It comes from Arrow, where a null key may be that of another row.
    as_released: bool = False
    header: str = "a column such as messages, query or response"  # what a table without one is told to add

    @classmethod
    def open(cls, name: str, path: Path, renames: Mapping[str, str], cache: Path) -> "RowFile":
        with naming_faults(name):
            layout = layout_of(path)
        if layout == IN_PLACE:
            return cls(name, path, renames)
        converted = _converted_path(cache, str(path), file_stamp(path), dict(renames))
        return cls(name, path, renames, converted, table=layout == "table", padded=layout in ARROW_KINDS)

    def stamp(self) -> list[Any]:
        """Changes when the file does."""
        return [str(self.path), file_stamp(self.path), self.top and str(self.top), self.as_released]

    def records(self) -> Iterator[Record]:
        return read_records(self.path, self.name, self.renames, self.header)

    def convert(self) -> None:
        if self.converted is None or _stored_remarks(self.converted) is not None:
            return
        remarks: dict[str, list[int]] = {}  # Each one's first line, and its number of lines.
        with writing(self.converted) as file:
            for line, record in self.records():
                if not isinstance(record, Remark):
                    text = (
                        f"{FAULT_MARK}{' '.join(str(record).split())}" if isinstance(record, RowError) else f" {record}"
                    )
                    file.write(f"{line}\t{text}\n".encode(errors="backslashreplace"))
                elif record.text in remarks or len(remarks) < MAX_REMARKS:
                    remarks.setdefault(record.text, [line, 0])[1] += 1
            file.write(f"0\t{json.dumps(remarks)}\n".encode())

    def remarks(self) -> list[str]:
        """Where the file could be read in two ways, and which was taken."""
        if self.converted is None:
            return []
        self.convert()
        remarks = _stored_remarks(self.converted) or {}
        return [
            f"{self.name}:{line}: {text}{f' ({count:,} such lines)' * (count > 1)}"
            for text, (line, count) in remarks.items()
        ]

    def addresses(self) -> Iterator[tuple[int, int]]:
        """The byte offset and line number of each row."""
        self.convert()
        with open(self.converted or self.path, "rb") as file:
            offset = number = 0
            while line := file.readline(MAX_ROW_BYTES):
                number += 1
                if self.converted is not None:
                    tab = line.index(b"\t")
                    if number := int(line[:tab]):
                        yield offset + tab + 1, number
                elif line[:1] == b"{" or line.decode(errors="replace").strip(PADDING):
                    yield offset, number
                offset += len(line)
                while line and not line.endswith(b"\n"):
                    line = file.readline(2**20)
                    offset += len(line)

    def stored(self, offset: int) -> dict[str, Any]:
        """A row's columns as the file names them."""
        try:
            with open(self.converted or self.path, "rb") as file:
                file.seek(offset)
                line = file.readline(MAX_ROW_BYTES + 3)
            if len(line) > MAX_ROW_BYTES + 2:
                raise RowError(TOO_LARGE)
            text = line.decode()
        except OSError as error:
            raise RowError(f"cannot read {error.filename or 'the file'}: {error.strerror}") from None
        except UnicodeDecodeError:
            raise RowError(NOT_UTF8) from None
        if self.converted is not None and text.startswith(FAULT_MARK):
            raise RowError(text[1:].strip())
        fields = parse_json(text.strip(PADDING))
        if not isinstance(fields, dict):
            raise RowError(f"expected a JSON object, got {brief(fields)}")
        return fields

    def read(self, offset: int) -> Row:
        row = Row({}, self.path.parent, self.top, self.as_released)
        row.fields.update(self._standard(self.stored(offset), row))
        # A column into which `data.columns` reaches is in use.
        reached = {folded(path).partition(".")[0] for path in self.renames if "." in path}
        row.taken.update(name for name in row.fields if reached and folded(name) in reached)
        if self.top is not None and self.path.stem == "metadata":
            _add_named_media(row)
        return row

    def _standard(self, given: dict[str, Any], row: Row) -> dict[str, Any]:
        fields = standard_fields(without_padding(given) if self.padded else given, self.renames, self.table)
        fault = "Arrow's null keys stay in any tool calls" if self.padded else "a cell's list of answers is one text"
        earlier = standard_fields(given, self.renames) if self.as_released else fields
        return fields if earlier == fields or row.corrects(fault) else earlier


@dataclass(frozen=True)
class MemoryFile(RowFile):
    """Rows that a program passes. They are converted like a file, so that ranks and workers read them alike."""

    rows: Any = field(default=None, repr=False, compare=False)
    digest: str = ""

    @classmethod
    def of(cls, name: str, rows: Any, renames: Mapping[str, str], cache: Path) -> "MemoryFile":
        digest = memory_digest(rows)
        # As if it lay in the working folder, for relative picture paths.
        path, converted = Path.cwd() / name, _converted_path(cache, digest)
        return cls(name, path, renames, converted, padded=is_dataset(rows), rows=rows, digest=digest)

    def stamp(self) -> list[Any]:
        return [self.digest, self.padded, self.as_released]

    def records(self) -> Iterator[Record]:
        return memory_records(self.rows)


def _stored_remarks(converted: Path) -> dict[str, list[int]] | None:
    """None where the file is missing or cut short."""
    try:
        with open(converted, "rb") as file:
            file.seek(max(0, converted.stat().st_size - 2**16))
            number, _, remarks = file.readlines()[-1].partition(b"\t")
        return json.loads(remarks) if number == b"0" else None
    except (OSError, ValueError, IndexError):
        return None


def _converted_path(cache: Path, *facts: object) -> Path:
    return cache / f"rows-{cache_name(code_digest('data/files/*.py'), *facts)}.txt"


def _add_named_media(row: Row) -> None:
    """As Hugging Face's `datasets` reads a folder's metadata file: `file_name` is the row's picture or clip."""
    if any(row.fields.get(name) for name in IMAGES + VIDEOS):
        return
    names = [str(name).replace("\\", "/") for name in as_list(row.take("file_name") or row.take("file_names"))]
    for column, suffixes in (("images", PICTURE_SUFFIXES), ("videos", VIDEO_SUFFIXES)):
        if paths := [str(row.folder / name) for name in names if name.rpartition(".")[2].lower() in suffixes]:
            row.fields[column] = paths
