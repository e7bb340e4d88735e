"""The two halves of a block. Each states its own FLOPs and memory; a mixer also its decode cache and sequence split."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from qvltrain.models.inputs import Sharing
from qvltrain.models.layers.backends import Attention
from qvltrain.models.layers.host_stash import HostStash
from qvltrain.models.layers.linear import Linear, RecomputeInput
from qvltrain.models.layers.sharing import on_expansion
from qvltrain.models.routing import Routing
from qvltrain_kernels.attention import Segments
from qvltrain_kernels.decode import DecodeLayout
from qvltrain_kernels.pointwise import Pointwise


class SequenceGroup(Protocol):
    """The ranks that share one token stream."""

    size: int
    rank: int

    def to_heads(self, *tensors: Tensor) -> Sequence[Tensor]:
        """From this rank's tokens of all heads to all tokens of this rank's heads, each [tokens, heads, width]."""

    def to_tokens(self, tensor: Tensor) -> Tensor: ...

    def exchange(self, rows: Tensor, send_counts: list[int], receive_counts: list[int]) -> Tensor: ...


class Heirs(NamedTuple):
    """The sequences that go on from a prefill."""

    slots: Tensor
    prompts: Tensor  # for each, the number of its segment


@dataclass
class Decoding:
    """A pass that generates: either a prefill, or one new token for each sequence."""

    caches: list[Any]  # each layer's `Mixer.decode_cache`
    place: Tensor | DecodeLayout  # in the cache: of each token of a prefill, or of each sequence's tokens
    heirs: Heirs | None = None  # of a prefill
    picks: Tensor | None = None  # [sequences, layers, k], for the routers to fill


@dataclass
class Context:
    """What every block of a tower shares in one pass."""

    cos: Tensor
    sin: Tensor
    segments: Segments
    attention: Attention
    ops: Pointwise
    sequence_group: SequenceGroup | None = None
    decoding: Decoding | None = None
    wanted: Tensor | None = None  # The tokens whose final state is read, if not all are.
    stash: HostStash = field(default_factory=HostStash)
    sharing: Sharing | None = None
    routing: Routing | None = None
    picks: Tensor | None = None
    tile: slice = field(default_factory=lambda: slice(None))  # The tokens that an MLP is given.

    @property
    def stepping(self) -> bool:
        """Whether the pass is one new token for each sequence."""
        return self.decoding is not None and isinstance(self.decoding.place, DecodeLayout)

    def mix(self, function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        """Apply a causal `function` to whole sequences, as `segments` lays them out, and to this rank's heads.

        The tensors and the result are [tokens, heads, width]. All that looks at other tokens belongs in `function`,
        which may run again during backward and must draw no random numbers.
        """
        group = self.sequence_group
        whole = tensors if group is None else group.to_heads(*tensors)
        mixed = function(*whole) if self.sharing is None else on_expansion(function, whole, self.sharing)
        return mixed if group is None else group.to_tokens(mixed)


class Backward(NamedTuple):
    """What decides which tensors a sublayer keeps for the backward pass."""

    trains: bool  # its weights, or adapters on them
    adapters: bool
    dropout: bool
    recomputes_inputs: bool  # those of its linear layers
    sequence_parallel: bool
    element_size: int
    expert_parallel: bool = False


class Sublayer(nn.Module, ABC):
    """Sizes are for one token, in elements of the working dtype."""

    @abstractmethod
    def forward(self, x: Tensor, context: Context, recompute_input: RecomputeInput) -> Tensor: ...

    @property
    def runs_in_tiles(self) -> bool:
        """Whether an MLP may be given some of the tokens at a time."""
        return True

    def waits_for_host(self, device: torch.device, dtype: torch.dtype) -> bool:
        """Then no CUDA graph can hold it."""
        return False

    def matmul_weights(self) -> int:
        """How many weights a token is multiplied with."""
        return sum(layer.weight.numel() for layer in self.modules() if isinstance(layer, Linear))

    def flops_per_pair(self) -> int:
        """In the forward pass, for each ordered pair of tokens in a segment."""
        return 0

    @abstractmethod
    def kept(self, backward: Backward) -> float:
        """From the forward pass until the backward pass, on the fused GPU path."""

    @abstractmethod
    def temporary(self) -> int:
        """Beside what it keeps when it recomputes its inputs, while its backward pass runs."""

    def extra_temporary(self, backward: Backward) -> int:
        """What only some settings add to that."""
        return 0

    @abstractmethod
    def forward_only(self) -> int:
        """At the peak of a pass without gradients: the output, and all but the input."""

    def workspace(self, backward: bool) -> int:
        """Bytes beside those, however many tokens there are."""
        return 0


class Mixer(Sublayer):
    """The decoder's sublayer in which tokens see earlier ones, which they do through `Context.mix` alone."""

    heads: int  # A sequence-parallel group divides these among its ranks.
    replayable = False  # Whether it reads the segments from their tables alone, as a CUDA graph needs.

    @abstractmethod
    def exchanged(self, ranks: int) -> int:
        """What a forward pass hands to such a group, this rank's own share included."""

    @abstractmethod
    def cached(self) -> int:
        """What decoding stores."""

    def state_bytes(self, element_size: int) -> int:
        """What decoding stores for a sequence, however long it is."""
        return 0

    @abstractmethod
    def decode_cache(self, prompt_tokens: int, sequences: int, new_tokens: int) -> Any:
        """An empty cache, which `forward` finds again in `Context.decoding`."""


def dropped_copies(width: int, backward: Backward) -> float:
    """Under dropout each adapter keeps a copy of its input, and a mask of bytes."""
    return (1 + 1 / backward.element_size) * width
