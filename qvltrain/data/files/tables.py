"""CSV and TSV, as spreadsheets and people write them."""

import contextlib
import csv
import itertools
import json
from collections.abc import Collection, Iterator, Mapping
from typing import IO

from qvltrain.data.files import columns
from qvltrain.data.files.records import MAX_ROW_BYTES, PADDING, FileFault, Record, Remark, bounded_lines, checked
from qvltrain.data.values import structured
from qvltrain.errors import RowError

HEADER_WITHIN_LINES = 30
DELIMITERS = ",\t;|"
MISPLACED_QUOTE = 'a quotation mark is out of place ({}); inside a quoted cell, write it twice ("")'
SWALLOWED = (
    "a quoted cell runs on over lines that look like rows, and they are read as one row. "
    'If its quotation mark is part of the text, quote the cell and write the mark twice ("")'
)


def table_records(text: IO[str], renames: Mapping[str, str], tabs: bool, wanted: str) -> Iterator[Record]:
    """`tabs` says that the file's name promises them, which matters where there is only one column.

    `wanted` describes the header to a user whose file has none.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    targets = {columns.folded(old): new for old, new in renames.items()}
    lines = bounded_lines(text)
    head = list(itertools.islice(lines, HEADER_WITHIN_LINES))
    if not any(line.strip(PADDING) for line in head) and not any(line.strip(PADDING) for line in lines):
        return
    known = columns.KNOWN | columns.OF_TASKS
    known |= {name for path in targets for name in (path, path.partition(".")[0])}
    titles, delimiter = _find_header(head, known, "\t" * tabs + DELIMITERS, wanted)
    for number, line in enumerate(head[:titles], start=1):
        if line.strip(PADDING + DELIMITERS) and not line.startswith("sep="):
            yield number, Remark(f"what stands above the header on line {titles + 1} is not read")
    spaced = delimiter != "\t" and f"{delimiter} " in head[titles]
    yield from _rows(itertools.chain(head[titles:], lines), titles + 1, delimiter, spaced, targets)


def _find_header(lines: list[str], known: Collection[str], delimiters: str, wanted: str) -> tuple[int, str]:
    """The place and the delimiter of the first line with a known column."""
    headers = [(place, _as_header(line, known, delimiters)) for place, line in enumerate(lines) if line.strip(PADDING)]
    for (place, (delimiter, width)), (_, (_, next_width)) in itertools.pairwise([*headers, (0, ("", 0))]):
        # One word right above a header, such as Answers, is a title.
        if width > 1 or (width and next_width < 2):
            return place, delimiter
    raise FileFault(1, f"found no header with {wanted}; add one, or name your own columns in data.columns")


def _as_header(line: str, known: Collection[str], delimiters: str) -> tuple[str, int]:
    """The delimiter that gives a known column, and the number of names; 0 where none does."""
    for delimiter in delimiters:
        names = list(filter(None, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))))
        # To another delimiter, `text<tab>` is one cell with a blank at its end.
        if any(columns.folded(name) in known for name in names) and (delimiter in line or "\t" not in line):
            return delimiter, len(names)
    return "", 0


def _rows(lines: Iterator[str], line: int, delimiter: str, spaced: bool, targets: dict[str, str]) -> Iterator[Record]:
    """`lines` begin with the header, whose number is `line`."""
    taken: list[str] = []  # the lines of the present row

    def taking() -> Iterator[str]:
        for text in lines:
            taken.append(text)
            yield text

    reader = csv.reader(taking(), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    header: list[str] = []
    while True:
        line += len(taken)
        taken.clear()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if not header or len(taken) > 1:
                # The lines that it swallowed would be lost unnamed.
                raise FileFault(line, MISPLACED_QUOTE.format(error)) from None
            yield line, RowError(MISPLACED_QUOTE.format(error))
            continue
        stripped = [cell.strip(PADDING) for cell in cells]
        if not header:
            header = stripped
            if isinstance(fault := checked("".join(header)), RowError):
                raise FileFault(line, str(fault))
            if twice := [name for name in header if name and header.count(name) > 1]:
                raise FileFault(line, f"the column {twice[0]} stands twice")
        elif any(stripped[len(header) :]):
            reason = f"{len(cells)} cells, but {len(header)} columns; quote a cell that holds {delimiter!r}"
            yield line, RowError(reason)
        elif stripped == header:
            yield line, Remark("the header stands here again, and is not read as a row")
        elif any(stripped):
            if len(taken) > 1 and _look_like_rows(taken, delimiter, len(header)):
                yield line, Remark(SWALLOWED)
            if any(header[len(cells) :]):
                yield line, Remark("the row has fewer cells than the header, and the missing ones count as empty")
            # The first column is where pandas writes its row numbers, without a name.
            if any(cell and not name for name, cell in zip(header[1:], stripped[1:])):
                yield line, Remark(f"a cell under no column's name is not read; quote a cell that holds {delimiter!r}")
            fields = {name: cell or None for name, cell in itertools.zip_longest(header, cells) if name}
            yield from ((line, remark) for remark in _ambiguous_lists(fields, targets))
            yield line, checked(json.dumps(fields, ensure_ascii=False))


def _look_like_rows(lines: list[str], delimiter: str, width: int) -> bool:
    """A cell may span lines, but then they seldom have a whole row's delimiters each."""
    return width > 1 and all(line.count(delimiter) >= width - 1 for line in lines if line.strip(PADDING))


def _ambiguous_lists(fields: dict[str, str | None], targets: dict[str, str]) -> Iterator[Remark]:
    """Cells that JSONL could hold either as a list or as its text."""
    for given, cell in fields.items():
        if not (cell and cell.lstrip().startswith("[")):
            continue
        name = columns.folded(targets.get(columns.folded(given), given))
        if name in columns.ANSWER_KEYS and columns.listed_answers(name, cell):
            yield Remark(
                f"a list in {given:.40} is read as several accepted answers. "
                f"To keep it as text, set data.columns to {{{given:.40}: response}}"
            )
        elif name in columns.RESPONSE and name not in columns.ANSWER_LISTS and columns.listed_answers("answer", cell):
            yield Remark(
                f"a list in {given:.40} is read as text. "
                f"If it holds several accepted answers, set data.columns to {{{given:.40}: answers}}"
            )
        elif name not in columns.KNOWN and name != columns.DROPPED:
            with contextlib.suppress(RowError):
                structured(cell)
                yield Remark(f"a list in {given:.40} is read as text, which a reward would have to parse")
