"""Reads every row as training would, pixels included."""

import functools
import re
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from qvltrain.config import Config
from qvltrain.data.batches.index import BadRow, Index, load_indexes
from qvltrain.data.batches.workers import for_each_row
from qvltrain.data.chat.encoder import RowEncoder, encoder_for
from qvltrain.data.chat.grounding import GRID, parse_objects
from qvltrain.data.chat.sequence import TokenSequence
from qvltrain.data.media.pictures import Picture
from qvltrain.data.media.video import Clip
from qvltrain.errors import RowError

# These are meant to stand for something. In a row that the model sees they are seldom intended as text.
SUSPECT_TEXT = re.compile(r"<image>|<video>|<ref-object>|<bbox>|<\|(?:im_|vision_|image_|video_|endoftext)\w*\|>")
THOUGHT = re.compile("think|reasoning", re.IGNORECASE)
BOX_SLACK = 20  # thousandths of a side; boxes are often drawn a little past the edge


@dataclass(frozen=True)
class _Finding:
    pictures: tuple[int, ...] = ()  # the tokens of each
    clips: tuple[int, ...] = ()
    suspect: str | None = None
    fault: str | None = None
    lost_thoughts: int = 0
    kind: str | None = None


@dataclass
class Part:
    name: str
    index: Index  # as training starts with it
    usable: np.ndarray  # per row: whether its media decode too
    has_video: np.ndarray
    pictures_per_row: np.ndarray
    picture_tokens: Counter[int] = field(default_factory=Counter)
    clip_tokens: Counter[int] = field(default_factory=Counter)
    kinds: Counter[str] = field(default_factory=Counter)  # usable rows of each of the encoder's
    bad_rows: list[BadRow] = field(default_factory=list)
    suspect_rows: list[BadRow] = field(default_factory=list)
    lost_thoughts: Counter[str] = field(default_factory=Counter)  # by file and line


@dataclass
class Survey:
    encoder: RowEncoder
    indexes: tuple[Index, Index]
    parts: list[Part]  # the training rows, and the validation rows if there are any


def survey_data(config: Config) -> Survey:
    config.write_demo()
    encoder = encoder_for(config)
    indexes = load_indexes(encoder, survey=True)
    parts = [_survey_part(name, index, encoder) for name, index in zip(("train", "val"), indexes) if index.files]
    return Survey(encoder, indexes, parts)


def _survey_part(name: str, index: Index, encoder: RowEncoder) -> Part:
    # A row that sampling repeats is read once.
    addresses = np.stack([index.rows["file"], index.rows["offset"]], axis=1)
    _, distinct, copy_of, copies = np.unique(
        addresses, axis=0, return_index=True, return_inverse=True, return_counts=True
    )
    usable, has_video, pictures = (np.zeros(len(distinct), kind) for kind in (bool, bool, int))
    part = Part(name, index, usable, has_video, pictures, bad_rows=[*index.skipped])
    examine = functools.partial(_examine, index, encoder)
    for number, (row, found) in enumerate(for_each_row(examine, distinct, encoder.config.data, f"Reading data.{name}")):
        part.usable[number], part.has_video[number] = found.fault is None, bool(found.clips)
        part.pictures_per_row[number] = len(found.pictures)
        for counter, sizes in ((part.picture_tokens, found.pictures), (part.clip_tokens, found.clips)):
            for tokens in sizes:
                counter[tokens] += int(copies[number])
        if found.kind is not None:
            part.kinds[found.kind] += int(copies[number])
        if found.fault is not None:
            part.bad_rows.append(BadRow(*index.place(row), found.fault))
        if found.suspect is not None:
            part.suspect_rows.append(BadRow(*index.place(row), found.suspect))
        if found.lost_thoughts:
            part.lost_thoughts[index.file_and_line(row)] = found.lost_thoughts
    copy_of = copy_of.reshape(-1)
    part.usable, part.has_video = part.usable[copy_of], part.has_video[copy_of]
    part.pictures_per_row = part.pictures_per_row[copy_of]
    return part


def _examine(index: Index, encoder: RowEncoder, row: int) -> _Finding:
    try:
        stored = index.read(row)
        fields, spelled, kind = stored.fields, repr(stored.fields), encoder.kind(stored)
        lost_thoughts = encoder.lost_thoughts(stored) if THOUGHT.search(spelled) else 0
        if not index.sizes(row)["patches"].any() and not SUSPECT_TEXT.search(spelled):
            return _Finding(lost_thoughts=lost_thoughts, kind=kind)
        sequences = index.encode(row, encoder)
        spans = [span for sequence in sequences for span in sequence.spans if span.first_frame == 0]
        for media in {span.media for span in spans}:
            media.load()
        stray_box = _stray_box(fields.get("objects"), sequences[0])
    except RowError as error:
        return _Finding(fault=str(error))
    # Decoding drops real control tokens, so any that are left are text.
    texts = (encoder.template.tokenizer.decode(sequence.ids.tolist()) for sequence in sequences)
    text = next((found[0] for text in texts if (found := SUSPECT_TEXT.search(text))), None)
    return _Finding(
        tuple(span.tokens for span in spans if not isinstance(span.media, Clip)),
        tuple(span.tokens * len(span.media.pair_times) for span in spans if isinstance(span.media, Clip)),
        f"the model reads {text} as plain text" if text else stray_box,
        lost_thoughts=lost_thoughts,
        kind=kind,
    )


def _stray_box(objects: object, sequence: TokenSequence) -> str | None:
    """What boxes look like when they are in other units than `bbox_type` says."""
    sizes = [span.media.source_size for span in sequence.spans if isinstance(span.media, Picture)]
    for box in parse_objects(objects).boxes:
        if not all(-BOX_SLACK <= number <= GRID + BOX_SLACK for number in box.on_grid(sizes)):
            return "a box reaches beyond its picture; objects.bbox is in pixels, or from 0 to 1 with bbox_type norm1"
        if box.in_pixels and 0 < max(box.numbers) <= 1:
            return "a box lies within the first pixel; for numbers from 0 to 1, set objects.bbox_type to norm1"
    return None
