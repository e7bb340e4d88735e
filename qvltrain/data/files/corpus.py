"""A retrieval benchmark's folder, as BEIR and ViDoRe lay it out: a corpus, queries, and the judgements between them."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from qvltrain.config.data import DataConfig
from qvltrain.data.cache import cache_folder, cache_name
from qvltrain.data.files import columns
from qvltrain.data.files.folders import folder_files
from qvltrain.data.files.formats import SUFFIXES
from qvltrain.data.files.rows import MemoryFile, Row, RowFile
from qvltrain.data.files.sources import Entry
from qvltrain.data.values import as_number, as_text, brief
from qvltrain.errors import RowError, UserError

SPLITS = ("validation", "test", "train")
# For each role: BEIR's name, ViDoRe's, that of ViDoRe's third version, and MTEB's.
ID_COLUMNS = {"query": ("_id", "query-id", "query_id", "id"), "document": ("_id", "corpus-id", "corpus_id", "id")}
TEXT_COLUMNS = {"query": ("text", "query"), "document": ("text",)}
CONTENT_COLUMNS = (*columns.MESSAGES, *columns.IMAGES, *columns.VIDEOS)
HEADERS = {
    "corpus": "the columns _id and text",
    "queries": "the columns _id and text",
    "qrels": "the columns query-id, corpus-id and score",
}


@dataclass(frozen=True)
class CorpusRow(Row):
    """A query or a document that stands alone."""

    role: str = "document"
    id: str | None = None


@dataclass(frozen=True)
class CorpusFile(RowFile):
    role: str = "document"
    wanted: frozenset[str] | None = None  # The ids to read: one file holds the queries of all splits.

    def stamp(self) -> list[Any]:
        return [*super().stamp(), self.role, self.wanted and cache_name(sorted(self.wanted))]

    def addresses(self) -> Iterator[tuple[int, int]]:
        return (address for address in super().addresses() if self._is_wanted(address[0]))

    def read(self, offset: int) -> CorpusRow:
        row = super().read(offset)
        name = _id(row, ID_COLUMNS[self.role])
        if name is None and self.wanted is not None:
            raise RowError(f"the query has no id; expected a column {' or '.join(ID_COLUMNS[self.role])}")
        content = _content(row, self.role)
        return CorpusRow(content, row.folder, row.top, left=dict.fromkeys(row.unread()), role=self.role, id=name)

    def _is_wanted(self, offset: int) -> bool:
        with contextlib.suppress(RowError):
            return self.wanted is None or self.read(offset).id in self.wanted
        return True  # so that its fault is named


@dataclass(frozen=True)
class _CorpusInMemory(CorpusFile, MemoryFile):
    pass


def as_documents(entry: Entry) -> Entry:
    """The same source, with each row read as one document."""
    files = [(_CorpusInMemory if isinstance(file, MemoryFile) else CorpusFile)(**vars(file)) for file in entry.files]
    return replace(entry, files=list(files))


@dataclass(frozen=True)
class CorpusFolder:
    name: str  # as the user wrote it
    splits: Sequence[str]  # The first that there is counts.
    config: DataConfig

    @classmethod
    def of(cls, source: str, config: DataConfig) -> "CorpusFolder | None":
        """Where the source is such a folder, which `@SPLIT` may follow."""
        name, _, split = source.rpartition("@")
        for folder in (cls(source, SPLITS, config), cls(name, [split], config)):
            if folder.name and all(folder._place(part) for part in ("corpus", "qrels")):
                return folder
        return None

    def documents(self) -> Entry:
        return as_documents(self._entry("corpus", [*self.splits, *SPLITS]))

    def queries(self) -> Entry:
        """Those that have a judgement."""
        entry, wanted = self._entry("queries", [*self.splits, *SPLITS]), frozenset(self.judgements())
        return replace(entry, files=[CorpusFile(**vars(file), role="query", wanted=wanted) for file in entry.files])

    def judgements(self) -> dict[str, dict[str, int]]:
        """For each query's id, the grade of each judged document's id."""
        grades: dict[str, dict[str, int]] = defaultdict(dict)
        for file in self._entry("qrels", self.splits).files:
            for offset, line in file.addresses():
                try:
                    query, document, grade = _judgement(file.read(offset))
                    if grades[query].setdefault(document, grade) != grade:
                        raise RowError(f"the document {document} has two scores for the query {query}")
                except RowError as error:
                    raise UserError(f"{file.name}:{line}: {error}") from None
        if not grades:
            raise UserError(f"{self.name}: its qrels hold no judgement")
        return dict(grades)

    @property
    def _top(self) -> Path:
        return Path(os.path.expanduser(self.name)).absolute()

    def _place(self, part: str) -> str | None:
        """The part's file, or its folder."""
        return next((part + suffix for suffix in (*SUFFIXES, "") if os.path.exists(self._top / (part + suffix))), None)

    def _entry(self, part: str, splits: Sequence[str]) -> Entry:
        if (place := self._place(part)) is None:
            raise UserError(f"{self.name} has no {part}.jsonl and no folder {part}")
        name, names = f"{self.name.rstrip('/')}/{place}", [place]
        if (self._top / place).is_dir():
            names = [f"{place}/{file}" for file in folder_files(name, self._top / place, list, None, splits)[0]]
        renames, cache = self.config.columns, cache_folder(self.config)
        files = [RowFile.open(f"{self.name.rstrip('/')}/{file}", self._top / file, renames, cache) for file in names]
        return Entry(name, [replace(file, top=self._top, header=HEADERS[part]) for file in files], None)


def _id(row: Row, names: Sequence[str]) -> str | None:
    """Text, as trec_eval compares ids. ViDoRe stores them as numbers."""
    return next((as_text(row.take(name), name) for name in names if row.fields.get(name) is not None), None)


def _judgement(row: Row) -> tuple[str, str, int]:
    query, document = _id(row, ("query-id", "query_id")), _id(row, ("corpus-id", "corpus_id"))
    if query is None or document is None:
        raise RowError(f"expected {HEADERS['qrels']}, got {brief(list(row.fields))}")
    if not (grade := as_number(row.take("score"), "score")).is_integer():
        raise RowError(f"score: expected a whole number, got {grade}")
    return query, document, int(grade)


def _content(row: Row, role: str) -> dict[str, Any]:
    """What the model sees. A title goes before the text, as in BEIR."""
    fields = row.fields
    content = {name: row.take(name) for name in (*CONTENT_COLUMNS, *columns.SYSTEM) if fields.get(name)}
    if content.keys() & set(columns.MESSAGES):
        return content
    column = next((name for name in TEXT_COLUMNS[role] if name in fields), None)
    if column is None and not content.keys() & set(CONTENT_COLUMNS):
        raise RowError(
            f"no text, image, video or messages; the {role} has {', '.join(fields) or 'nothing'}. "
            "Other names can be mapped with data.columns"
        )
    parts = [as_text(row.take(name), name) for name in ("title", column) if name and fields.get(name) is not None]
    return content | {"messages": [{"role": "user", "content": " ".join(parts).strip()}]}
