"""The checkpoint's tokenizer, set up so that text can never spell a control token."""

import bisect
import dataclasses
import itertools
import json
import os
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

import tokenizers

from qvltrain.data.cache import cache_name, code_digest, file_stamp, writing
from qvltrain.data.chat.pieces import CONTROLS
from qvltrain.data.chat.style import ChatStyle, read_style
from qvltrain.data.chat.words import WordMemory, splits_at_words
from qvltrain.data.collector import collector_paused
from qvltrain.errors import RowError, UserError
from qvltrain.models.source import SIDE_FILE_PATTERNS, Source
from qvltrain.models.vocabulary import load_tokenizer

GROUNDING_MARKERS = {f"<|{kind}_{side}|>" for kind in ("object_ref", "box", "quad") for side in ("start", "end")}


class Tokenizer:
    def __init__(self, source: Source, as_released: bool = False, cache: Path | None = None) -> None:
        """Special tokens outside the chat format are words like any other. In release 0.1.0, only box markers were.

        transformers takes seconds to build one, so it comes from the folder `cache` if `store` has put it there.
        """
        # Worker processes are our parallelism, and the library's threads do not survive a fork.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        self.folder = source.folder
        self.cache_file = cache and cache / f"tokenizer-{_cache_key(source, as_released)}.jsonl"
        self.is_stored = self._read_stored()
        if not self.is_stored:
            with collector_paused():
                self._build(source, as_released)

    def store(self) -> Path:
        """Returns its file in the cache."""
        assert self.cache_file is not None
        if not self.is_stored:
            notes = {"style": dataclasses.asdict(self.style), "by_words": self.words is not None}
            with writing(self.cache_file) as file:
                file.write(f"{json.dumps(notes)}\n{self.backend.to_str()}".encode())
            self.is_stored = True
        return self.cache_file

    def _read_stored(self) -> bool:
        if self.cache_file is None:
            return False
        try:
            first_line, _, description = self.cache_file.read_bytes().partition(b"\n")
            notes, self.backend = json.loads(first_line), tokenizers.Tokenizer.from_buffer(description)
        except (OSError, ValueError):  # It is missing or damaged.
            return False
        self.style = ChatStyle(**notes["style"] | {"controls": tuple(notes["style"]["controls"])})
        self.words = WordMemory() if notes["by_words"] else None
        return True

    def _build(self, source: Source, as_released: bool) -> None:
        loaded = load_tokenizer(self.folder, source.architecture.new_tokens)
        description = json.loads(loaded.backend_tokenizer.to_str())
        reserved = {*(control.name for control in CONTROLS), loaded.bos_token, loaded.eos_token, loaded.pad_token}
        for token in description["added_tokens"]:
            name = token["content"]
            token["special"] = token["special"] and name not in GROUNDING_MARKERS if as_released else name in reserved
        controls = tuple(token["content"] for token in description["added_tokens"] if token["special"])
        try:
            self.style = read_style(loaded, source, controls)
        except Exception as error:
            raise UserError(f"model.path: cannot use the chat template in {self.folder}: {error}") from None
        description["padding"] = description["truncation"] = description["post_processor"] = None
        self.backend = tokenizers.Tokenizer.from_str(json.dumps(description))
        self.words = WordMemory() if splits_at_words(description) else None

    def encode(self, texts: list[str]) -> list[list[int]]:
        if self.words is None:
            return self._encode_whole(texts)
        return [self.words.encode(text, self._encode_whole) for text in texts]

    def encode_joined(self, texts: Sequence[str]) -> list[list[int]]:
        """The ids of the texts as one, divided among them. A token that spans two goes to the later."""
        *leading, ids = self.encode([*texts[:-1], "".join(texts)])
        known = list(itertools.chain(*leading))
        if ids[: len(known)] == known:
            return [*leading, ids[len(known) :]]
        # Offsets are slow to get, and seldom needed.
        self.backend.encode_special_tokens = True
        ends = [end for _, end in self.backend.encode("".join(texts)).offsets]
        cuts = [bisect.bisect_right(ends, edge) for edge in itertools.accumulate(map(len, texts[:-1]))]
        return [ids[start:stop] for start, stop in itertools.pairwise([0, *cuts, len(ids)])]

    def encode_trusted(self, text: str) -> list[int]:
        """As transformers does, where text spells control tokens."""
        self.backend.encode_special_tokens = False
        return self.backend.encode(text).ids

    def _encode_whole(self, texts: list[str]) -> list[list[int]]:
        # Set on each call, because pickling loses it.
        self.backend.encode_special_tokens = True
        try:
            for text in texts:
                text.encode()
        except UnicodeEncodeError as error:
            raise RowError(f"the text holds half of a character: {error.object[error.start]!r}") from None
        return [encoding.ids for encoding in self.backend.encode_batch_fast(texts)]

    def decode(self, ids: list[int], control_tokens: bool = False) -> str:
        return self.backend.decode(ids, skip_special_tokens=not control_tokens)

    def id_of(self, token: str) -> int:
        token_id = self.backend.token_to_id(token)
        if token_id is None:
            raise UserError(f"model.path: the tokenizer in {self.folder} has no {token}, which the chat format needs")
        return token_id


def _cache_key(source: Source, as_released: bool) -> str:
    files = [path for pattern in (*SIDE_FILE_PATTERNS, "*/*.jinja") for path in sorted(source.folder.glob(pattern))]
    stamps = {str(path): file_stamp(path) for path in files}
    versions = [metadata.version("transformers"), tokenizers.__version__]
    code = code_digest("data/chat/*.py", "models/vocabulary.py")
    return cache_name(stamps, versions, code, repr(source.architecture), as_released)
