"""The frozen model that a task measures its policy against."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from qvltrain.models.inputs import MicroBatch
from qvltrain.models.lora import adapter_disabled
from qvltrain.models.network import Head
from qvltrain.models.picture_cache import PictureCache
from qvltrain.models.source import ReadWeight, Room, fill
from qvltrain.parallel.engines.engine import Engine
from qvltrain.runtime.runtime import Runtime


class Reference:
    """Without LoRA it is a second model, placed like the policy. Every rank must make the same calls.

    Under LoRA it is the policy itself, with frozen copies standing in for the few weights that differ.
    """

    def __init__(self, policy: Runtime, with_adapter: bool) -> None:
        """`with_adapter` makes it the policy as the run began; otherwise it is `model.path` alone."""
        self.policy, blueprint = policy, policy.blueprint
        self.second_model: Engine | None = None
        self.stand_ins: dict[str, Tensor] = {}
        # A new adapter starts as no change, so it need not run at all.
        self.runs_adapter = with_adapter and blueprint.config.adapter is not None
        if blueprint.adapter is None:
            self.second_model = policy.reference().engine
        elif self.runs_adapter:
            self.stand_ins = {name: self._load(name, blueprint.read) for name in blueprint.trained}
        else:
            self.stand_ins = {name: self._load(name, blueprint.source.read) for name in sorted(blueprint.whole)}

    def _load(self, name: str, read: ReadWeight) -> Tensor:
        count, *row = self.policy.blueprint.shapes[name]
        rows = self.policy.engine.rows_in_use(name, count)
        values = torch.empty(len(rows), *row, device=self.policy.device, dtype=self.policy.dtype)
        fill([Room(values, name, rows.start * math.prod(row))], read)
        return values

    @torch.no_grad()
    def forward(self, batch: MicroBatch, head: Head) -> Any:
        """`batch` must be on the device."""
        model = self.policy.model
        if self.second_model is not None:
            # FP8 applies in training only, and must round both models alike.
            if self.second_model.model.training != model.training:
                self.second_model.model.train(model.training)
            return self.second_model.forward(batch, head)
        switches = dropout_disabled(model) if self.runs_adapter else adapter_disabled(model)
        with switches, _standing_in(model, self.stand_ins):
            return self.policy.engine.forward(batch, head)

    def use_picture_cache(self, cache: PictureCache | None) -> None:
        """For the policy too."""
        for engine in filter(None, (self.policy.engine, self.second_model)):
            engine.model.picture_cache = cache


@contextlib.contextmanager
def dropout_disabled(model: nn.Module) -> Iterator[None]:
    rates = {layer: layer.lora_dropout for layer in model.modules() if vars(layer).get("lora_dropout")}
    for layer in rates:
        vars(layer)["lora_dropout"] = 0.0
    try:
        yield
    finally:
        for layer, rate in rates.items():
            vars(layer)["lora_dropout"] = rate


@contextlib.contextmanager
def _standing_in(model: nn.Module, weights: Mapping[str, Tensor]) -> Iterator[None]:
    """A plain attribute hides the parameter of that name from its layer, but not from an engine that shards it."""
    places = [(vars(model.get_submodule(owner)), key) for owner, _, key in (name.rpartition(".") for name in weights)]

    def hide(*_: Any) -> None:
        for (attributes, key), values in zip(places, weights.values()):
            attributes[key] = values

    try:
        # After FSDP2's own hook, which looks the parameters up in the first pass.
        with model.register_forward_pre_hook(hide):
            yield
    finally:
        for attributes, key in places:
            attributes.pop(key, None)
