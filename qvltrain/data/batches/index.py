"""Every row's address and sizes: all that planning needs, found once and cached on disk."""

import contextlib
import dataclasses
import hashlib
import logging
import os
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock

from qvltrain.config.started import started_by_release
from qvltrain.data.batches.row_sizes import ADDRESS, BAD, SEQUENCE, RowSizeCache
from qvltrain.data.batches.selection import Selection, select
from qvltrain.data.batches.starting_rows import Record, StartingRows, has_checkpoints, is_needed
from qvltrain.data.batches.unread import Unread, describe_unread
from qvltrain.data.cache import cache_folder, cache_name, code_digest, unusable, writing
from qvltrain.data.cache_pruning import Lease
from qvltrain.data.chat.encoder import RowEncoder
from qvltrain.data.chat.sequence import TokenSequence
from qvltrain.data.files.rows import Row, RowFile
from qvltrain.data.files.sources import Entry, describe_left_out
from qvltrain.errors import RowError, UserError

log = logging.getLogger(__name__)

ROW = np.dtype([("file", "i4"), ("offset", "i8"), ("line", "i8"), ("channel", "i4"), ("sequences", "i4")])
# These change nothing in a row: they choose rows, or say how to work.
SELECTING_KEYS = ("val_ratio", "mix", "mix_until", "sample_seed", "shuffle")
WORKING_KEYS = ("train", "val", "drop_last", "on_bad_row", "workers", "cache_dir", "cache_gib")
ROWS_SEARCHED = 2000
REMARKS_SHOWN = 40


@dataclass(frozen=True)
class BadRow:
    file: str
    line: int
    reason: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.reason}"


