"""Tells what kind of data file this is, and reads it from start to end."""

import bz2
import contextlib
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from qvltrain.config.text_files import encoding_of
from qvltrain.data.files.arrow import ARROW_KINDS, arrow_records
from qvltrain.data.files.records import MAX_ROW_BYTES, PADDING, TOO_LARGE, FileFault, Record, bounded_lines, checked
from qvltrain.data.files.tables import table_records
from qvltrain.data.values import too_deep
from qvltrain.errors import UserError

TEXT_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv")
DECOMPRESSORS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
SUFFIXES = (*(text + packed for text in TEXT_SUFFIXES for packed in ("", *DECOMPRESSORS)), ".parquet", ".arrow")
# How each kind of file that is not plain text begins.
SIGNATURES = {
    b"\x1f\x8b": ".gz",
    **{b"BZh%d" % level: ".bz2" for level in range(1, 10)},
    b"\xfd7zXZ": ".xz",
    b"PAR1": "Parquet",
    b"ARROW1": "Arrow",
    b"\xff\xff\xff\xff": "Arrow stream",
    b"PK\x03\x04": "a workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "a workbook",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard",
    b"\x04\x22\x4d\x18": "compressed with LZ4",
    b"7z\xbc\xaf": "a 7-Zip archive",
    b"version https://git-lfs": "a Git LFS pointer",
}
HEAD_CHARACTERS = 2**16
IN_PLACE = "lines in place"  # uncompressed UTF-8, whose rows can be read by byte offset


def layout_of(path: Path) -> str:
    """`IN_PLACE`, table, document, lines, or a kind among `SIGNATURES`."""
    with _opened(path) as (layout, _):
        return layout


def read_records(path: Path, name: str, renames: Mapping[str, str], header: str) -> Iterator[Record]:
    """`renames` are those of `data.columns`, by which a table's header may be known. `header` describes it."""
    with naming_faults(name), _opened(path) as (layout, file):
        if layout in ARROW_KINDS:
            yield from arrow_records(file, layout)
        elif layout == "table":
            yield from table_records(file, renames, tabs=_suffix(path) == ".tsv", wanted=header)
        elif layout == "document":
            yield from _document_records(file)
        elif layout in ("lines", IN_PLACE):
            yield from _line_records(file)
        else:
            raise FileFault(1, f"this is {layout}; expected JSONL, JSON, CSV, TSV, Parquet or Arrow")


@contextlib.contextmanager
def naming_faults(name: str) -> Iterator[None]:
    try:
        yield
    except FileFault as fault:
        raise UserError(f"{name}:{fault.line}: {fault.reason}") from None
    except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError) as error:
        raise UserError(f"{name}: cannot read the file: {getattr(error, 'strerror', None) or error}") from None


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[tuple[str, Any]]:
    """The layout, and the file without its compression: as bytes or as text, whichever the layout calls for."""
    with contextlib.ExitStack() as stack:
        stored = file = stack.enter_context(open(path, "rb"))
        if decompressor := DECOMPRESSORS.get(_binary_kind(stored.peek(8)) or ""):
            file = stack.enter_context(decompressor(stored))
        head = file.read(HEAD_CHARACTERS)
        file.seek(0)
        if kind := _binary_kind(head):
            yield ("compressed twice" if kind in DECOMPRESSORS else kind), file
            return
        encoding = encoding_of(head)
        utf8 = encoding.startswith("utf-8")
        layout = _text_layout(_suffix(path), head.decode(encoding, "replace"))
        if layout == "lines" and utf8 and file is stored and (b"\n" in head or b"\r" not in head[:-1]):
            layout = IN_PLACE
        # Undecodable bytes become surrogates, so that the row that holds them can be named.
        yield layout, io.TextIOWrapper(file, encoding, "surrogateescape" if utf8 else "strict")


def _binary_kind(head: bytes) -> str | None:
    return next((kind for mark, kind in SIGNATURES.items() if head.startswith(mark)), None)


def _suffix(path: Path) -> str:
    name = Path(path.name.lower())
    return Path(name.stem).suffix if name.suffix in DECOMPRESSORS else name.suffix


def _text_layout(suffix: str, head: str) -> str:
    """By content where the name misleads: .json files often hold lines, and .jsonl files an array."""
    first, second, *_ = [*filter(None, (line.strip(PADDING) for line in re.split("[\r\n]", head))), "", ""]
    if suffix in (".csv", ".tsv") or (suffix not in SUFFIXES and first[:1] not in ("{", "[", "")):
        return "table"
    if first[:1] == "{" and second[:1] == "{":
        return "lines"
    if suffix == ".json" or first in ("[", "{") or (first[:1] == "[" and not (first[-1] == "]" and second)):
        return "document"
    return "lines"


def _line_records(text: IO[str]) -> Iterator[Record]:
    for number, line in enumerate(bounded_lines(text), start=1):
        if line := line.strip(PADDING):
            yield number, checked(line)


def _document_records(text: IO[str]) -> Iterator[Record]:
    """The items of an array, or objects one after another, without holding the whole file."""
    decoder, between = json.JSONDecoder(), re.compile(f"[{PADDING},]*")
    buffer, position, line, last_line, in_array, ended = "", 0, 1, 0, False, False
    while True:
        start = between.match(buffer, position).end()  # type: ignore[union-attr]
        line, position = line + buffer.count("\n", position, start), start
        if buffer[position : position + 1] == ("]" if in_array else "["):
            in_array, position = not in_array, position + 1
            continue
        if ended and position == len(buffer):
            if in_array:
                raise FileFault(line, "not valid JSON: the array is not closed; the file may be cut short")
            return
        try:
            end = decoder.raw_decode(buffer, position)[1]
        except json.JSONDecodeError as error:
            if ended or not (error.msg.startswith("Unterminated") or len(buffer) - error.pos < 16):
                at = line + buffer.count("\n", position, error.pos)
                raise FileFault(at, f"not valid JSON: {error.msg.removesuffix(' at')}") from None
            if len(buffer) - position > MAX_ROW_BYTES:
                raise FileFault(line, TOO_LARGE) from None
            more = text.read(max(HEAD_CHARACTERS, len(buffer) - position))
            buffer, position, ended = buffer[position:] + more, 0, not more
            continue
        except RecursionError:
            raise FileFault(line, str(too_deep())) from None
        except ValueError:
            raise FileFault(line, "not valid JSON: a number has too many digits") from None
        # Where items share a line, the number counts items.
        last_line = max(line, last_line + 1)
        yield last_line, checked(buffer[position:end].replace("\n", " "))
        line, position = line + buffer.count("\n", position, end), end
