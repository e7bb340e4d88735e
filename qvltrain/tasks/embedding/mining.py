"""Hard negatives: for each query, the nearest documents that are not known or likely to answer it."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from qvltrain.data.batches.index import Index
from qvltrain.data.chat.template import Template
from qvltrain.data.files.corpus import CorpusRow
from qvltrain.data.files.rows import Row
from qvltrain.data.media.locate import Locator
from qvltrain.errors import UserError
from qvltrain.tasks.embedding.collect import Collected
from qvltrain.tasks.embedding.search import MISSING
from qvltrain.tasks.retrieval.rows import SHARED_COLUMNS, documents_of, parse_side

# Other columns that are read become messages and lists of media. These stay as they are.
KEPT_COLUMNS = (*SHARED_COLUMNS, "tools", "objects")


@dataclass
class _Known:
    """What all rows with one query say of it."""

    positives: set[int] = field(default_factory=set)
    documents: set[int] = field(default_factory=set)


def hard_negatives(
    collected: Collected, starts: np.ndarray, candidates: tuple[str, ...], count: int, margin: float
) -> dict[int, list[int]]:
    """For each row with a query, the numbers of its new negatives, nearest first. Every rank must call this.

    The sequences of a row begin at its entry of `starts`. Negatives come from those whose role is in `candidates`.
    """
    vectors, originals, roles = collected
    known: dict[int, _Known] = defaultdict(_Known)
    query_of = {row: int(originals[start]) for row, start in enumerate(starts[:-1]) if roles[start] == "query"}
    for row, query in query_of.items():
        for number in range(starts[row] + 1, starts[row + 1]):
            known[query].documents.add(int(originals[number]))
            if roles[number] == "positive":
                known[query].positives.add(int(originals[number]))
    pool = np.unique(originals[np.isin(roles, candidates)])
    if not (known and len(pool)):
        raise UserError(f"{'--corpus' if known else '--input'}: no usable row")
    place_of = {number: place for place, number in enumerate(pool.tolist())}

    queries = np.array(list(known))
    # Where a query has only unrelated documents, nothing above those is safe to take.
    bounds = [list(facts.positives or facts.documents) for facts in known.values()]
    sizes = np.array(list(map(len, bounds)))
    cosines = vectors.cosines(queries.repeat(sizes), np.concatenate(bounds))
    weakest = np.minimum.reduceat(cosines, sizes.cumsum() - sizes)
    excluded = [[place_of[n] for n in (query, *facts.documents) if n in place_of] for query, facts in known.items()]
    _, places = vectors.search(queries, pool, min(count, len(pool)), ceilings=weakest - margin, excluded=excluded)
    found = {query: pool[hits[hits != MISSING]].tolist() for query, hits in zip(known, places)}
    return {row: found[query] for row, query in query_of.items()}


def mined_rows(index: Index, negatives: dict[int, list[int]], template: Template) -> Iterator[dict[str, Any]]:
    """Training rows that can lie in any folder. A row's own negatives stay, before the new ones."""
    for number, found in negatives.items():
        row = index.read(number)
        documents = [(role, document) for role, _, document in documents_of(row, None, None)]
        documents += [("negative", _document(index, sequence)) for sequence in found]
        query = {name: value for name, value in _portable(row, template).items() if value}
        fields = {name: row.fields[name] for name in row.fields if name not in row.taken or name in KEPT_COLUMNS}
        fields |= query
        for role in ("positive", "negative"):
            sides = [_portable(document, template) for its_role, document in documents if its_role == role]
            for kind in ("messages", "images", "videos"):
                if any(values := [side[kind] for side in sides]):
                    fields[f"{role}_{kind}"] = values
        yield fields


def _document(index: Index, sequence: int) -> Row:
    number = int(index.starts.searchsorted(sequence, side="right")) - 1
    row, part = index.read(number), sequence - index.starts[number]
    # The first sequence with this input may be another row's query.
    return row if isinstance(row, CorpusRow) or not part else documents_of(row, None, None)[part - 1][2]


def _portable(side: Row, template: Template) -> dict[str, list[Any]]:
    conversation = parse_side(side)
    locator = template.locator(conversation)
    system = [] if conversation.system is None else [{"role": "system", "content": conversation.system}]
    return {
        "messages": system + [{"role": message.role, "content": message.text} for message in conversation.messages],
        "images": _absolute(conversation.images, locator, "picture"),
        "videos": _absolute(conversation.videos, locator, "video"),
    }


def _absolute(reference: Any, locator: Locator, kind: str) -> Any:
    """With each file's path made absolute. URLs and bytes stay as they are."""
    if isinstance(reference, list):
        return [_absolute(item, locator, kind) for item in reference]
    if isinstance(reference, dict):
        keys = () if reference.get("bytes") else ("path", "url", "frames")
        return reference | {key: _absolute(reference[key], locator, kind) for key in keys if reference.get(key)}
    file = locator.locate(reference, kind)
    return file.identity if file.identity == file.content else reference
