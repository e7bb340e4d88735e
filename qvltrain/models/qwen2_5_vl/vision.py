"""Qwen2.5-VL's vision tower, most of whose blocks attend within small windows, and its merger."""

import dataclasses

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qvltrain.models.inputs import Pictures
from qvltrain.models.layers.backends import Attention
from qvltrain.models.layers.block import Block
from qvltrain.models.layers.linear import Linear, RecomputeInput
from qvltrain.models.layers.mlp import SwiGLU
from qvltrain.models.layers.norms import RMSNorm
from qvltrain.models.layers.patches import PatchProjection, VisionAttention, patch_angles
from qvltrain.models.layers.sublayer import Context, Sublayer
from qvltrain.models.qwen2_5_vl.shape import WindowTowerShape
from qvltrain.models.tower import Tower
from qvltrain_kernels.attention import Segments
from qvltrain_kernels.nf4 import dense
from qvltrain_kernels.pointwise import Pointwise
from qvltrain_kernels.swiglu import swiglu

EPS = 1e-6
# cuBLAS has only slow kernels for other widths, such as the 3B and 7B towers' 3,420.
WIDTH_MULTIPLE = 8


class WindowAttention(VisionAttention):
    def flops_per_pair(self) -> int:
        # Its work does not grow with the picture, and is under 1% of the block's.
        return 0


class VisionMLP(SwiGLU):
    def forward(self, x: Tensor, context: Context, recompute_input: RecomputeInput) -> Tensor:
        """A frozen one runs on copies of its weights that are widened with zeros."""
        extra, (gate, up, down) = -self.shape.mlp % WIDTH_MULTIPLE, self.layers
        trains = x.requires_grad or any(value.requires_grad for value in self.parameters())
        if not extra or trains or any(layer.lora_A is not None for layer in self.layers):
            return super().forward(x, context, recompute_input)

        def widened(layer: Linear) -> Tensor:
            assert layer.bias is not None
            return F.linear(x, F.pad(dense(layer.weight), (0, 0, 0, extra)), F.pad(layer.bias, (0, extra)))

        return F.linear(swiglu(widened(gate), widened(up)), F.pad(dense(down.weight), (0, extra)), down.bias)


class VisionBlock(Block):
    def __init__(self, shape: WindowTowerShape, windowed: bool) -> None:
        super().__init__()
        self.norm1 = RMSNorm(shape.hidden, EPS)
        self.attn = WindowAttention(shape) if windowed else VisionAttention(shape)
        self.norm2 = RMSNorm(shape.hidden, EPS)
        self.mlp = VisionMLP(shape, bias=True)

    def parts(self) -> tuple[RMSNorm, Sublayer, RMSNorm, Sublayer]:
        return self.norm1, self.attn, self.norm2, self.mlp


class Merger(nn.Module):
    """Turns each square of patches into one token."""

    def __init__(self, shape: WindowTowerShape) -> None:
        super().__init__()
        self.width = width = shape.hidden * shape.merge**2
        self.ln_q = RMSNorm(shape.hidden, EPS)
        self.mlp = nn.Sequential(Linear(width, width, bias=True), nn.GELU(), Linear(width, shape.output, bias=True))

    def forward(self, x: Tensor, update: Tensor, ops: Pointwise) -> Tensor:
        return self.mlp(self.ln_q(x, update, ops)[1].view(-1, self.width))


class WindowTower(Tower):
    """All blocks see the patches window by window. Attention over a whole picture does not mind their order."""

    def __init__(self, shape: WindowTowerShape) -> None:
        super().__init__()
        self.shape = shape
        self.patch_embed = nn.ModuleDict({"proj": PatchProjection(shape, shape.mean, shape.std, bias=False)})
        self.blocks = nn.ModuleList(VisionBlock(shape, n not in shape.full_attention) for n in range(shape.layers))
        self.merger = Merger(shape)

    def forward(self, pictures: Pictures, attention: Attention, ops: Pointwise) -> Tensor:
        shape, shift = self.shape, pictures.geometry["shift"]
        angles = patch_angles(pictures.geometry["coordinates"], shape.rope_theta, shape.hidden // shape.heads)
        whole = Context(*angles, pictures.segments, attention, ops)
        windows = Segments([length for grid in pictures.grids for length in shape.windows(*grid).lengths])
        windowed = dataclasses.replace(whole, segments=windows)

        order = torch.arange(len(shift), device=shift.device) + shift
        x = self.patch_embed["proj"](pictures.patches.index_select(0, order))
        update = torch.zeros_like(x)
        for layer, block in enumerate(self.blocks):
            x, update = block(x, update, whole if layer in shape.full_attention else windowed)
        return self.merger(x, update, ops).index_select(0, order[:: shape.merge**2].argsort())[:, None]

    def aligner_weights(self) -> float:
        square = self.merger.width
        return square * (square + self.shape.output) / self.shape.merge**2

    def features(self) -> float:
        return self.shape.output / self.shape.merge**2

    def kept_outside_blocks(self) -> float:
        return 4 * self.shape.hidden + 3 * self.shape.frames_per_patch * self.shape.patch**2
