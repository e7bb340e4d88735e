"""The checkpoint's tokenizer, set up so that text can never spell a control token."""

import json
import os
from pathlib import Path

import tokenizers

from qvltrain.errors import UserError

# Special, yet part of what users write.
GROUNDING_MARKERS = {f"<|{kind}_{side}|>" for kind in ("object_ref", "box", "quad") for side in ("start", "end")}


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        from transformers import AutoTokenizer

        # Worker processes are our parallelism, and the library's threads do not survive a fork.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        if not any((folder / name).is_file() for name in ("tokenizer.json", "vocab.json")):
            raise UserError(f"model.path: {folder} has no tokenizer.json")
        try:
            description = json.loads(AutoTokenizer.from_pretrained(folder).backend_tokenizer.to_str())
        except Exception as error:
            raise UserError(f"model.path: cannot load the tokenizer in {folder}: {error}") from None
        for token in description["added_tokens"]:
            token["special"] = token["special"] and token["content"] not in GROUNDING_MARKERS
        description["padding"] = description["truncation"] = None
        self.folder = folder
        self.backend = tokenizers.Tokenizer.from_str(json.dumps(description))

    def encode(self, texts: list[str]) -> list[list[int]]:
        # Set on each call, because pickling loses it.
        self.backend.encode_special_tokens = True
        return [encoding.ids for encoding in self.backend.encode_batch_fast(texts, add_special_tokens=False)]

    def decode(self, ids: list[int], control_tokens: bool = False) -> str:
        return self.backend.decode(ids, skip_special_tokens=not control_tokens)

    def id_of(self, token: str) -> int:
        token_id = self.backend.token_to_id(token)
        if token_id is None:
            raise UserError(f"model.path: the tokenizer in {self.folder} has no {token}, which the chat format needs")
        return token_id
