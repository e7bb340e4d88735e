"""An embedder's predictions: the unit vector of each row's query, or of a row that is a lone text."""

import dataclasses

from torch import Tensor

from qvltrain.data.files import columns
from qvltrain.data.files.rows import Row
from qvltrain.data.values import as_text
from qvltrain.errors import RowError
from qvltrain.tasks.embedding.loss import shortened
from qvltrain.tasks.embedding.rows import embedder_prompt, is_blank
from qvltrain.tasks.predictor import Example
from qvltrain.tasks.retrieval.predict import PooledPredictor
from qvltrain.tasks.retrieval.rows import parse_side


class EmbeddingPredictor(PooledPredictor):
    columns = ("embedding",)

    def encode(self, row: Row) -> Example:
        fields = row.fields
        parts = [name for name in ("title", "text") if fields.get(name) is not None]
        if parts and not any(map(fields.get, (*columns.MESSAGES, *columns.QUERY, "anchor"))):
            # A corpus's document. Its title goes first, as in BEIR.
            text = " ".join(as_text(row.take(name), name) for name in parts)
            row = dataclasses.replace(row, fields=fields | {"messages": [{"role": "user", "content": text.strip()}]})
        side = parse_side(row)
        if is_blank(side):
            raise RowError("there is nothing to embed: no text, picture or video")
        return Example([embedder_prompt(self.template, side)])

    def pool(self, hidden: Tensor, head: Tensor) -> Tensor:
        return shortened(hidden.float(), hidden.shape[1])
