"""The whole model: a plain module whose forward takes one flat micro-batch."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from qvltrain.models.family import Architecture
from qvltrain.models.inputs import MicroBatch, Pictures
from qvltrain.models.layers.backends import Attention
from qvltrain.models.layers.block import Block, blocks_of
from qvltrain.models.layers.linear import Embedding
from qvltrain.models.layers.sublayer import Context, Decoding, SequenceGroup
from qvltrain.models.picture_cache import PictureCache
from qvltrain_kernels.attention import Segments, attention_reference
from qvltrain_kernels.pointwise import Pointwise

# (final hidden states of the local tokens, the output matrix) -> whatever the task wants of the pass
Head = Callable[[Tensor, Tensor], Any]


class TargetHead:
    """A head that takes the targets' hidden states alone. The last block can then skip most of its work."""

    def __init__(self, batch: MicroBatch, head: Head) -> None:
        self.index, self.head = batch.targets.index, head

    def __call__(self, hidden: Tensor, weight: Tensor) -> Any:
        return self.head(hidden.index_select(0, self.index), weight)


class Network(nn.Module):
    def __init__(self, architecture: Architecture, with_head: bool = True) -> None:
        super().__init__()
        self.architecture = architecture
        family, text, vision = architecture.family, architecture.text, architecture.vision
        self.visual = None if vision is None else family.build_tower(vision)
        self.language = family.build_decoder(text)
        # A tied head is no parameter of its own, so nothing can untie it.
        self.lm_head = Embedding(text.vocabulary, text.hidden) if with_head and not text.tied else None
        self.ops = Pointwise()
        self.attention: Attention = attention_reference
        self.sequence_group: SequenceGroup | None = None
        self.picture_cache: PictureCache | None = None  # Only where vision and aligner are both frozen.

    @property
    def head_weight(self) -> Tensor:
        return (self.language.embed_tokens if self.lm_head is None else self.lm_head).matrix()

    def blocks(self) -> list[Block]:
        return blocks_of(self)

    def forward(self, batch: MicroBatch, head: Head, decoding: Decoding | None = None) -> Any:
        """`head` runs in here because a sharded output matrix is whole only during forward."""
        assert decoding is None or batch.sharing is None, "a prefill fills the cache of each prompt from its own tokens"
        wanted = head.index if isinstance(head, TargetHead) else None
        context = self.context(
            batch.positions, batch.segments, decoding=decoding, wanted=wanted,
            sharing=batch.sharing, routing=batch.routing, picks=batch.picks,
        )  # fmt: skip
        if batch.pictures is None:
            hidden = self.language(batch.ids, context)
        else:
            pictures = batch.pictures
            hidden = self.language(batch.ids, context, pictures.slots, self.features(pictures, self.encode).unbind(1))
        return head(hidden, self.head_weight)

    def context(self, positions: Tensor, segments: Segments, **further: Any) -> Context:
        angles = self.language.angles(positions)
        return Context(*angles, segments, self.attention, self.ops, self.sequence_group, **further)

    def decode(self, ids: Tensor, positions: Tensor, decoding: Decoding) -> Tensor:
        """The final hidden state of one new token for each sequence."""
        angles = self.language.angles(positions[:, None].expand(-1, 3))
        return self.language(ids, Context(*angles, Segments([len(ids)]), self.attention, self.ops, decoding=decoding))

    def features(self, pictures: Pictures, encode: Callable[[Pictures], Tensor]) -> Tensor:
        """The features of this rank's picture tokens. A stand-in picture yields none, but stays in the graph."""
        cache = self.picture_cache
        features = encode(pictures) if cache is None else cache.features(pictures, encode)
        features = features.index_select(0, pictures.sources)
        if self.sequence_group is None:
            return features
        return self.sequence_group.exchange(features, pictures.send_counts, pictures.receive_counts)

    def encode(self, pictures: Pictures) -> Tensor:
        assert self.visual is not None
        return self.visual(pictures, self.attention, self.ops)


def part_of(name: str) -> str:
    """Every parameter belongs to exactly one of vision, aligner and language."""
    if name.startswith(("visual.merger.", "visual.deepstack_merger_list.")):
        return "aligner"
    return "vision" if name.startswith("visual.") else "language"
