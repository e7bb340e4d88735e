"""A mixture of experts: a router picks a few SwiGLU MLPs for each token."""

from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qvltrain.models.layers.linear import Adaptable, RecomputeInput, parameter
from qvltrain.models.layers.sublayer import Backward, Context, Sublayer, dropped_copies
from qvltrain.models.shapes import MixtureShape
from qvltrain_kernels.grouped import grouped_linear, is_fused
from qvltrain_kernels.groups import Groups, top_experts
from qvltrain_kernels.linear import Projection, project
from qvltrain_kernels.swiglu import swiglu


class ExpertGroup(Protocol):
    """The ranks that divide a layer's experts, in equal stretches."""

    size: int

    def trade_counts(self, counts: Tensor) -> Tensor:
        """Row n goes to rank n, and comes from it."""

    def exchange(self, rows: Tensor, send_counts: list[int], receive_counts: list[int]) -> Tensor: ...


class ExpertLinear(Adaptable):
    """A matrix for each expert, each with an adapter of its own."""

    def __init__(self, experts: int, inputs: int, outputs: int) -> None:
        super().__init__(experts, outputs, inputs)

    @property
    def drops_out(self) -> bool:
        return self.training and self.lora_scale != 0 and self.lora_dropout > 0

    def projection(self) -> Projection:
        if not self.lora_scale:
            return Projection(self.weight)
        return Projection(self.weight, None, self.lora_A, self.lora_B, self.lora_scale)

    def forward(self, rows: Tensor, groups: Groups, recompute_input: RecomputeInput) -> Tensor:
        y = grouped_linear(rows, groups, self.weight, recompute_input)
        if not self.lora_scale:
            return y
        assert self.lora_A is not None
        assert self.lora_B is not None
        if self.drops_out:
            rows, recompute_input = F.dropout(rows, self.lora_dropout), None
        low_rank = grouped_linear(rows, groups, self.lora_A, recompute_input)
        return y.add(grouped_linear(low_rank, groups, self.lora_B), alpha=self.lora_scale)


