"""PEFT's format for an adapter, read and written."""

import filecmp
import json
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qvltrain.config.json_files import read_json
from qvltrain.config.paths import export_hint
from qvltrain.config.schema import LoraConfig
from qvltrain.errors import UserError
from qvltrain.models.family import ModelFamily
from qvltrain.models.merging import LORA_MATRICES, TOKEN_ROWS, Additions, is_added
from qvltrain.models.peft_experts import flat_shape, is_of_experts, peft_order, read_expert_adapters, wrapper_name
from qvltrain.models.selection import owner_of
from qvltrain.models.source import EMBEDDING, HEAD, Source, fingerprint_of, locate
from qvltrain.models.tensor_file import StoredTensor, read_header, write_tensors
from qvltrain.models.vocabulary import Vocabulary, VocabularyChange, load_tokenizer

PEFT_PREFIX = "base_model.model."
PEFT_CONFIG, PEFT_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# Beside an adapter that trained over `model.quantize`. PEFT warns of keys in its own config that it does not know.
BASE_SETTINGS = "qvltrain_base.json"
UNSUPPORTED_KEYS = ("lora_bias", "layer_replication", "alora_invocation_tokens")
# The last word of our names, and what PEFT has in its place.
SUFFIXES = {kind: f"{kind}.weight" for kind in LORA_MATRICES} | {TOKEN_ROWS: "token_adapter.trainable_tokens_delta"}
TABLES = (owner_of(EMBEDDING), owner_of(HEAD))


class StoredAdapter:
    """`tensors` has our names."""

    def __init__(self, name: str, base: Source) -> None:
        self.folder, self.base = locate(name, "model.adapter"), base
        for file in (PEFT_CONFIG, PEFT_WEIGHTS):
            if not (self.folder / file).is_file():
                raise UserError(f"model.adapter: {self.folder} has no {file}{export_hint(self.folder)}")
        self.config = config = read_json(self.folder / PEFT_CONFIG)
        _refuse_variants(config)
        self.settings = LoraConfig(config.get("r", 8), config.get("lora_alpha", 8), config.get("lora_dropout", 0.0))
        self.settings.use_rslora, self.settings.use_dora = bool(config.get("use_rslora")), bool(config.get("use_dora"))
        named: dict[str, StoredTensor] = {}
        self._own_names: dict[str, str] = {}  # of its layers; an older transformers may have named them otherwise
        for key, tensor in read_header(self.folder / PEFT_WEIGHTS).items():
            for ours, theirs in SUFFIXES.items():
                key = key.replace(f".{theirs}", f".{ours}")
            key = key.removeprefix(PEFT_PREFIX)
            named[base.family.our_name(key)] = tensor
            self._own_names[owner_of(base.family.our_name(key))] = owner_of(key)
        self.fingerprint = fingerprint_of(named)
        self.tensors = read_expert_adapters(named, config, base.architecture.text.mixture)
        if base.architecture.text.tied and config.get("ensure_weight_tying") and EMBEDDING in self.tensors:
            self.tensors.pop(HEAD, None)

    def rank_and_alpha(self, layer: str) -> tuple[int, float]:
        names = list(filter(None, (self.base.family.hub_name(layer), self._own_names.get(layer))))

        def value(key: str, default: Any) -> Any:
            patterns = self.config.get(key) or {}
            found = (patterns[one] for one in patterns for name in names if re.match(rf"(.*\.)?({one})$", name))
            return next(found, default)

        try:
            return value("rank_pattern", self.settings.rank), value("alpha_pattern", self.settings.alpha)
        except re.error as error:
            raise UserError(f"model.adapter: a pattern in {PEFT_CONFIG} is no regular expression: {error}") from None

    def token_ids(self) -> dict[str, list[int]]:
        """For each table, the rows that the adapter replaces."""
        given = self.config.get("trainable_token_indices") or {}
        given = given if isinstance(given, dict) else {TABLES[0]: given}
        by_word = {name.rpartition(".")[2]: ids for name, ids in given.items()}
        tables = [table for table in TABLES if f"{table}.{TOKEN_ROWS}" in self.tensors]
        return {table: by_word.get(table.rpartition(".")[2], []) for table in tables}

    def vocabulary_change(self, new_tokens: list[str]) -> VocabularyChange:
        """With the run's own new tokens after the adapter's."""
        inherited, text = self._tokens(), self.base.architecture.text
        whole = [self.tensors[name].shape[0] for name in (EMBEDDING, HEAD) if name in self.tensors]
        beyond = [row + 1 for ids in self.token_ids().values() for row in ids if row >= text.vocabulary]
        # PEFT trains copies of whole tables, which unties them unless it is told otherwise.
        own_head = any(owner_of(name) == TABLES[1] for name in self.tensors)
        untied = text.tied and (own_head or (bool(whole) and not self.config.get("ensure_weight_tying")))
        tokens = list(dict.fromkeys([*inherited, *new_tokens]))
        return VocabularyChange(tokens, len(inherited), max(whole or beyond, default=None), untied)

    def differences(self, vocabulary: Vocabulary, quantized: bool) -> Iterator[str]:
        """Why the adapter will not compute what it did in training."""
        if (self.folder / BASE_SETTINGS).exists() and not quantized:
            yield "it trained over 4-bit weights and now runs over 16-bit ones; model.quantize=nf4 would match training"
        rows = {row for token in self._tokens() if (row := vocabulary.ids[token]) in vocabulary.pieces}
        if EMBEDDING not in self.tensors and (lost := rows.difference(self.token_ids().get(TABLES[0], []))):
            yield f"it was saved without the embedding's rows for {len(lost)} of its new tokens, so those start anew"

    def _tokens(self) -> list[str]:
        own, base = self.folder / "tokenizer.json", self.base.folder / "tokenizer.json"
        if not own.is_file():
            # ms-swift saves no tokenizer with an adapter.
            arguments = self.folder / "args.json"
            return (read_json(arguments).get("new_special_tokens") or []) if arguments.is_file() else []
        if base.is_file() and filecmp.cmp(own, base, shallow=False):
            return []
        known = load_tokenizer(self.base.folder).get_added_vocab()
        added = sorted(read_json(own).get("added_tokens", []), key=lambda token: token["id"])
        return [token["content"] for token in added if token["content"] not in known]