@dataclass
class Index:
    files: list[RowFile]
    rows: np.ndarray  # of ROW
    sequences: np.ndarray  # of SEQUENCE, row after row
    channels: list[str | None]
    skipped: list[BadRow]
    completed: Callable[[Row], Row] | None = None  # the encoder's
    unread: list[Unread] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        self.starts = np.concatenate([[0], np.cumsum(self.rows["sequences"])])

    def __len__(self) -> int:
        return len(self.rows)

    def sizes(self, row: int) -> np.ndarray:
        return self.sequences[self.starts[row] : self.starts[row + 1]]

    def per_row(self, values: np.ndarray) -> np.ndarray:
        """Sum a value per sequence over each row."""
        return np.add.reduceat(values, self.starts[:-1]) if len(self) else values

    def searched_rows(self) -> range:
        """Rows spread over the data, among which a column must turn up to count as present."""
        return range(0, len(self), len(self) // ROWS_SEARCHED + 1)

    def read(self, row: int) -> Row:
        return self._stored(row) if self.completed is None else self.completed(self._stored(row))

    def _stored(self, row: int) -> Row:
        return self.files[self.rows["file"][row]].read(int(self.rows["offset"][row]))

    def encode(self, row: int, encoder: RowEncoder) -> list[TokenSequence]:
        sequences = encoder.encode(self._stored(row))
        if [sequence.digest() for sequence in sequences] != self.sizes(row)["digest"].tolist():
            raise RowError("the row, or the size of one of its pictures, changed after it was indexed")
        return sequences

    def place(self, row: int) -> tuple[str, int]:
        return self.files[self.rows["file"][row]].name, int(self.rows["line"][row])

    def file_and_line(self, row: int) -> str:
        return "{}:{}".format(*self.place(row))

    def fingerprints(self) -> list[dict]:
        """What each file contributes, whatever its name."""
        file_of_sequence = np.repeat(self.rows["file"], self.rows["sequences"])
        digests = self.sequences["digest"][np.argsort(file_of_sequence, kind="stable")]
        ends = np.cumsum(np.bincount(file_of_sequence, minlength=len(self.files)))
        counts = np.bincount(self.rows["file"], minlength=len(self.files)).tolist()
        return [
            {"file": file.name, "rows": count, "digest": hashlib.sha256(part.tobytes()).hexdigest()}
            for file, count, part in zip(self.files, counts, np.split(digests, ends))
        ]

    def subset(self, rows: np.ndarray) -> "Index":
        sequences = _runs(self.sequences, self.starts[rows], self.rows["sequences"][rows])
        return dataclasses.replace(self, rows=self.rows[rows], sequences=sequences)


def load_indexes(encoder: RowEncoder, survey: bool = False) -> tuple[Index, Index]:
    """The training rows and the validation rows. A `survey` tries bad rows again, and lists them without stopping."""
    data = encoder.config.data
    entries = {part: encoder.entries(part) for part in ("train", "val")}
    if started_by_release(encoder.config):
        for entry in (*entries["train"], *entries["val"]):
            entry.files[:] = [dataclasses.replace(file, as_released=True) for file in entry.files]
    lease = Lease(cache_folder(data))
    try:
        train, val, used = _load(encoder, entries, survey)
        lease.keep_only([*used, encoder.template.tokenizer.store()], data.cache_gib * 2**30, is_needed)
    except BaseException:
        lease.release()
        raise
    # The indexes hold the encoder, so their files stay for as long as they do.
    weakref.finalize(encoder, lease.release)
    train.completed = val.completed = encoder.completed
    if not survey and not encoder.passes_columns_on:
        _warn_once(describe_unread(train.unread + val.unread))
    return train, val


def _load(encoder: RowEncoder, entries: dict[str, list[Entry]], survey: bool) -> tuple[Index, Index, list[Path]]:
    """Also the files of the cache that the rows need."""
    config, data = encoder.config, encoder.config.data
    folder, settings = cache_folder(data), _settings_key(encoder)
    paths = {
        part: [folder / f"index-{cache_name(settings, [f.stamp() for f in entry.files])}.npz" for entry in listed]
        for part, listed in entries.items()
    }
    sources = {part: [(path.name, e.sample) for path, e in zip(paths[part], entries[part])] for part in entries}
    job = cache_name(sources, [getattr(data, key) for key in SELECTING_KEYS], data.on_bad_row, survey)
    record = Record(folder, Path(config.output_dir).expanduser().absolute(), entries["train"])

    with _taking_turns(folder / f"job-{job}") as just_checked:
        _warn_once(_file_remarks(entries["train"] + entries["val"]))
        caches = {
            part: [RowSizeCache(e, encoder, path) for e, path in zip(entries[part], paths[part])] for part in paths
        }
        train, val = _refreshed(encoder, caches["train"], True, survey, just_checked)
        if data.val:
            val, _ = _refreshed(encoder, caches["val"], False, survey, just_checked)
        if not survey:
            resumable = bool(caches["train"]) and has_checkpoints(record.output)
            started_with = _started_with(record, caches["train"]) if resumable else None
            if started_with is not None and data.on_bad_row == "skip":
                train = dataclasses.replace(started_with, unread=train.unread)
            for key, index in (("train", train), ("val" if data.val else "val_ratio", val)):
                if index.skipped and not len(index):
                    raise UserError(f"data.{key}: no usable row; the first is {index.skipped[0]}")
            if started_with is None and not (just_checked and record.path.exists()):
                skipped = list(map(dataclasses.astuple, train.skipped))
                record.write(StartingRows(train.rows, train.sequences, train.channels, skipped))
    return train, val, [record.path, *(path for part in caches.values() for c in part for path in c.cached_files())]


def _warn_once(messages: Iterable[str]) -> None:
    """On the first rank, which at this point only its launcher's variables tell."""
    if os.environ.get("RANK", os.environ.get("LOCAL_RANK", os.environ.get("SLURM_PROCID", "0"))) == "0":
        for message in dict.fromkeys(messages):
            log.warning("%s", message)


def _file_remarks(entries: list[Entry]) -> list[str]:
    remarks = [remark for entry in entries for file in entry.files for remark in file.remarks()]
    if len(remarks) > REMARKS_SHOWN:
        remarks[REMARKS_SHOWN:] = [f"... and {len(remarks) - REMARKS_SHOWN} more such remarks on data files"]
    return describe_left_out(entries) + remarks


def _refreshed(
    encoder: RowEncoder, caches: list[RowSizeCache], training: bool, survey: bool, just_checked: bool
) -> tuple[Index, Index]:
    """The rows in use, and those split off for validation."""
    data = encoder.config.data
    strict = data.on_bad_row == "error" and not survey
    if empty := [cache.entry.name for cache in caches if not len(cache)]:
        raise UserError(f"data.{'train' if training else 'val'}: no usable row: {empty[0]} is empty")
    used, held_out = select(data, list(map(len, caches)), [cache.entry.sample for cache in caches], training)
    for cache, *numbers in zip(caches, used.rows, held_out.rows):
        rows = np.unique(np.concatenate(numbers))
        if not just_checked:
            cache.forget_changed(rows)
            # Where rows are skipped, a download that failed stays failed, so that all ranks agree.
            if strict or survey:
                cache.forget_bad()
        cache.complete(rows, stop_at_bad=strict)
        if strict and (bad := _bad_rows(cache, rows)):
            raise UserError(f"{bad[0]}. To leave such rows out, set data.on_bad_row=skip")
    return _gather(caches, used), _gather(caches if data.val_ratio else [], held_out)


def _started_with(record: Record, caches: list[RowSizeCache]) -> Index | None:
    for rows, sequences, channels, skipped in record.candidates():
        index = Index(record.files, rows, sequences, channels, [BadRow(*row) for row in skipped])
        if record.digests() in (None, [file["digest"] for file in index.fingerprints()]) and _readdress(rows, caches):
            return index
    return None


def _readdress(rows: np.ndarray, caches: list[RowSizeCache]) -> bool:
    """Find rows by file and line, as another version's converted files have other offsets. False if one is gone."""
    first_files = np.cumsum([0, *(len(cache.entry.files) for cache in caches)])
    places = np.concatenate(
        [(c.addresses["file"] + n) << 40 | c.addresses["line"] for c, n in zip(caches, first_files)]
    )
    wanted = rows["file"].astype(np.int64) << 40 | rows["line"]
    found = np.searchsorted(places, wanted).clip(max=len(places) - 1)
    rows["offset"] = np.concatenate([cache.addresses["offset"] for cache in caches])[found]
    return np.array_equal(places[found], wanted)


@contextlib.contextmanager
def _taking_turns(stem: Path) -> Iterator[bool]:
    """One process works while the other ranks wait. Yields whether another did the work during this one's wait."""
    receipt = stem.with_suffix(".done")

    def last_receipt() -> bytes:
        return receipt.read_bytes() if receipt.exists() else b""

    with contextlib.ExitStack() as stack:
        try:
            before = last_receipt()
            stack.enter_context(FileLock(stem.with_suffix(".lock")))
            just_checked = last_receipt() != before
        except OSError as error:
            raise unusable(stem.parent, error) from None
        yield just_checked
        with writing(receipt) as file:
            file.write(uuid.uuid4().bytes)


def _settings_key(encoder: RowEncoder) -> str:
    template = encoder.template
    files = sorted(template.tokenizer.folder.glob("tokenizer*.json"))
    contents = [hashlib.sha256(path.read_bytes()).hexdigest() for path in files]
    contents.append(code_digest("data/**/*.py", "tasks/*/rows.py"))
    data = {
        key: value
        for key, value in dataclasses.asdict(encoder.config.data).items()
        if key not in SELECTING_KEYS + WORKING_KEYS
    }
    model = repr([template.architecture, template.tokenizer.style])
    return cache_name(encoder.config.task, data, encoder.settings(), model, os.getcwd(), contents)


def _bad_rows(cache: RowSizeCache, rows: np.ndarray) -> list[BadRow]:
    bad = np.unique(rows[cache.findings["sequences"][rows] == BAD])
    return [
        BadRow(cache.entry.files[file].name, line, cache.faults[row])
        for row, (file, _, line) in zip(bad.tolist(), cache.addresses[bad].tolist())
    ]


def _gather(caches: Sequence[RowSizeCache], selection: Selection) -> Index:
    files: list[RowFile] = []
    channels: dict[str | None, int] = {}
    rows, sequences, skipped = [np.empty(0, ROW)], [np.empty(0, SEQUENCE)], []
    unread: list[Unread] = []
    for cache, numbers in zip(caches, selection.rows):
        findings, part = cache.findings[numbers], np.empty(len(numbers), ROW)
        part[list(ADDRESS.names or ())] = cache.addresses[numbers]
        part["file"] += len(files)
        part["sequences"] = findings["sequences"]
        names, renumbered = list(cache.channels), np.zeros(len(cache.channels), np.int32)
        for channel in np.unique(findings["channel"][findings["sequences"] != BAD]).tolist():
            renumbered[channel] = channels.setdefault(names[channel], len(channels))
        part["channel"] = renumbered[findings["channel"]]
        files += cache.entry.files
        rows.append(part)
        sequences.append(_runs(cache.sequences, findings["first"], findings["sequences"]))
        skipped += _bad_rows(cache, numbers)
        unread += cache.unread_in(np.flatnonzero(np.bincount(numbers)))
    index = Index(files, np.concatenate(rows), np.concatenate(sequences), list(channels), skipped, unread=unread)
    order = np.arange(len(index)) if selection.order is None else selection.order
    return index.subset(order[index.rows["sequences"][order] != BAD])


def _runs(values: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """`lengths[i]` values from each `starts[i]` on, one run after another."""
    return values[np.repeat(starts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())]
