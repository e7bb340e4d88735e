"""Qwen3-VL's vision tower, and the mergers that align it with the decoder."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qvltrain.models.inputs import Pictures
from qvltrain.models.layers.backends import Attention
from qvltrain.models.layers.block import Block
from qvltrain.models.layers.linear import Embedding, Linear, RecomputeInput
from qvltrain.models.layers.norms import LayerNorm
from qvltrain.models.layers.patches import PatchProjection, VisionAttention, patch_angles
from qvltrain.models.layers.sublayer import Backward, Context, Sublayer
from qvltrain.models.qwen3_vl.shape import TowerShape
from qvltrain.models.tower import Tower
from qvltrain_kernels.linear import project_gelu
from qvltrain_kernels.pointwise import Pointwise


class VisionMLP(Sublayer):
    def __init__(self, shape: TowerShape) -> None:
        super().__init__()
        self.shape = shape
        self.linear_fc1 = Linear(shape.hidden, shape.mlp, bias=True)
        self.linear_fc2 = Linear(shape.mlp, shape.hidden, bias=True)

    def forward(self, x: Tensor, context: Context, recompute_input: RecomputeInput) -> Tensor:
        first = self.linear_fc1
        assert first.bias is not None
        frozen = not (x.requires_grad or first.weight.requires_grad or first.bias.requires_grad or first.lora_scale)
        if frozen and x.is_cuda and x.element_size() == 2:
            return self.linear_fc2(project_gelu(x, first.weight, first.bias))
        activate = functools.partial(context.ops.gelu_tanh, first(x, recompute_input))
        return self.linear_fc2(activate(), activate if recompute_input else None)

    def kept(self, backward: Backward) -> float:
        inputs = backward.dropout or not backward.recomputes_inputs
        return self.shape.mlp + (self.shape.hidden + self.shape.mlp) * inputs

    def temporary(self) -> int:
        return 2 * self.shape.mlp

    def forward_only(self) -> int:
        return self.shape.mlp + self.shape.hidden


class VisionBlock(Block):
    def __init__(self, shape: TowerShape) -> None:
        super().__init__()
        self.norm1 = LayerNorm(shape.hidden)
        self.attn = VisionAttention(shape)
        self.norm2 = LayerNorm(shape.hidden)
        self.mlp = VisionMLP(shape)

    def parts(self) -> tuple[LayerNorm, Sublayer, LayerNorm, Sublayer]:
        return self.norm1, self.attn, self.norm2, self.mlp


class Merger(nn.Module):
    """Turns each square of patches into one token. DeepStack's mergers normalise the square, the last one a patch."""

    def __init__(self, shape: TowerShape, deepstack: bool) -> None:
        super().__init__()
        self.width = shape.hidden * shape.merge**2
        self.norm_width = self.width if deepstack else shape.hidden
        self.norm = LayerNorm(self.norm_width)
        self.linear_fc1 = Linear(self.width, self.width, bias=True)
        self.linear_fc2 = Linear(self.width, shape.output, bias=True)

    def forward(self, x: Tensor) -> Tensor:
        squares = self.norm.of(x.view(-1, self.norm_width), Pointwise()).view(-1, self.width)
        return self.linear_fc2(F.gelu(self.linear_fc1(squares)))


class VisionModel(Tower):
    replayable = True

    def __init__(self, shape: TowerShape) -> None:
        super().__init__()
        self.shape = shape
        self.patch_embed = nn.ModuleDict({"proj": PatchProjection(shape, shape.mean, shape.std, bias=True)})
        self.pos_embed = Embedding(shape.table_side**2, shape.hidden)
        self.blocks = nn.ModuleList(VisionBlock(shape) for _ in range(shape.layers))
        self.merger = Merger(shape, deepstack=False)
        self.deepstack_merger_list = nn.ModuleList(Merger(shape, deepstack=True) for _ in shape.deepstack)

    def forward(self, pictures: Pictures, attention: Attention, ops: Pointwise) -> Tensor:
        geometry = pictures.geometry
        angles = patch_angles(geometry["coordinates"], self.shape.rope_theta, self.shape.head_dim)
        context = Context(*angles, pictures.segments, attention, ops)
        x = self.patch_embed["proj"](pictures.patches)
        update = F.embedding_bag(
            geometry["table_index"],
            self.pos_embed.weight.float(),
            per_sample_weights=geometry["table_weight"],
            mode="sum",
        ).to(x.dtype)
        deepstack = []
        for layer, block in enumerate(self.blocks):
            x, update = block(x, update, context)
            if layer in self.shape.deepstack:
                deepstack.append(self.deepstack_merger_list[self.shape.deepstack.index(layer)](x + update))
        return torch.stack([self.merger(x + update), *deepstack], dim=1)

    def aligner_weights(self) -> float:
        square = self.merger.width
        return (1 + len(self.shape.deepstack)) * square * (square + self.shape.output) / self.shape.merge**2

    def features(self) -> float:
        return (1 + len(self.shape.deepstack)) * self.shape.output / self.shape.merge**2

    def kept_outside_blocks(self) -> float:
        shape = self.shape
        return 4 * (1 + len(shape.deepstack)) * shape.hidden + 3 * shape.frames_per_patch * shape.patch**2
