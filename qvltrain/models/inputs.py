"""What the model takes: one flat token stream, built whole on the host by `qvltrain.data.batches.collate`."""

import dataclasses
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from qvltrain.models.routing import Routing
from qvltrain_kernels.attention import Segments
from qvltrain_kernels.branches import Branches


class PassSize(NamedTuple):
    """What decides a pass's memory: the tokens and patches of the fullest rank in its sequence-parallel group."""

    tokens: int
    patches: int
    expanded: int = 0  # If the pass shares prefixes: the tokens of its whole sequences, over the ranks of that group.


class Tensors:
    """Moves the tensors of a dataclass together."""

    def to(self, device: torch.device) -> Self:
        return self._map(lambda tensor: tensor.to(device, non_blocking=True))

    def pin_memory(self) -> Self:
        return self._map(lambda tensor: tensor.pin_memory())

    def _map(self, move: Callable[[Tensor], Tensor]) -> Self:
        def moved(value: Any) -> Any:
            if isinstance(value, dict):
                return {name: moved(item) for name, item in value.items()}
            if isinstance(value, list) and value and isinstance(value[0], Tensors):
                return [moved(item) for item in value]
            if isinstance(value, Tensors):
                return value._map(move)
            return move(value) if isinstance(value, Tensor) else value

        instance: Any = self
        changes = {field.name: moved(getattr(self, field.name)) for field in dataclasses.fields(instance)}
        return dataclasses.replace(instance, **changes)


@dataclass
class Pictures(Tensors):
    """The pictures that this rank encodes, and where their features go."""

    patches: Tensor  # uint8 [patches, frames, patch, patch, 3]; one frame stands for all when every picture is a still
    geometry: dict[str, Tensor]  # each with a row for each patch; see `VisionShape.geometry`
    segments: Segments
    grids: list[tuple[int, int]]  # each segment's rows and columns, in tokens
    keys: list[Hashable]  # One per segment; equal keys mean equal pixels.
    sources: Tensor  # The features to send, in order of the rank that holds their token; a feature may recur.
    send_counts: list[int]
    receive_counts: list[int]
    slots: Tensor  # The local token of each received feature.


@dataclass
class Targets(Tensors):
    """The local tokens that a loss looks at; for a language-model loss, those whose next token is labelled."""

    index: Tensor  # among the local tokens
    label: Tensor  # the next token's id
    weight: Tensor
    sequence: Tensor  # which of the micro-batch's sequences
    channel: Tensor
    values: dict[str, Tensor]  # from `TokenSequence.values`


@dataclass
class Sharing(Tensors):
    """Between a stream that holds shared prefixes once and its expansion, in which every sequence is whole."""

    branches: Branches  # the stream's own layout, for kernels that need no expansion
    sources: Tensor  # for each place of the expansion, its token in the stream
    places: Tensor  # for each token of the stream, its first place in the expansion
    copies: Tensor  # all places, in the order of their tokens
    first_copies: Tensor  # for each token, where its places start in `copies`


@dataclass
class MicroBatch(Tensors):
    """One forward pass. Under sequence parallelism `segments` and `sharing` span the group; the rest is this rank's."""

    ids: Tensor
    positions: Tensor  # [tokens, 3]: time, row, column
    segments: Segments  # the whole sequences; the last includes any padding
    pictures: Pictures | None
    targets: Targets
    keys: list[tuple[int, int]]  # each sequence's row, and its number within that row
    local_tokens: int  # without padding
    size: PassSize
    sharing: Sharing | None = None  # With it the stream is shorter than `segments`.
    picks: Tensor | None = None  # [tokens, layers, k]: experts that the routers must take, where not negative
    routing: Routing | None = None  # The step loop adds it, for a mixture of experts.
