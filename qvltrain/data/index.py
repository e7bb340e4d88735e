"""Every row's address and sizes: all that planning needs, found once and cached on disk."""

import dataclasses
import hashlib
import itertools
import json
import logging
import multiprocessing
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock

from qvltrain.config.data import DataConfig
from qvltrain.data.encoders import RowEncoder
from qvltrain.data.rows import Row, RowFile, open_files
from qvltrain.data.sequence import TokenSequence
from qvltrain.errors import RowError, UserError

log = logging.getLogger(__name__)

CHUNK_ROWS = 256
ROW = np.dtype([("file", "i4"), ("offset", "i8"), ("line", "i8"), ("channel", "i4"), ("sequences", "i4")])
SEQUENCE = np.dtype([("tokens", "i8"), ("labels", "i8"), ("patches", "i8"), ("patch_pairs", "i8"), ("digest", "u4")])


@dataclass(frozen=True)
class BadRow:
    file: str
    line: int
    reason: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.reason}"


def measure(sequence: TokenSequence, patches_per_token: int) -> tuple[int, int, int, int, int]:
    """A `SEQUENCE` record."""
    patches = [span.tokens * patches_per_token for span in sequence.spans]
    return len(sequence), sequence.labels, sum(patches), sum(count**2 for count in patches), sequence.digest()


@dataclass
class Index:
    files: list[RowFile]
    rows: np.ndarray  # of ROW
    sequences: np.ndarray  # of SEQUENCE, row after row
    channels: list[str | None]
    skipped: list[BadRow]
    cache: Path | None = None

    def __post_init__(self) -> None:
        self.starts = np.concatenate([[0], np.cumsum(self.rows["sequences"])])

    def __len__(self) -> int:
        return len(self.rows)

    def sizes(self, row: int) -> np.ndarray:
        return self.sequences[self.starts[row] : self.starts[row + 1]]

    def per_row(self, values: np.ndarray) -> np.ndarray:
        """Sum a value per sequence over each row."""
        return np.add.reduceat(values, self.starts[:-1]) if len(self) else values

    def read(self, row: int) -> Row:
        return self.files[self.rows["file"][row]].read(int(self.rows["offset"][row]))

    def encode(self, row: int, encoder: RowEncoder) -> list[TokenSequence]:
        sequences = encoder.encode(self.read(row))
        if [sequence.digest() for sequence in sequences] != self.sizes(row)["digest"].tolist():
            raise RowError("the row, or the size of one of its pictures, changed after it was indexed")
        return sequences

    def place(self, row: int) -> tuple[str, int]:
        return self.files[self.rows["file"][row]].name, int(self.rows["line"][row])

    def fingerprints(self) -> list[dict]:
        """What each file contributes, whatever its name."""
        file_of_sequence = np.repeat(self.rows["file"], self.rows["sequences"])
        return [
            {
                "file": file.name,
                "rows": int((self.rows["file"] == number).sum()),
                "digest": hashlib.sha256(self.sequences["digest"][file_of_sequence == number].tobytes()).hexdigest(),
            }
            for number, file in enumerate(self.files)
        ]

    def forget(self) -> None:
        """Drop the cached copy, which a row has shown to be stale."""
        if self.cache is not None:
            self.cache.unlink(missing_ok=True)


def cache_folder(config: DataConfig) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "qvltrain"
    return Path(config.cache_dir or os.environ.get("QVLTRAIN_CACHE") or default).expanduser()


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def load_indexes(encoder: RowEncoder) -> tuple[Index, Index]:
    """The training rows and the validation rows."""
    data = encoder.config.data
    train, val = (_load(open_files(getattr(data, part), f"data.{part}"), encoder) for part in ("train", "val"))
    for key, index in (("data.train", train), ("data.val", val)):
        if index.files and not len(index):
            raise UserError(f"{key}: no usable row" + (f"; the first is {index.skipped[0]}" if index.skipped else ""))
    return train, val


