"""Conversation to tokens and labels, by the checkpoint's chat template or by ms-swift's."""

import dataclasses
import functools
import itertools
import logging
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from qvltrain.config.data import DataConfig
from qvltrain.data.cache import cache_folder
from qvltrain.data.chat.chat_form import entry_of
from qvltrain.data.chat.checkpoint_writer import REMEDY, CheckpointWriter
from qvltrain.data.chat.conversation import Conversation
from qvltrain.data.chat.grounding import box_text, name_text, place_boxes
from qvltrain.data.chat.messages import Message
from qvltrain.data.chat.pieces import (
    END,
    END_OF_TEXT,
    IMAGE_PAD,
    OBJECT_TAGS,
    TAGS,
    VIDEO_PAD,
    VISION_END,
    VISION_START,
    Control,
    Fillings,
    Piece,
)
from qvltrain.data.chat.sequence import MediaSpan, TokenSequence
from qvltrain.data.chat.swift_qwen3_5 import Qwen35SwiftWriter
from qvltrain.data.chat.swift_writer import SwiftWriter
from qvltrain.data.chat.tokenizer import Tokenizer
from qvltrain.data.chat.truncation import cut_text, shrink_media
from qvltrain.data.media.locate import Locator
from qvltrain.data.media.options import media_options
from qvltrain.data.media.pictures import Picture, open_picture
from qvltrain.data.media.video import PAIR, Clip, open_clip
from qvltrain.errors import RowError, UserError
from qvltrain.models.source import Source

log = logging.getLogger(__name__)

# Limits on one conversation before it is cut to length. They rise with `data.max_length`.
MAX_CHARACTERS = 2**22
MAX_TOKENS = 2**24
CHARACTERS_PER_TOKEN = 16


