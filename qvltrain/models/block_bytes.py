"""The activation memory of one block, on the fused GPU path. Sizes are bytes for one token or patch."""

from dataclasses import dataclass

from qvltrain.models.inputs import PassSize
from qvltrain.models.layers.block import UNTILED_TILES, Block, Recompute, blocks_of
from qvltrain.models.layers.linear import Linear
from qvltrain.models.layers.sublayer import Backward, Mixer, Sublayer
from qvltrain.models.layers.tiles import tile_size, tile_tokens
from qvltrain.models.network import Network


@dataclass(frozen=True)
class Working:
    """What is alive while a block runs, in one direction."""

    mixer: float  # at the mixer's peak
    around_mlp: float
    mlp: float  # beside that, for the tokens that it runs on
    stream: float  # one copy of the residual stream
    tile: int  # in tokens
    workspace: int  # the mixer's, for all tokens together
    sharing: tuple[float, float]  # for `mixer`, if the pass shares prefixes: in the stream, and in its expansion

    def peak(self, tokens: int, tiled: bool, expanded: int = 0) -> float:
        mixer = tokens * self.sharing[0] + expanded * self.sharing[1] if expanded else tokens * self.mixer
        mlp = tokens * self.mlp
        if tiled:
            mlp = tokens * self.stream + tile_size(tokens, self.tile) * self.mlp
        return max(mixer + self.workspace, tokens * self.around_mlp + mlp)

    @classmethod
    def forward(cls, block: Block, hidden: int, size: int) -> "Working":
        """The pair that comes in, its sum, and the norm or the sum that the sublayer starts from."""
        _, mixer, _, mlp = block.parts()
        at_mixer, in_mlp = 4 * hidden + mixer.forward_only(), hidden + mlp.forward_only()
        by_token = size * at_mixer, size * 4 * hidden, size * in_mlp, size * hidden
        sharing = size * at_mixer, size * _mixed(mixer)
        return cls(*by_token, tile_tokens(mlp), mixer.workspace(backward=False), sharing)

    @classmethod
    def backward(cls, block: Block, hidden: int, backward: Backward) -> "Working":
        """The block's input, the gradient that comes in, and all that the block kept or has recomputed."""
        _, mixer, _, mlp = block.parts()
        first_half, size = 2 * hidden + _kept(mixer, backward), backward.element_size
        at_mixer, around_mlp = first_half + mixer.temporary(), first_half + hidden
        in_mlp = hidden + _kept(mlp, backward._replace(recomputes_inputs=True)) + mlp.temporary()
        in_mlp += mlp.extra_temporary(backward)
        by_token = size * at_mixer, size * around_mlp, size * in_mlp, size * hidden
        sharing = size * first_half, size * (_mixed(mixer) + mixer.temporary())
        return cls(*by_token, tile_tokens(mlp), mixer.workspace(backward=True), sharing)


def _mixed(sublayer: Sublayer) -> int:
    """What goes into `Context.mix`, and comes out of it."""
    return sublayer.exchanged(1) if isinstance(sublayer, Mixer) else 0


def _kept(sublayer: Sublayer, backward: Backward) -> float:
    """A DoRA layer also keeps its output, for the gradient of its magnitudes."""
    magnitudes = (layer.lora_magnitude_vector for layer in sublayer.modules() if isinstance(layer, Linear))
    return sublayer.kept(backward) + backward.trains * sum(len(one) for one in magnitudes if one is not None)


def kept_by_level(block: Block, hidden: int, backward: Backward) -> dict[Recompute, float]:
    """The input of each norm, and what the sublayers keep."""
    _, mixer, _, mlp = block.parts()
    cheap = backward._replace(recomputes_inputs=True)
    elements = {
        Recompute.NONE: 2 * hidden + _kept(mixer, backward) + _kept(mlp, backward),
        Recompute.CHEAP: 2 * hidden + _kept(mixer, cheap) + _kept(mlp, cheap),
        Recompute.MLP: 2 * hidden + _kept(mixer, cheap),
        Recompute.FULL: hidden,
        Recompute.TILED: hidden,
        Recompute.OFFLOAD: 0,
    }
    return {level: backward.element_size * count for level, count in elements.items()}


class ForwardBytes:
    """The peak of a pass that keeps nothing for backward."""

    def __init__(self, model: Network, element_size: int) -> None:
        text, vision = model.architecture.text, model.architecture.vision
        self.language = {Working.forward(block, text.hidden, element_size) for block in blocks_of(model.language)}
        self.vision: set[Working] = set()
        self.features = self.pixels = 0.0
        if model.visual is not None and vision is not None:
            self.vision = {Working.forward(block, vision.hidden, element_size) for block in blocks_of(model.visual)}
            self.features, self.pixels = element_size * model.visual.features(), 3 * vision.patch**2

    def peak(self, size: PassSize, tiled: bool = False) -> float:
        tokens, patches, expanded = size
        tower = max((block.peak(patches, False) for block in self.vision), default=0)
        decoder = max(one.peak(tokens, tiled or tokens > UNTILED_TILES * one.tile, expanded) for one in self.language)
        return patches * (self.pixels + self.features) + max(tower, decoder)
