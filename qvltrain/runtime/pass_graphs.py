"""Runs small training passes as CUDA graphs, because launching their kernels takes longer than running them."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from qvltrain.models.inputs import MicroBatch, PassSize, Pictures
from qvltrain.models.layers.linear import Adaptable
from qvltrain.models.network import Head, Network
from qvltrain.runtime.replay import FixedSegments, Replay, Stage, Work, pad_into
from qvltrain_kernels.attention import Segments
from qvltrain_kernels.dispatch import power_of_two

# Sizes are padded to a multiple of this, and by at most an eighth.
SMALLEST_STEP = 128
FEWEST_SEGMENTS = 8


def padded_tokens(tokens: int) -> int:
    """Always more, so that there is a token to which unused entries can point."""
    step = max(SMALLEST_STEP, power_of_two(tokens + 1) // 16)
    return (tokens // step + 1) * step


class PassGraphs:
    """The decoder and a frozen tower each have a graph for each padded size. The head, which is the task's, has none.

    Whether a pass is replayed depends on that pass and its step alone, so a resumed run draws the same dropout.
    """

    def __init__(self, model: Network, record: Callable[[Work], Work]) -> None:
        """Build it before a user can have hooked the model. It takes no pass until `limit` is set."""
        self.model, self.record = model, record
        self.limit = PassSize(0, 0)
        self.modules = list(model.modules())
        self.adaptable = [layer for layer in self.modules if isinstance(layer, Adaptable)]
        self.own_hooks = self._hooks()
        self.trained = {name: value for name, value in model.language.named_parameters() if value.requires_grad}
        tower = model.visual
        self.replays_tower = tower is not None and tower.replayable and not _trains(tower)
        self.replays: dict[Hashable, Replay] = {}
        self.buffers: dict[Hashable, Tensor] = {}
        self.newest: Callable[[], Any] = lambda: None  # the newest pass's autograd node, while it lives

    @property
    def kept_bytes(self) -> int:
        """Activations in the graphs' pool, which PyTorch counts as free."""
        return max((replay.kept_bytes for replay in self.replays.values()), default=0)

    def takes(self, batch: MicroBatch) -> bool:
        small = batch.size.tokens < self.limit.tokens and batch.size.patches < max(1, self.limit.patches)
        pool_is_free = getattr(self.newest(), "replay", None) is None
        plain = self.model.training and batch.sharing is None
        return small and pool_is_free and plain and self._hooks() == self.own_hooks

    def forward(self, batch: MicroBatch, head: Head) -> Any:
        model, size = self.model, padded_tokens(len(batch.ids))
        inputs = {"ids": batch.ids, "positions": batch.positions}
        if batch.pictures is not None:
            features = model.features(batch.pictures, self._encode if self.replays_tower else model.encode)
            inputs |= {"slots": batch.pictures.slots, "features": features}
        trained = self.trained if torch.is_grad_enabled() else {}
        hidden = self._replayed(self._language, inputs, batch.segments, size, self.limit.tokens, trained)
        if hidden.grad_fn is not None:
            self.newest = weakref.ref(hidden.grad_fn)
        return head(hidden, model.head_weight)

    def _language(self, inputs: Mapping[str, Tensor], segments: Segments, trained: dict[str, Tensor]) -> Tensor:
        pictures = (inputs["slots"], inputs["features"].unbind(1)) if "slots" in inputs else ()
        arguments = inputs["ids"], self.model.context(inputs["positions"], segments), *pictures
        # Without gradients, the weights that train must not ask for any.
        weights = trained or {name: value.detach() for name, value in self.trained.items()}
        return torch.func.functional_call(self.model.language, weights, arguments, tie_weights=False)

    def _encode(self, pictures: Pictures) -> Tensor:
        vision = self.model.architecture.vision
        assert vision is not None
        size = padded_tokens(len(pictures.patches) // vision.merge**2) * vision.merge**2
        inputs = {"patches": pictures.patches, **pictures.geometry}
        return self._replayed(
            functools.partial(self._tower, pictures), inputs, pictures.segments, size, self.limit.patches, {}
        )

    def _tower(self, first: Pictures, inputs: Mapping[str, Tensor], segments: Segments, _: dict[str, Tensor]) -> Tensor:
        geometry = {name: inputs[name] for name in first.geometry}
        return self.model.encode(
            dataclasses.replace(first, patches=inputs["patches"], geometry=geometry, segments=segments)
        )

    def _replayed(
        self, stage: Stage, inputs: dict[str, Tensor], segments: Segments, size: int, room: int, trained: dict[str, Any]
    ) -> Tensor:
        padded = {}
        for name, values in inputs.items():
            if (kind := (name, values.shape[1:])) not in self.buffers:
                self.buffers[kind] = values.new_empty(room, *values.shape[1:])
            padded[name] = self.buffers[kind][:size]
            pad_into(padded[name], values, fill=size - 1 if name == "slots" else 0)
            padded[name] = padded[name].detach().requires_grad_(values.requires_grad)
        most = max(FEWEST_SEGMENTS, power_of_two(len(segments.lengths) + 1))
        shapes = tuple((name, values.shape, values.requires_grad) for name, values in padded.items())
        key = shapes, most, bool(trained), tuple((layer.lora_scale, layer.lora_dropout) for layer in self.adaptable)
        replay = self.replays.get(key) or Replay(stage, padded, FixedSegments(size, most), trained)
        replay.segments.set(segments.lengths)
        if key not in self.replays:
            replay.record(self.record)
            self.replays[key] = replay
        return replay(sum(segments.lengths), [inputs[name] for name in replay.sources])

    def _hooks(self) -> int:
        """A replay would call none of them."""
        return sum(
            len(module._forward_hooks) + len(module._forward_pre_hooks)
            + len(module._backward_hooks) + len(module._backward_pre_hooks)
            for module in self.modules
        )  # fmt: skip


def _trains(module: nn.Module) -> bool:
    return any(value.requires_grad for value in module.parameters())