class Template:
    def __init__(self, source: Source, config: DataConfig, as_released: bool = False) -> None:
        self.config = config
        self.architecture = source.architecture
        self.tokenizer = Tokenizer(source, as_released, cache_folder(config))
        self._chatml = SwiftWriter(config, self.tokenizer.style)
        vision = self.architecture.vision
        self.token_side = 0 if vision is None else vision.patch * vision.merge
        self._roots = [Path(config.media_root).expanduser().absolute()] if config.media_root else []
        if self._roots and not self._roots[0].is_dir():
            raise UserError(f"data.media_root: {config.media_root} is not a folder")
        self._downloads = cache_folder(config) / "media"

    @functools.cached_property
    def writer(self) -> CheckpointWriter | SwiftWriter:
        """Chosen at first use, because embedders and rerankers need no chat template."""
        style, folder = self.tokenizer.style, self.tokenizer.folder
        if self.config.template == "swift":
            return self._swift_writer()
        if not style.templates:
            log.warning("model.path: %s has no chat template, so rows are written in ms-swift's ChatML", folder)
            return self._swift_writer()
        try:
            # The trial is of the template alone, without the run's additions.
            self._try(CheckpointWriter(DataConfig(), style))
            return CheckpointWriter(self.config, style)
        except RowError as error:
            raise UserError(f"model.path: cannot reproduce the chat template in {folder}: {error}; {REMEDY}") from None

    def _swift_writer(self) -> SwiftWriter:
        style = self.tokenizer.style
        if self.architecture.family.swift_template != "qwen3_5":
            return self._chatml
        if any("reasoning_effort" in template for template in style.templates.values()):
            raise UserError("data.template: ms-swift's template for Qwen3.8 is not reproduced; use checkpoint")
        return Qwen35SwiftWriter(self.config, dataclasses.replace(style, hybrid=True))

    def _try(self, writer: CheckpointWriter) -> None:
        messages = [Message(role, "Some words.") for role in ("user", "assistant") * 2]
        conversation = Conversation(messages)
        ids = self.assemble(writer.dialogue(conversation, self._fillings(conversation))).ids.tolist()
        if ids != self.tokenizer.encode_trusted(writer.style.render([entry_of([message]) for message in messages])):
            raise RowError("the tokenizer gives other ids for the whole text than for the text between control tokens")

    @property
    def stop_ids(self) -> list[int]:
        return [self.tokenizer.id_of(token.name) for token in (END, END_OF_TEXT)]

    def reply_prefix(self, conversation: Conversation) -> str:
        """The text with which a prompt begins the reply, such as the opening of a thought."""
        return self.writer.reply_prefix(conversation)

    def dialogue(self, conversation: Conversation) -> TokenSequence:
        """With the assistant's turns as labels."""
        return self.assemble(self.writer.dialogue(conversation, self._fillings(conversation)), conversation.channel)

    def prompt(self, conversation: Conversation, ending: Sequence[Piece] | None = None) -> TokenSequence:
        """Without labels, and followed by the opening of the assistant's turn and `ending`, or else `reply_prefix`."""
        pieces = self.writer.prompt(conversation, self._fillings(conversation), ending)
        return self.assemble(pieces, conversation.channel)

    def fixed_prompt(self, conversation: Conversation, ending: Sequence[Piece]) -> TokenSequence:
        """A prompt in plain ChatML, whatever the chat template, as embedders and rerankers are served."""
        pieces = self._chatml.prompt(conversation, self._fillings(conversation), ending)
        return self.assemble(pieces, conversation.channel)

    def lost_thoughts(self, conversation: Conversation) -> int:
        """How many thoughts of labelled answers the checkpoint's template leaves out."""
        return self.writer.lost_thoughts(conversation) if isinstance(self.writer, CheckpointWriter) else 0

    def grounded(self, prompt: Conversation, answer: str) -> str:
        """An answer to the prompt as SFT would train it: with the names and boxes that the prompt's tags leave."""
        fillings = self._fillings(dataclasses.replace(prompt, videos=[]))
        read = self.writer.tagged_text(prompt)
        left = {tag: iter([*fillings[tag]][read.count(tag) :]) for tag in OBJECT_TAGS}
        return "".join(str(next(left[part], part)) if part in left else part for part in TAGS.split(answer))

    def assemble(self, pieces: Sequence[Piece], channel: str | None = None) -> TokenSequence:
        """Neighbouring texts are tokenised as one; by ms-swift, only those of equal weight."""
        most = max(MAX_CHARACTERS, CHARACTERS_PER_TOKEN * self.config.max_length)
        if (characters := sum(len(content) for content, _ in pieces if isinstance(content, str))) > most:
            raise RowError(f"its text has {characters:,} characters, and the limit is {most:,}")

        tokenised = list(self._tokenised(pieces))
        ids: list[int] = []
        spans: list[MediaSpan] = []
        lengths = []
        for content, _ in tokenised:
            start = len(ids)
            if isinstance(content, Control):
                ids.append(self.tokenizer.id_of(content.name))
            elif isinstance(content, list):
                ids += content
            elif isinstance(content, Picture):
                self._add_placeholders(ids, spans, content, IMAGE_PAD)
            elif isinstance(content, Clip):
                self._add_clip(ids, spans, content)
            lengths.append(len(ids) - start)
        weights = np.repeat(np.array([weight for _, weight in tokenised], np.float32), lengths)
        sequence = TokenSequence(np.array(ids, np.int64), weights, spans, channel)
        self._check_ids(sequence.ids)
        return sequence

    def limit_length(self, sequence: TokenSequence, keep_end: int = 0) -> TokenSequence:
        """Apply `data.truncation`, which spares the last `keep_end` tokens. What still does not fit is a bad row."""
        limit, how = self.config.max_length, self.config.truncation
        if len(sequence) <= limit:
            return sequence
        fitted = sequence
        if how == "shrink" and sequence.spans:
            fitted = shrink_media(sequence, limit, self.token_side, self.config.image_min_tokens)
        elif how in ("left", "right"):
            fitted = cut_text(sequence, limit, how, keep_end, self.tokenizer, self.architecture.vision)
        if len(fitted) <= limit:
            return fitted
        advice = ""
        for kind, name, keys in ((Picture, "pictures", "image_max_tokens"), (Clip, "video", "video_total_tokens")):
            if tokens := sum(span.tokens for span in sequence.spans if isinstance(span.media, kind)):
                advice += f"; {tokens} of them are {name}, which data.{keys} shrinks"
        tried = "" if how == "none" else f", and data.truncation={how} cannot make them fit"
        raise RowError(f"{len(sequence)} tokens exceed data.max_length ({limit}){tried}{advice}")

    def locator(self, conversation: Conversation) -> Locator:
        return Locator([*self._roots, *map(Path.absolute, conversation.folders)], self._downloads)

    def _fillings(self, conversation: Conversation) -> Fillings:
        if (conversation.images or conversation.videos) and self.architecture.vision is None:
            kind = "pictures" if conversation.images else "video"
            raise RowError(f"the row has {kind}, but model.path is a text-only model")
        config, unit, options = self.config, self.token_side, conversation.options
        locator = self.locator(conversation)
        budget = unit, config.image_min_tokens, config.image_max_tokens
        pictures = [open_picture(item, locator, *budget, options | media_options(item)) for item in conversation.images]
        clips = [open_clip(item, locator, unit, config, options | media_options(item)) for item in conversation.videos]
        boxes, pictures = place_boxes(conversation.objects.boxes, pictures, self.architecture.vision)
        return {
            "<image>": deque(pictures),
            "<video>": deque(clips),
            "<ref-object>": deque(name_text(name, config.bbox_format) for name in conversation.objects.names),
            "<bbox>": deque(box_text(box, config.bbox_format) for box in boxes),
        }

    def _tokenised(self, pieces: Sequence[Piece]) -> Iterator[Piece]:
        """With ids in place of text, and before each clip its first timestamp, which is text like its neighbour."""
        apart = self.config.template == "swift"
        stamped: list[Piece] = []
        for content, weight in pieces:
            if isinstance(content, Clip) and (stamp := self._timestamps(content)[0]):
                stamped.append((self.tokenizer.encode([stamp])[0] if apart else stamp, 0.0))
            if content != "":
                stamped.append((content, weight))
        for is_text, run in itertools.groupby(stamped, lambda piece: isinstance(piece[0], str)):
            if not is_text:
                yield from run
                continue
            alike = itertools.groupby(run, lambda piece: piece[1])
            texts, weights = zip(*(("".join(str(text) for text, _ in group), weight) for weight, group in alike))
            encoded = self.tokenizer.encode(list(texts)) if apart else self.tokenizer.encode_joined(texts)
            yield from zip(encoded, weights)

    def _timestamps(self, clip: Clip) -> list[str]:
        vision = self.architecture.vision
        assert vision is not None
        return [vision.timestamp(seconds) for seconds in clip.pair_times]

    def _add_clip(self, ids: list[int], spans: list[MediaSpan], clip: Clip) -> None:
        """As one run of tokens, or else each pair of frames between delimiters of its own, after its timestamp."""
        vision = self.architecture.vision
        assert vision is not None
        opening, closing = self.tokenizer.id_of(VISION_START.name), self.tokenizer.id_of(VISION_END.name)
        ids.append(opening)
        if vision.positions_per_second is None:
            between = [[closing, *stamp, opening] for stamp in self.tokenizer.encode(self._timestamps(clip)[1:])]
            for pair, before in enumerate([[], *between]):
                ids += before
                self._add_placeholders(ids, spans, clip, VIDEO_PAD, pair * PAIR)
        else:
            for pair, time in enumerate(clip.pair_positions(vision.positions_per_second)):
                self._add_placeholders(ids, spans, clip, VIDEO_PAD, pair * PAIR, time)
        ids.append(closing)

    def _add_placeholders(
        self,
        ids: list[int],
        spans: list[MediaSpan],
        media: Picture | Clip,
        pad: Control,
        first_frame: int = 0,
        time: int | None = None,
    ) -> None:
        rows, columns = (side // self.token_side for side in media.size)
        if len(ids) + rows * columns > (most := max(MAX_TOKENS, self.config.max_length)):
            raise RowError(f"its media make more than {most:,} tokens")
        spans.append(MediaSpan(len(ids), rows, columns, media, first_frame, time))
        ids += [self.tokenizer.id_of(pad.name)] * (rows * columns)

    def _check_ids(self, ids: np.ndarray) -> None:
        vocabulary = self.architecture.text.vocabulary
        outside = ids[(ids < 0) | (ids >= vocabulary)]
        if len(outside):
            raise RowError(f"token id {outside[0]} is out of range for the model's vocabulary of {vocabulary}")
