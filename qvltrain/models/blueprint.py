"""A model without memory: its modules on the meta device, what trains, and where each value will come from."""

import copy
import math
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from qvltrain.config.schema import ModelConfig
from qvltrain.errors import UserError
from qvltrain.models.layers.linear import Adaptable
from qvltrain.models.lora import attach_lora, attach_token_rows, first_matrix
from qvltrain.models.merging import MAGNITUDE, TOKEN_ROWS, is_added
from qvltrain.models.network import Network, part_of
from qvltrain.models.peft_experts import is_of_experts
from qvltrain.models.peft_files import PEFT_WEIGHTS, TABLES, StoredAdapter
from qvltrain.models.quantized_files import StoredNF4, require_bitsandbytes
from qvltrain.models.selection import Selection, owner_of
from qvltrain.models.source import EMBEDDING, ReadWeight, Room, Source, fill
from qvltrain.models.stored_experts import Readable
from qvltrain.models.vocabulary import VocabularyChange
from qvltrain_kernels.nf4 import MOST_ELEMENTS, NF4Format, NF4Weight

# Follows a quantised weight's name, in that of the parameter with its bytes.
PACKED = ".packed"


def open_model(config: ModelConfig) -> tuple[Source, StoredAdapter | None]:
    """`model.path` with the tokens that the config and its adapter add, and that adapter."""
    if config.adapter is None:
        return Source(config.path, VocabularyChange(config.new_tokens)), None
    stored = StoredAdapter(config.adapter, Source(config.path))
    return Source(config.path, stored.vocabulary_change(config.new_tokens)), stored


