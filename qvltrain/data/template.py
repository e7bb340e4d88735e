"""Conversation to tokens and labels, in ChatML as ms-swift writes it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from qvltrain.config.data import DataConfig
from qvltrain.data.conversation import Conversation
from qvltrain.data.media import Picture, open_picture
from qvltrain.data.sequence import MediaSpan, TokenSequence
from qvltrain.data.tokenizer import Tokenizer
from qvltrain.errors import RowError
from qvltrain.model.source import Source


@dataclass(frozen=True)
class Control:
    """A special token. Only the template makes these, so no text can."""

    name: str


START, END, END_OF_TEXT = Control("<|im_start|>"), Control("<|im_end|>"), Control("<|endoftext|>")
VISION_START, VISION_END = Control("<|vision_start|>"), Control("<|vision_end|>")

# Text, a control token, ready token ids or a picture; and its weight as a label.
Piece = tuple[str | Control | list[int] | Picture, float]


class Template:
    def __init__(self, source: Source, config: DataConfig) -> None:
        self.config = config
        self.architecture = source.architecture
        self.tokenizer = Tokenizer(source.folder)
        vision = self.architecture.vision
        self.token_side = 0 if vision is None else vision.patch * vision.merge

    @property
    def stop_ids(self) -> list[int]:
        return [self.tokenizer.id_of(token.name) for token in (END, END_OF_TEXT)]

    def dialogue(self, conversation: Conversation) -> TokenSequence:
        """With the assistant's turns as labels."""
        return self.assemble(list(self.pieces(conversation)), conversation.channel)

    def prompt(self, conversation: Conversation, ending: Sequence[Piece] = ()) -> TokenSequence:
        """Without labels, and followed by the opening of the assistant's turn and `ending`."""
        pieces: list[Piece] = [(content, 0.0) for content, _ in self.pieces(conversation)]
        return self.assemble([*pieces, (START, 0.0), ("assistant\n", 0.0), *ending], conversation.channel)

    def pieces(self, conversation: Conversation) -> Iterator[Piece]:
        """Every turn, closed."""
        system = self.config.system if conversation.system is None else conversation.system
        if system:
            yield from [(START, 0.0), (f"system\n{system}", 0.0), (END, 0.0), ("\n", 0.0)]
        pictures = self._open_pictures(conversation)
        untagged = len(pictures) - sum(m.text.count("<image>") for m in conversation.messages if m.role == "user")
        for number, message in enumerate(conversation.messages):
            yield from [(START, 0.0), (f"{message.role}\n", 0.0)]
            if message.role == "assistant":
                yield from [(message.text, message.weight), (END, message.weight), ("\n", message.weight)]
                continue
            text = "<image>" * max(0, untagged) * (number == 0) + message.text
            while pictures and "<image>" in text:
                before, _, text = text.partition("<image>")
                yield from [(before, 0.0), (VISION_START, 0.0), (pictures.pop(0), 0.0), (VISION_END, 0.0)]
            yield from [(text, 0.0), (END, 0.0), ("\n", 0.0)]

    def assemble(self, pieces: Sequence[Piece], channel: str | None = None) -> TokenSequence:
        """Neighbouring texts of equal weight are tokenised as one."""
        joined: list[Piece] = []
        for content, weight in pieces:
            if isinstance(content, str) and joined and isinstance(joined[-1][0], str) and joined[-1][1] == weight:
                joined[-1] = (joined[-1][0] + content, weight)
            elif content != "":
                joined.append((content, weight))
        encoded = iter(self.tokenizer.encode([content for content, _ in joined if isinstance(content, str)]))

        ids: list[int] = []
        lengths, spans = [], []
        for content, _ in joined:
            start = len(ids)
            if isinstance(content, str):
                ids += next(encoded)
            elif isinstance(content, Control):
                ids.append(self.tokenizer.id_of(content.name))
            elif isinstance(content, list):
                ids += content
            else:
                spans.append(MediaSpan(start, *(side // self.token_side for side in content.size), content))
                ids += [self.tokenizer.id_of("<|image_pad|>")] * spans[-1].tokens
            lengths.append(len(ids) - start)
        weights = np.repeat(np.array([weight for _, weight in joined], np.float32), lengths)
        sequence = TokenSequence(np.array(ids, np.int64), weights, spans, channel)
        self._check_ids(sequence.ids)
        return sequence

    def limit_length(self, sequence: TokenSequence) -> TokenSequence:
        if len(sequence) > self.config.max_length:
            pictures = sum(span.tokens for span in sequence.spans)
            advice = f"; {pictures} of them are pictures, which data.image_max_tokens shrinks" if pictures else ""
            raise RowError(f"{len(sequence)} tokens exceed data.max_length ({self.config.max_length}){advice}")
        return sequence

    def _check_ids(self, ids: np.ndarray) -> None:
        vocabulary = self.architecture.text.vocabulary
        outside = ids[(ids < 0) | (ids >= vocabulary)]
        if len(outside):
            raise RowError(f"token id {outside[0]} is out of range for the model's vocabulary of {vocabulary}")

    def _open_pictures(self, conversation: Conversation) -> list[Picture]:
        if conversation.images and self.architecture.vision is None:
            raise RowError("the row has pictures, but model.path is a text-only model")
        budget = self.config.image_min_tokens, self.config.image_max_tokens
        return [open_picture(image, conversation.folder, self.token_side, *budget) for image in conversation.images]
