"""An embedder's rows: a sequence for the query, and one for each document."""

import dataclasses
import unicodedata
from typing import Any

from qvltrain.config.data import DataConfig
from qvltrain.data.batches.index import Index
from qvltrain.data.chat.conversation import Conversation
from qvltrain.data.chat.encoder import RowEncoder
from qvltrain.data.chat.pieces import END_OF_TEXT
from qvltrain.data.chat.sequence import TokenSequence
from qvltrain.data.chat.template import Template
from qvltrain.data.files.corpus import CorpusFolder, CorpusRow
from qvltrain.data.files.rows import Row
from qvltrain.data.files.sources import Entry
from qvltrain.errors import RowError, UserError
from qvltrain.tasks.embedding.corpus import JudgedCorpus
from qvltrain.tasks.embedding.spec import EmbeddingConfig
from qvltrain.tasks.retrieval.rows import (
    documents_of,
    in_role,
    naming,
    only_text,
    parse_side,
    pooled,
    refuse_idle_label,
)

EMBEDDER_INSTRUCTION = "Represent the user's input."


def is_punctuation(character: str) -> bool:
    return unicodedata.category(character).startswith("P")


def is_blank(side: Conversation) -> bool:
    return not (side.images or side.videos or any(message.text for message in side.messages))


def embedder_prompt(template: Template, conversation: Conversation) -> TokenSequence:
    """The tokens whose last one is pooled."""
    instruction = template.config.system if conversation.system is None else conversation.system
    if template.architecture.vision is None:
        text = only_text(conversation, "a text-only embedder")
        if conversation.images or conversation.videos:
            raise RowError("the row has pictures or videos, but the model is text-only")
        text = f"{instruction} {text}" if instruction else text
        return pooled(template, template.assemble([(text, 0.0), (END_OF_TEXT, 0.0)], conversation.channel))
    messages = list(conversation.messages)
    answer = messages.pop().text if len(messages) > 1 and messages[-1].role == "assistant" else ""
    system = EMBEDDER_INSTRUCTION if instruction is None else instruction
    if template.config.template == "checkpoint":
        # Qwen's wrapper for its multimodal embedders makes a sentence of the instruction.
        system = system.strip()
        system += "." if system and not is_punctuation(system[-1]) else ""
    asked = dataclasses.replace(conversation, messages=messages, system=system)
    return pooled(template, template.fixed_prompt(asked, [(answer, 0.0), (END_OF_TEXT, 0.0)]))


def corpus_folder(data: DataConfig) -> CorpusFolder | None:
    """Where `data.val` names one."""
    folder = next(filter(None, (CorpusFolder.of(source, data) for source in data.val)), None)
    if folder is not None and len(data.val) > 1:
        raise UserError(f"data.val: a corpus with qrels, {folder.name}, must be its only entry")
    return folder


class EmbeddingEncoder(RowEncoder):
    """The query, then its positives, then its negatives; or a corpus's lone query or document."""

    uses_chat_template = False

    def entries(self, part: str) -> list[Entry]:
        folder = corpus_folder(self.config.data) if part == "val" else None
        if folder is None:
            return super().entries(part)
        queries = folder.queries()
        if not any(address for file in queries.files for address in file.addresses()):
            example = next(iter(folder.judgements()))
            raise UserError(f"data.val: no query in {queries.name} has an id of the qrels, such as {example}")
        return [queries, folder.documents()]

    def encode(self, row: Row) -> list[TokenSequence]:
        if isinstance(row, CorpusRow):
            side = parse_side(row)
            return [in_role(embedder_prompt(self.template, side), "blank" if is_blank(side) else row.role, 0.0)]
        settings: EmbeddingConfig = self.config.settings
        label = self._label(row.take("label"))
        sequences = [in_role(embedder_prompt(self.template, parse_side(row)), "query", 0.0)]
        for role, place, document in documents_of(row, settings.max_positives, settings.max_negatives):
            with naming(place):
                sequence = embedder_prompt(self.template, parse_side(document))
            sequences.append(in_role(sequence, role, label if role == "positive" else 0.0))
        return sequences

    def validation_warnings(self, index: Index) -> list[str]:
        folder = corpus_folder(self.config.data)
        return [] if folder is None else JudgedCorpus(index, folder.judgements(), self.config.settings).warnings()

    def settings(self) -> object:
        settings: EmbeddingConfig = self.config.settings
        return [settings.loss, settings.max_positives, settings.max_negatives]

    def _label(self, label: Any) -> float:
        loss = self.config.settings.loss
        if label is None:
            return 1.0
        if loss == "infonce":
            refuse_idle_label(label, "infonce", "set embedding.loss")
            return 1.0
        try:
            number = float(label)
        except (TypeError, ValueError, OverflowError):
            raise RowError(f"label: expected a number, got {label!r}") from None
        expected, fits = {
            "cosine_similarity": ("a cosine, from -1 to 1", -1 <= number <= 1),
            "contrastive": ("a number from 0 to 1", 0 <= number <= 1),
            "online_contrastive": ("0 or 1", number in (0, 1)),
        }[loss]
        if not fits:
            raise RowError(f"label: the loss {loss} expects {expected}, got {label!r}")
        return number