class Blueprint:
    def __init__(self, config: ModelConfig, seed: int = 0, with_head: bool = True) -> None:
        self.config, self.seed = config, seed
        self.source, adapter = open_model(config)
        self.architecture = self.source.architecture
        self.adapter_fingerprint = adapter.fingerprint if adapter else None
        self._stored: dict[str, Readable] = {
            name: tensor
            for name, tensor in (adapter.tensors if adapter else {}).items()
            if with_head or owner_of(name) != TABLES[1]
        }
        with torch.device("meta"):
            self.skeleton = model = Network(self.architecture, with_head)  # for its layers' sizes
            selection = Selection(model, config, with_head)
            weights = {name for name, _ in model.named_parameters()}
            # The source's weights that take other values.
            self.whole = weights & {*self._stored, *selection.full} if config.adapted else weights - selection.frozen
            self.additions = attach_lora(model, config, selection, adapter)
            self.additions.token_ids = attach_token_rows(model, config, self.source.vocabulary, self.whole, adapter)
        self.adapter = self.additions.lora
        if config.fp8:
            model.language.use_float8()
        self.shapes = {name: tuple(value.shape) for name, value in model.named_parameters()}

        def trains(name: str) -> bool:
            asked = name in selection.full or (name.endswith(TOKEN_ROWS) and bool(config.new_tokens))
            return asked or (f"{owner_of(name)}.weight" if is_added(name) else name) not in selection.frozen

        # What an export needs. An adapter that is continued may reach into frozen parts.
        self.changed = [name for name in self.shapes if is_added(name) or name in self.whole]
        self.trained = list(filter(trains, self.changed))
        self.quantized = self._quantized_weights()
        self.warnings: list[str] = []
        if adapter is not None:
            self._check_stored()
            differences = adapter.differences(self.source.vocabulary, bool(self.quantized))
            self.warnings = [f"model.adapter: {difference}" for difference in differences]
        self._refuse_combinations()
        self._refuse_idle_exceptions(selection)

    def _check_stored(self) -> None:
        if other := [name for name in self._stored if name not in self.shapes]:
            raise UserError(
                f"model.adapter: {other[0]} in {PEFT_WEIGHTS} is not a LoRA matrix or a weight of the model"
            )
        for name in self.changed:
            tensor, shape = self._stored.get(name), self.shapes[name]
            if tensor.shape != shape if tensor else is_added(name) and not name.endswith(TOKEN_ROWS):
                raise UserError(
                    f"model.adapter: {name} is missing or not of shape {list(shape)}; is it for another model?"
                )

    def _refuse_combinations(self) -> None:
        mixture = self.architecture.text.mixture
        if self.config.router_loss and mixture is None:
            raise UserError("model.router_loss: this model is no mixture of experts")
        if self.config.fp8:
            if mixture is not None:
                raise UserError("model.fp8 does not work with a mixture of experts; set model.fp8=false")
            self.refuse_if_quantized("model.fp8", "set model.fp8=false")
            if self.adapter is not None and self.adapter.use_dora:
                raise UserError("model.fp8 does not work with DoRA (use_dora); set model.fp8=false")
        if self.adapter is not None and (both := sorted(self.whole & self.quantized.keys())):
            key = "model.adapter" if both[0] in self._stored else "model.full"
            self.refuse_if_quantized(f"{key}, with all of {both[0]},", "4-bit weights stay frozen")
        if self.adapter is not None and any(is_of_experts(owner_of(name)) for name in self.whole):
            raise UserError("model.full: PEFT has no place for whole experts; name self_attn or mlp.gate, not mlp")

    def _refuse_idle_exceptions(self, selection: Selection) -> None:
        """Under LoRA, a weight that is merely not frozen does not train."""
        reached = self.whole | {f"{owner_of(name)}.weight" for name in self.shapes if name.endswith(".lora_A")}
        for setting, weights in selection.exceptions.items():
            if reached.isdisjoint(weights):
                raise UserError(f"{setting} means no layer with an adapter; to train it beside LoRA, use model.full")

    def _quantized_weights(self) -> dict[str, NF4Format]:
        """Those that stay in NF4 on the device. Only linear layers can; a checkpoint's others load dequantised."""
        linear = [f"{name}.weight" for name, layer in self.skeleton.named_modules() if isinstance(layer, Adaptable)]
        asked = [name for name in linear if self.config.quantize and part_of(name) == "language"]
        formats = {name: NF4Format(self.shapes[name]) for name in asked}
        if large := [name for name in asked if math.prod(self.shapes[name]) > MOST_ELEMENTS]:
            raise UserError(f"model.quantize: {large[0]} has more elements than bitsandbytes can count, 2³¹")
        if (stored := self.architecture.quantization) is None or stored.method != "bitsandbytes":
            return formats
        # Its maker chose which matrices stay in 16 bits, but bitsandbytes gave no choice for the experts.
        experts = {name: format for name, format in formats.items() if len(format.shape) > 2}
        tensors = {name: self.source.tensors.get(name) for name in linear}
        return experts | {name: tensor.format for name, tensor in tensors.items() if isinstance(tensor, StoredNF4)}

    def refuse_if_quantized(self, what: str, advice: str) -> None:
        if self.quantized:
            cause = "model.quantize: nf4" if self.config.quantize else "the NF4 checkpoint in model.path"
            raise UserError(f"{what} does not work with {cause}; {advice}")

    def check_trainable(self) -> None:
        if not self.quantized.keys().isdisjoint(self.trained):
            self.refuse_if_quantized("Training without model.lora", "4-bit weights stay frozen, so set model.lora")

    def build(self, dtype: torch.dtype = torch.float32) -> Network:
        """A fresh model on the meta device, for an engine to shard and fill. NF4 weights dequantise to `dtype`."""
        model = copy.deepcopy(self.skeleton)
        for name, format in self.quantized.items():
            owner, _, attribute = name.rpartition(".")
            module = model.get_submodule(owner)
            delattr(module, attribute)
            with torch.device("meta"):
                module.add_module(attribute, NF4Weight(format, dtype))
        trained = set(self.trained)
        for name, value in model.named_parameters():
            value.requires_grad_(name in trained)
        return model

    def check(self) -> None:
        """Fetch the weights if need be, and compare their names and shapes with the model's."""
        if not self.trained:
            frozen = [*self.config.freeze, *self.config.freeze_parameters, self.config.freeze_parameters_regex]
            raise UserError(f"model.freeze: with {', '.join(filter(None, frozen))} frozen, nothing is left to train")
        if self.adapter is not None and not any(name.endswith(".lora_A") for name in self.changed):
            raise UserError("model.lora: model.freeze and model.full leave no linear layer to adapt")
        if self.quantized:
            require_bitsandbytes("model.quantize" if self.config.quantize else "model.path")
        self.source.check({name: shape for name, shape in self.shapes.items() if not is_added(name)})

    def read(self, name: str, start: int, stop: int) -> Tensor:
        """A parameter's values before training."""
        if name in self._stored:
            return self._stored[name].read(start, stop)
        return self._first_values(name)[start:stop] if is_added(name) else self.source.read(name, start, stop)

    def _first_values(self, name: str) -> Tensor:
        """Of an added parameter, with which the model computes what it did without."""
        weight = f"{owner_of(name)}.weight"
        if name.endswith(TOKEN_ROWS):
            width, ids = self.shapes[name][1], self.additions.token_ids[owner_of(name)]
            return torch.cat([self.source.read(weight, row * width, (row + 1) * width) for row in ids])
        if not name.endswith(MAGNITUDE):
            return first_matrix(name, self.shapes[name], self.seed)
        values = self.source.whole(weight)
        if weight in self.quantized and not isinstance(self.source.tensors[weight], StoredNF4):
            # The norms must be those of the weight as it is used, and a CPU quantises slowly.
            format = self.quantized[weight]
            codes, *scales = format.parts(format.quantize(values.cuda() if torch.cuda.is_initialized() else values))
            values = format.decode(codes, format.scales(*scales), format.shape, torch.float32)
        return torch.linalg.vector_norm(values.float(), dim=1).cpu()

    def fill(self, rooms: Sequence[Room], read: ReadWeight, device: torch.device) -> None:
        """Fill a built model's parameters, or shards of them. Quantising happens on `device`."""
        fill((room for room in rooms if not room.name.endswith(PACKED)), read)
        for tensor, name, start in rooms:
            if name.endswith(PACKED):
                tensor.detach().copy_(self._packed(name.removesuffix(PACKED), device)[start : start + len(tensor)])

    def _packed(self, name: str, device: torch.device) -> Tensor:
        """Whole, even for a shard: the scales' offset is a mean over the weight."""
        stored = self.source.tensors[name]
        if isinstance(stored, StoredNF4):
            return stored.packed()
        return self.quantized[name].quantize(self.source.whole(name), device)

    def dequantization_bytes(self, element_size: int) -> int:
        """One weight is dequantised at a time."""
        return max((format.temporary_bytes(element_size) for format in self.quantized.values()), default=0)

    def host_weights(self) -> list[str]:
        """Beside NF4, an embedding that is only looked up in need not take a GPU's memory: a pass reads few rows."""
        return [EMBEDDING] * (bool(self.quantized) and not (self.skeleton.lm_head is None or EMBEDDING in self.trained))

    def counts(self, trained_only: bool = False) -> Counter[str]:
        """Parameter elements by part."""
        counts: Counter[str] = Counter()
        for name in self.trained if trained_only else self.shapes:
            counts[part_of(name)] += torch.Size(self.shapes[name]).numel()
        return counts

    def describe(self) -> str:
        trained, totals = self.counts(trained_only=True), self.counts()
        kinds: dict[str, set[str]] = {part: set() for part in totals}
        for name in self.trained:
            kinds[part_of(name)].add("LoRA" if ".lora_" in name else "trained")
        parts = "; ".join(
            f"{part}: {trained[part]:,} of {total:,} {' and '.join(sorted(kinds[part]))}"
            if trained[part]
            else f"{part}: {total:,} frozen"
            for part, total in totals.items()
        )
        quantized = sum(torch.Size(self.shapes[name]).numel() for name in self.quantized)
        return parts + f"; {quantized:,} in NF4" * bool(quantized)
