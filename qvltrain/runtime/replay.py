"""A function of a token stream, recorded at a padded size with its backward pass, and replayed for shorter ones."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qvltrain_kernels.accumulate import add_term_, open_sums
from qvltrain_kernels.attention import PAGE, Segments

Work = Callable[[], None]
# (inputs, segments, the trained weights by name) -> one row for each token, or for each group of so many
Stage = Callable[[Mapping[str, Tensor], Segments, dict[str, Tensor]], Tensor]


class FixedSegments(Segments):
    """Its tables keep their size and their address, whatever the lengths are."""

    def __init__(self, tokens: int, most: int) -> None:
        super().__init__([tokens])
        self.tokens, self.most = tokens, most

    @property
    def longest(self) -> int:
        return self.tokens

    @property
    def pages(self) -> int:
        return self.tokens // PAGE + self.most

    def set(self, lengths: list[int]) -> None:
        """The padding, of which there must be some, is a segment of its own."""
        self.lengths = [*lengths, self.tokens - sum(lengths)]
        for (_, *kind), table in self.tables.items():
            table.copy_(self.host_table(*kind), non_blocking=True)

    def host_table(self, size: int | None = None, work: str = "all") -> Tensor:
        table = super().host_table(size, work)
        if size is None:
            return F.pad(table, (0, self.most + 1 - len(table)), value=self.tokens)
        return torch.cat([table, table[-1:].expand(self.tokens // size + self.most - len(table), -1)])


class Replay:
    """It owns no memory for activations, so no other replay may come between its forward and its backward pass."""

    def __init__(
        self, stage: Stage, inputs: dict[str, Tensor], segments: FixedSegments, trained: Mapping[str, Any]
    ) -> None:
        """`inputs` are the padded buffers; those that require a gradient get one."""
        self.stage, self.inputs, self.segments, self.trained = stage, inputs, segments, trained
        self.sources = [name for name, value in inputs.items() if value.requires_grad]
        self.forward: Work = self._forward
        self.backward: Work = self._backward
        self.kept_bytes = 0

    def record(self, record: Callable[[Work], Work]) -> None:
        device = next(iter(self.inputs.values())).device
        # A first run compiles kernels and fills caches. Its gradient is zero, and it leaves the generator as it was.
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            self._forward()
            self.grad_output = torch.zeros_like(self.output)
            self._backward()
            before = _allocated(device)
            self.forward = record(self._forward)
            self.kept_bytes = _allocated(device) - before
            if self.output.requires_grad:
                self.backward = record(self._backward)

    @torch.enable_grad()
    def _forward(self) -> None:
        # Fresh leaves, since autograd ties a leaf to the stream on which it first met it.
        self.weights = {name: value.detach().requires_grad_() for name, value in self.trained.items()}
        for name, value in self.weights.items():
            value.main_grad = self.trained[name].main_grad
        self.leaves = {name: value.detach().requires_grad_(name in self.sources) for name, value in self.inputs.items()}
        self.output = self.stage(self.leaves, self.segments, self.weights)

    def _backward(self) -> None:
        if not self.output.requires_grad:
            return
        sources = [self.leaves[name] for name in self.sources]
        with torch.autograd.set_multithreading_enabled(False):
            grads = torch.autograd.grad(
                self.output, [*sources, *self.weights.values()], self.grad_output, allow_unused=True
            )
        self.grad_inputs = grads[: len(sources)]
        for weight, grad in zip(self.weights.values(), grads[len(sources) :]):
            if grad is not None:
                add_term_(weight, grad)

    def __call__(self, tokens: int, sources: Sequence[Tensor]) -> Tensor:
        """The output for the first `tokens`. `sources` are the tensors whose copies require a gradient."""
        anchor = torch.empty(0, requires_grad=self.output.requires_grad)
        return _Replayed.apply(self, len(self.output) * tokens // self.segments.tokens, anchor, *sources)


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, replay: Replay, rows: int, anchor: Tensor, *sources: Tensor) -> Tensor:
        ctx.replay, ctx.lengths = replay, [len(source) for source in sources]
        replay.forward()
        return replay.output[:rows].clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        replay, ctx.replay = ctx.replay, None
        if replay is None:
            raise RuntimeError("a replayed pass has one backward pass; for a second, set model.cuda_graphs=false")
        pad_into(replay.grad_output, grad)
        open_sums(replay.trained.values())
        replay.backward()
        return None, None, None, *(grad[:length].clone() for grad, length in zip(replay.grad_inputs, ctx.lengths))


def pad_into(buffer: Tensor, values: Tensor, fill: int = 0) -> None:
    with torch.no_grad():
        buffer[: len(values)] = values
        buffer[len(values) :] = fill


def _allocated(device: torch.device) -> int:
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else 0