def _refuse_variants(config: dict[str, Any]) -> None:
    unsupported = [key for key in UNSUPPORTED_KEYS if config.get(key)]
    unsupported += [key for key, only in (("peft_type", "LORA"), ("bias", "none")) if config.get(key, only) != only]
    # These change the base weights, or pair the adapter with changed ones.
    if str(config.get("init_lora_weights")).startswith(("pissa", "olora", "corda", "loftq", "lora_ga")):
        unsupported.append("init_lora_weights")
    if unsupported:
        raise UserError(f"model.adapter: {unsupported[0]}: {config[unsupported[0]]} in {PEFT_CONFIG} is not supported")


def peft_name(name: str, family: ModelFamily) -> str:
    owner, _, kind = family.hub_name(name).rpartition(".")
    return f"{PEFT_PREFIX}{owner}.{SUFFIXES.get(kind, kind)}"


def write_adapter(
    target: Path,
    source: Source,
    additions: Additions,
    shapes: Mapping[str, tuple[int, ...]],
    whole: Callable[[str], Tensor],
) -> None:
    names = {name: name for name in shapes}
    if tied := source.architecture.text.tied and EMBEDDING in shapes:
        # PEFT wants the matrix under both of its names.
        names[HEAD] = EMBEDDING
    layout = {
        peft_name(wrapper_name(name, shapes), source.family): (torch.float32, flat_shape(name, shapes[ours]))
        for name, ours in names.items()
    }
    write_tensors(target / PEFT_WEIGHTS, layout, (peft_order(name, whole(name)).float() for name in names.values()))
    config = _config(source, additions, shapes) | ({"ensure_weight_tying": True} if tied else {})
    (target / PEFT_CONFIG).write_text(json.dumps(config, indent=2))


def _config(source: Source, additions: Additions, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
    settings = additions.lora
    assert settings is not None
    module = source.family.hub_name
    ranks = {owner_of(name): shape[-2] for name, shape in shapes.items() if name.endswith(".lora_A")}
    experts = set(filter(is_of_experts, ranks))
    optional = {
        "use_rslora": settings.use_rslora,
        "use_dora": settings.use_dora,
        "rank_pattern": {module(layer): rank for layer, rank in ranks.items() if rank != settings.rank},
        "alpha_pattern": {module(layer): _plain(alpha) for layer, alpha in additions.alphas.items()},
        "target_parameters": sorted(map(module, experts)),
        "modules_to_save": sorted({module(owner_of(name)) for name in shapes if not is_added(name)}),
        "trainable_token_indices": {module(table): ids for table, ids in additions.token_ids.items()},
    }
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": source.lasting_name,
        "r": settings.rank,
        "lora_alpha": _plain(settings.alpha),
        "lora_dropout": 0.0 if experts else settings.dropout,  # PEFT refuses it on experts.
        "bias": "none",
        "inference_mode": True,
        "target_modules": sorted(map(module, ranks.keys() - experts)),
    } | {key: value for key, value in optional.items() if value}


def _plain(number: float) -> float:
    return int(number) if float(number).is_integer() else number
