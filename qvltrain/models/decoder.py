"""The language model: an embedding, a family's blocks and a norm."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from qvltrain.models.layers.attention import SelfAttention
from qvltrain.models.layers.block import Block, blocks_of, rotary_frequencies
from qvltrain.models.layers.linear import Embedding, Linear
from qvltrain.models.layers.norms import RMSNorm
from qvltrain.models.layers.sublayer import Context, Mixer, Sublayer
from qvltrain.models.shapes import TextShape


class DecoderBlock(Block):
    def __init__(self, shape: TextShape, self_attn: Mixer, mlp: Sublayer) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(shape.hidden, shape.eps)
        self.self_attn = self_attn
        self.post_attention_layernorm = RMSNorm(shape.hidden, shape.eps)
        self.mlp = mlp

    def parts(self) -> tuple[RMSNorm, Mixer, RMSNorm, Sublayer]:
        return self.input_layernorm, self.self_attn, self.post_attention_layernorm, self.mlp


class Decoder(nn.Module):
    def __init__(self, shape: TextShape, blocks: Sequence[Block], norm: RMSNorm) -> None:
        super().__init__()
        self.shape = shape
        self.embed_tokens = Embedding(shape.vocabulary, shape.hidden)
        self.layers = nn.ModuleList(blocks)
        self.norm = norm

    def mixers(self) -> list[Mixer]:
        return [module for module in self.modules() if isinstance(module, Mixer)]

    def cached(self) -> int:
        """The elements that decoding stores for a token."""
        return sum(mixer.cached() for mixer in self.mixers())

    def state_bytes(self, element_size: int) -> int:
        """What decoding stores for a sequence, however long it is."""
        return sum(mixer.state_bytes(element_size) for mixer in self.mixers())

    def use_float8(self) -> None:
        """For attention and the MLPs, but not in the first two blocks, whose rounding would cause 80% of the error."""
        blocks = blocks_of(self)
        for block in blocks[2:] or blocks:
            _, mixer, _, mlp = block.parts()
            for layer in (*mlp.modules(), *(mixer.modules() if isinstance(mixer, SelfAttention) else ())):
                if isinstance(layer, Linear):
                    layer.float8 = True

    def angles(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Cosines and sines of M-RoPE for positions [tokens, 3]."""
        axes, frequencies = _rope_tables(self.shape, positions.device)
        angles = positions.index_select(1, axes).float() * frequencies
        return angles.cos(), angles.sin()

    def forward(
        self, ids: Tensor, context: Context, slots: Tensor | None = None, features: Sequence[Tensor] = ()
    ) -> Tensor:
        """The first features replace the tokens at `slots`; the others (DeepStack) join after the first blocks."""
        x = self.embed_tokens.lookup(ids, self.shape.padding_id)
        if slots is not None:
            x = x.index_copy(0, slots, features[0])
        update = torch.zeros_like(x)
        for depth, block in enumerate(self.layers, start=1):
            x, update = block(x, update, context)
            if slots is not None and depth < len(features):
                update = update.index_add(0, slots, features[depth])
        return self.norm(x, update, context.ops)[1]


@functools.cache
@torch.inference_mode(False)
def _rope_tables(shape: TextShape, device: torch.device) -> tuple[Tensor, Tensor]:
    frequencies = rotary_frequencies(shape.rope_theta, 2 * len(shape.rope_axes))
    return torch.tensor(shape.rope_axes, device=device), frequencies.to(device)