def _load(files: list[RowFile], encoder: RowEncoder) -> Index:
    if not files:
        return _build(files, encoder)
    folder = cache_folder(encoder.config.data)
    path = folder / f"index-{_cache_key(files, encoder)}.npz"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # One process builds; the other ranks wait here and then read.
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                _save(_build(files, encoder), path)
            return _read(files, path)
    except OSError as error:
        raise UserError(f"data.cache_dir: cannot use {folder}: {error.strerror}") from None


def _cache_key(files: list[RowFile], encoder: RowEncoder) -> str:
    template = encoder.template
    code = [path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))]
    tokenizer = [path.read_bytes() for path in sorted(template.tokenizer.folder.glob("tokenizer*.json"))]
    data = dataclasses.asdict(encoder.config.data) | {"workers": None, "shuffle": None}
    facts = [encoder.config.task, data, encoder.settings(), repr(template.architecture), os.getcwd()]
    described = json.dumps([facts, [file.stamp() for file in files]], sort_keys=True).encode()
    return hashlib.sha256(b"".join([described, *code, *tokenizer])).hexdigest()[:32]


def _save(index: Index, path: Path) -> None:
    notes = json.dumps({"channels": index.channels, "skipped": [dataclasses.astuple(row) for row in index.skipped]})
    partial = path.with_suffix(".partial.npz")
    np.savez(partial, rows=index.rows, sequences=index.sequences, notes=np.frombuffer(notes.encode(), np.uint8))
    partial.replace(path)


def _read(files: list[RowFile], path: Path) -> Index:
    with np.load(path) as stored:
        notes = json.loads(stored["notes"].tobytes())
        skipped = [BadRow(*row) for row in notes["skipped"]]
        return Index(files, stored["rows"], stored["sequences"], notes["channels"], skipped, path)


# Set before the pool forks, so that workers need not unpickle a tokenizer.
_job: tuple[list[RowFile], RowEncoder]


def _measure_chunk(addresses: list[tuple[int, int, int]]) -> list:
    files, encoder = _job
    vision = encoder.template.architecture.vision
    results: list = []
    for file, offset, line in addresses:
        try:
            sequences = encoder.encode(files[file].read(offset))
            sizes = [measure(sequence, vision.merge**2 if vision else 0) for sequence in sequences]
            results.append(((file, offset, line), sequences[0].channel, sizes))
        except RowError as error:
            results.append(BadRow(files[file].name, line, str(error)))
    return results


def _measured_chunks(files: list[RowFile], encoder: RowEncoder) -> Iterator[list]:
    global _job
    _job = files, encoder
    addresses = ((number, *address) for number, file in enumerate(files) for address in file.addresses())
    chunks = iter(lambda: list(itertools.islice(addresses, CHUNK_ROWS)), [])
    first = list(itertools.islice(chunks, 4))
    workers = min(32, usable_cores()) if encoder.config.data.workers == "auto" else encoder.config.data.workers
    if len(first) < 4 or workers < 2 or multiprocessing.current_process().daemon:
        yield from map(_measure_chunk, itertools.chain(first, chunks))
        return
    with multiprocessing.get_context("fork").Pool(workers) as pool:
        yield from pool.imap(_measure_chunk, itertools.chain(first, chunks))


def _build(files: list[RowFile], encoder: RowEncoder) -> Index:
    rows, sequences = [np.empty(0, ROW)], [np.empty(0, SEQUENCE)]
    channels: dict[str | None, int] = {}
    skipped: list[BadRow] = []
    for chunk in _measured_chunks(files, encoder):
        skipped += [result for result in chunk if isinstance(result, BadRow)]
        if skipped and encoder.config.data.on_bad_row == "error":
            raise UserError(f"{skipped[0]}. To leave such rows out, set data.on_bad_row=skip")
        good = [result for result in chunk if not isinstance(result, BadRow)]
        records = [(*address, channels.setdefault(name, len(channels)), len(sizes)) for address, name, sizes in good]
        rows.append(np.array(records, ROW))
        sequences.append(np.array([size for *_, sizes in good for size in sizes], SEQUENCE))
    return Index(files, np.concatenate(rows), np.concatenate(sequences), list(channels), skipped)
