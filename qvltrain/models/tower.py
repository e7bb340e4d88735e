"""What the network asks of a family's vision tower."""

from abc import ABC, abstractmethod

from torch import Tensor, nn

from qvltrain.models.inputs import Pictures
from qvltrain.models.layers.backends import Attention
from qvltrain_kernels.pointwise import Pointwise


class Tower(nn.Module, ABC):
    """Its blocks are `blocks`, and its aligner is `merger` and `deepstack_merger_list`. Sizes are for one patch."""

    replayable = False  # Whether it reads a picture's size from `segments` and `geometry` alone, as a CUDA graph needs.

    @abstractmethod
    def forward(self, pictures: Pictures, attention: Attention, ops: Pointwise) -> Tensor:
        """Features [tokens, levels, width]. Level 0 replaces a token's embedding, and level n joins after block n."""

    @abstractmethod
    def aligner_weights(self) -> float:
        """How many of them a patch is multiplied with."""

    @abstractmethod
    def features(self) -> float:
        """Elements of the result, at all levels."""

    @abstractmethod
    def kept_outside_blocks(self) -> float:
        """Elements that the patch embedding and the aligner keep for a backward pass."""
