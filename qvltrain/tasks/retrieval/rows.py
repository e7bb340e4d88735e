"""Rows of a query with its positives and negatives, as embedders and rerankers both read them."""

import contextlib
import dataclasses
import hashlib
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from qvltrain.data.chat.conversation import Conversation, parse_conversation
from qvltrain.data.chat.messages import role_of
from qvltrain.data.chat.sequence import TokenSequence
from qvltrain.data.chat.template import Template
from qvltrain.data.files import columns
from qvltrain.data.files.pairs import flat_documents, flat_query, is_flat
from qvltrain.data.files.rows import Row
from qvltrain.data.values import lowered
from qvltrain.errors import RowError

# What each document of a row has in common with its query.
SHARED_COLUMNS = ("channel", "chat_template_kwargs")


@dataclass
class RetrievalSequence(TokenSequence):
    role: str = "query"  # or positive, or negative; in a corpus, document or blank
    label: float = 0.0  # how well a document matches its query

    def identity(self) -> bytes:
        """Equal for equal inputs, in every process."""
        media = repr([span.media for span in self.spans if span.first_frame == 0]).encode()
        return hashlib.blake2b(self.ids.tobytes() + media, digest_size=16).digest()

    def digest(self) -> int:
        return zlib.crc32(f"{self.role} {self.label}".encode(), super().digest())


def parse_side(row: Row) -> Conversation:
    """A query or a document. A lone message is the user's, though reranker data gives documents to the assistant."""
    row = dataclasses.replace(row, fields=flat_query(row))
    messages = row.fields.get("messages")
    if isinstance(messages, list) and [role_of(one) for one in messages] in (["assistant"], ["system", "assistant"]):
        last = lowered(messages[-1])
        messages = [*messages[:-1], last | {"role" if "role" in last else "from": "user"}]
        row = dataclasses.replace(row, fields=row.fields | {"messages": messages})
    conversation = parse_conversation(row)
    if not any(row.fields.get(name) for name in columns.MESSAGES) and conversation.messages[-1].role == "assistant":
        # A column such as `answer` is no part of the query.
        conversation.messages.pop()
        row.taken.difference_update(columns.RESPONSE)
    return conversation


def refuse_idle_label(label: Any, reader: str, remedy: str) -> None:
    if label not in (None, 1, "1", "1.0"):
        raise RowError(
            f"label: {reader} takes every positive as a full match, and would ignore {label!r:.40}; "
            f"{remedy}, or rename the column with data.columns"
        )


def documents_of(row: Row, max_positives: int | None, max_negatives: int | None) -> list[tuple[str, str, Row]]:
    """Each document's role, its place in the row, and itself as a row."""
    shared = {name: row.fields[name] for name in SHARED_COLUMNS if name in row.fields}
    documents = []
    for role, limit in (("positive", max_positives), ("negative", max_negatives)):
        sides = flat_documents(row, role) if is_flat(row) else _conversations(row, role)
        if role == "positive" and not sides:
            raise RowError("positive_messages: the row has no positive, there or in a column positive or pos")
        for kind in ("images", "videos"):
            for (place, fields), media in zip(sides, _listed_media(row, role, kind, len(sides))):
                if media and fields.setdefault(kind, media) is not media:
                    raise RowError(f"{place} holds {kind}, and so does {role}_{kind}; keep one of the two")
        documents += [(role, place, dataclasses.replace(row, fields=shared | side)) for place, side in sides[:limit]]
    return documents


def _conversations(row: Row, role: str) -> list[tuple[str, dict[str, Any]]]:
    conversations = row.take(f"{role}_messages") or []
    if not isinstance(conversations, list) or not all(isinstance(item, list) for item in conversations):
        raise RowError(f"{role}_messages: expected a list of conversations, such as [[{{role, content}}]]")
    return [(f"{role}_messages[{number}]", {"messages": item}) for number, item in enumerate(conversations)]


def _listed_media(row: Row, role: str, kind: str, count: int) -> list[Any]:
    column = f"{role}_{kind}"
    media = row.take(column) or []
    if not isinstance(media, list) or not all(item is None or isinstance(item, list) for item in media):
        raise RowError(f"{column}: expected a list of lists, one for each conversation in {role}_messages")
    if len(media) != count and any(media):
        raise RowError(f"{column} has {len(media)} lists, but {role}_messages has {count}; give [] where there is none")
    return media


@contextlib.contextmanager
def naming(place: str) -> Iterator[None]:
    try:
        yield
    except RowError as error:
        raise RowError(f"{place}: {error}") from None


def only_text(conversation: Conversation, reader: str) -> str:
    if len(conversation.messages) != 1:
        raise RowError(f"{reader} takes one message beside the system prompt, got {len(conversation.messages)}")
    return conversation.messages[0].text


def pooled(template: Template, sequence: TokenSequence) -> TokenSequence:
    return dataclasses.replace(template.limit_length(sequence, keep_end=1), pooled=True)


def in_role(sequence: TokenSequence, role: str, label: float) -> TokenSequence:
    return RetrievalSequence(**vars(sequence), role=role, label=label)