class Experts(nn.Module):
    def __init__(self, hidden: int, shape: MixtureShape) -> None:
        super().__init__()
        self.count = shape.experts
        self.gate_up_proj = ExpertLinear(shape.experts, hidden, 2 * shape.width)
        self.down_proj = ExpertLinear(shape.experts, shape.width, hidden)
        self.group: ExpertGroup | None = None

    def divide(self, group: ExpertGroup) -> None:
        """Keep this rank's stretch of the experts. The parameters must still be on the meta device."""
        self.group = group
        for value in self.parameters():
            value.data = value.new_empty(self.count // group.size, *value.shape[1:])

    def forward(self, x: Tensor, picks: Tensor, weights: Tensor, recompute_input: RecomputeInput) -> Tensor:
        """The sum over each token's `picks` of the expert's output times its weight."""
        groups = Groups.of(picks, self.count)
        if self.group is not None:
            return self._run_on_owners(self.group, x, groups, weights)
        return self._run(x, groups, weights, recompute_input)

    def _run(self, x: Tensor, groups: Groups, weights: Tensor, recompute_input: RecomputeInput) -> Tensor:
        gate_up, down = self.gate_up_proj, self.down_proj
        # Dropout draws a mask for each pick, so it needs the copies of the tokens that the fused node never makes.
        if is_fused(x.device, x.dtype) and not (gate_up.drops_out or down.drops_out):
            from qvltrain_kernels.mixture import run_experts

            return run_experts(x, groups, weights, gate_up.projection(), down.projection(), recompute_input)
        again = None if recompute_input is None else lambda: groups.spread(recompute_input())
        activated = swiglu(*gate_up(groups.spread(x), groups, again).chunk(2, dim=1))
        # Weighted before the last matmul, where the rows are narrow, and so that its output need not be kept.
        weights = weights.reshape(-1, 1).index_select(0, groups.order)
        again = None if recompute_input is None else lambda: activated * weights
        return groups.collect(down(activated * weights, groups, again))

    def _run_on_owners(self, group: ExpertGroup, x: Tensor, groups: Groups, weights: Tensor) -> Tensor:
        sent = groups.sizes().view(group.size, -1)
        received = group.trade_counts(sent)
        send, receive = torch.stack([sent, received]).sum(2).tolist()
        rows = group.exchange(groups.spread(x), send, receive)
        weights = group.exchange(weights.reshape(-1, 1).index_select(0, groups.order), send, receive)
        # The rows arrive rank by rank, and each rank's are sorted by expert. Here each is a token with one pick.
        own = torch.arange(sent.shape[1], device=x.device).repeat(group.size)
        picks = own.repeat_interleave(received.flatten(), output_size=sum(receive))[:, None]
        outputs = self._run(rows, Groups.of(picks, sent.shape[1]), weights, None)
        return groups.collect(group.exchange(outputs, receive, send))


class Choice(NamedTuple):
    picks: Tensor  # [tokens, k]
    weights: Tensor


class Router(nn.Module):
    """No `Linear`, as it takes no adapter and is never quantised."""

    def __init__(self, hidden: int, shape: MixtureShape, layer: int) -> None:
        super().__init__()
        self.weight, self.shape, self.layer = parameter(shape.experts, hidden), shape, layer

    def forward(self, x: Tensor, context: Context, recompute_input: RecomputeInput) -> Choice:
        (logits,) = project(x, [Projection(self.weight)], recompute_input)
        probabilities = logits.softmax(1, dtype=torch.promote_types(x.dtype, torch.float32))
        picks = top_experts(probabilities, self.shape.picks)
        if context.picks is not None:
            replayed = context.picks[context.tile, self.layer]
            picks = torch.where(replayed < 0, picks, replayed)
        if context.decoding is not None and context.decoding.picks is not None:
            context.decoding.picks[:, self.layer] = picks
        if context.routing is not None:
            probabilities = context.routing.observe(self.layer, probabilities, picks, context.tile)
        weights = probabilities.gather(1, picks)
        if self.shape.normalised:
            weights = weights / weights.sum(1, keepdim=True)
        return Choice(picks, weights.to(x.dtype))


class Mixture(Sublayer):
    def __init__(self, hidden: int, shape: MixtureShape, layer: int) -> None:
        super().__init__()
        self.hidden, self.shape = hidden, shape
        self.experts = Experts(hidden, shape)
        self.gate = Router(hidden, shape, layer)

    def forward(self, x: Tensor, context: Context, recompute_input: RecomputeInput) -> Tensor:
        return self.experts(x, *self.gate(x, context, recompute_input), recompute_input)

    @property
    def runs_in_tiles(self) -> bool:
        """Ranks that divide the experts would have to agree on the number of tiles."""
        return self.experts.group is None

    def waits_for_host(self, device: torch.device, dtype: torch.dtype) -> bool:
        return not is_fused(device, dtype)

    def matmul_weights(self) -> int:
        return super().matmul_weights() + self.hidden * (self.shape.experts + 3 * self.shape.picks * self.shape.width)

    def kept(self, backward: Backward) -> float:
        hidden, (experts, picks, width) = self.hidden, (self.shape.experts, self.shape.picks, self.shape.width)
        adapters = (layer.lora_A for layer in (self.experts.gate_up_proj, self.experts.down_proj))
        ranks = sum(matrix.shape[1] for matrix in adapters if matrix is not None)
        # The router's probabilities; then gate, up and the adapters' narrow products for each pick.
        size = 4 * experts / backward.element_size + picks * (2 * width + ranks)
        if backward.dropout:
            return size + hidden + picks * width + dropped_copies(picks * (hidden + width), backward)
        inputs = backward.trains and not backward.recomputes_inputs
        # Rows that came from other ranks cannot be recomputed.
        size += hidden * inputs + picks * hidden * (backward.trains and backward.expert_parallel)
        # In float32 nothing is fused: the activations stay too, and the inputs of both matmuls.
        return size + picks * (width + (hidden + width) * inputs) * (backward.element_size > 2)

    def temporary(self) -> int:
        # The gradients of gate and up, and the activations. Then, in their place, each pick's gradient and the sum.
        return max(3 * self.shape.picks * self.shape.width, (self.shape.picks + 1) * self.hidden)

    def extra_temporary(self, backward: Backward) -> int:
        # Each needs copies of the tokens and of their gradients for every pick.
        copies = backward.dropout or backward.expert_parallel or backward.element_size > 2
        return 2 * self.shape.picks * self.hidden * copies

    def forward_only(self) -> int:
        return self.shape.picks * (self.hidden + self.shape.width) + self.hidden
