"""Stops a run whose own code treats the model in a way that the engine would pass over in silence."""

import itertools

import lightning as L
import torch
from torch import nn

from qvltrain.data.batches.steps import Step
from qvltrain.errors import UserError
from qvltrain.runtime.runtime import Runtime

# Comparing reads every weight, so it is done where hooks mostly act: in a fit's first steps, and between epochs.
FIRST_STEPS_COMPARED = 3


class ModelGuard:
    def __init__(self, module: L.LightningModule, runtime: Runtime) -> None:
        self.module, self.runtime, self.model = module, runtime, runtime.model
        self.trained = set(runtime.blueprint.trained)
        # Walking the model takes as long as a tenth of a small step.
        self.weights = list(self.model.named_parameters())
        self.layers = list(self.model.language.named_modules(prefix="language"))
        self.steps = 0
        self.sums: dict[str, float] | None = self._sums()
        self.fired: dict[str, bool] = {}

    def before_step(self) -> None:
        for name, value in self.weights:
            if value.requires_grad != (name in self.trained):
                raise UserError(
                    f"requires_grad of {name} was set to {value.requires_grad} after the model was built; choose what "
                    "trains with model.freeze and model.lora, or leave weights out in configure_optimizers"
                )
            if value._backward_hooks:
                raise UserError(f"register_hook on {name}: its gradient bypasses autograd; use on_after_backward")
        if self.sums is not None:
            for name in (name for name, total in self._sums().items() if abs(total - self.sums[name]) > 0):
                raise UserError(
                    f"{name} was changed in a hook, which the update, checkpoints and the export would not follow; "
                    "change it in the model's files, or through an optimiser"
                )
        # The tower does not run in every step.
        for name, layer in self.layers:
            if name not in self.fired and _has_users_forward_hook(layer):
                self.fired[name] = False
                layer.register_forward_pre_hook(lambda *_, name=name: self.fired.update({name: True}))

    def after_passes(self) -> None:
        for name in (name for name, fired in self.fired.items() if not fired):
            raise UserError(
                f"a forward hook on {name} never fires, as that layer is fused with its neighbours; "
                "hook a block, its self_attn or its mlp, or use hidden_loss"
            )
        beside = (
            child.named_parameters(name) for name, child in self.module.named_children() if child is not self.model
        )
        for name, value in itertools.chain(self.module.named_parameters(recurse=False), *beside):
            if value.grad is not None and value not in set(self.model.parameters()):
                raise UserError(
                    f"{type(self.module).__name__}.{name}: it gets a gradient, but only self.model is trained and "
                    "saved; freeze it with requires_grad_(False)"
                )

    def after_update(self, step: Step) -> None:
        self.steps += 1
        self.sums = self._sums() if self.steps < FIRST_STEPS_COMPARED or step.ends_epoch else None

    def _sums(self) -> dict[str, float]:
        """Of the weights that are not their own masters."""
        strategy = self.runtime.placement.layout.strategy
        are_masters = strategy == "fsdp" or (strategy == "ddp" and self.runtime.dtype == torch.float32)
        weights = zip(self.runtime.blueprint.shapes, self.runtime.engine.weight_memory(), strict=True)
        return {
            name: values.sum(dtype=torch.float32).item()
            for name, values in weights
            if not (are_masters and name in self.trained) and values.is_floating_point()
        }


def _has_users_forward_hook(layer: nn.Module) -> bool:
    hooks = (*layer._forward_hooks.values(), *layer._forward_pre_hooks.values())
    return any(not str(getattr(hook, "__module__", "")).startswith(("torch.", "deepspeed.")) for hook in hooks)
