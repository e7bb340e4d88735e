"""Our model against transformers', in fp32."""

import shutil

import pytest
import torch
import transformers

from qvltrain.demo.tiny_model import write_tiny_model
from qvltrain.models.layers.block import Recompute
from tests.support import assert_close_tensors, chat, direct, read_jsonl, reference, relative_error
from tests.support.small_tiles import use_small_tiles

TOLERANCE = 1e-5
CASES = {"text": [1], "picture": [0], "several pictures": [5], "packed": [0, 1, 2, 3, 4, 5]}


def assert_matches_transformers(folder, rows, engine=None):
    engine = engine or direct.build_engine(folder)
    batch = direct.pack(engine, direct.sequences_of(folder, rows))
    model, processor = reference.load_model(folder), reference.load_processor(folder)
    encoded = [reference.encode(processor, row)[0] for row in rows]
    assert batch.ids[: batch.local_tokens].tolist() == [
        i for inputs in encoded for i in inputs["input_ids"][0].tolist()
    ]
    expected_logits = torch.cat([reference.logits(model, inputs) for inputs in encoded])
    assert relative_error(direct.logits(engine, batch), expected_logits) < TOLERANCE

    loss, gradients = direct.loss_and_gradients(engine, batch)
    expected = reference.step_loss(model, processor, rows)
    expected.backward()
    assert relative_error(loss, expected) < TOLERANCE
    expected_gradients = {n: torch.zeros_like(p) if p.grad is None else p.grad for n, p in model.named_parameters()}
    assert_close_tensors(gradients, expected_gradients, TOLERANCE)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("model", ["tiny_model", "untied_model"])
def test_logits_loss_and_gradients(request, model, case, sft_rows):
    rows = read_jsonl(sft_rows)
    assert_matches_transformers(request.getfixturevalue(model), [rows[number] for number in CASES[case]])


def test_published_head_sizes(tmp_path, sft_rows):
    write_tiny_model(tmp_path, {"head_dim": 128}, {"hidden_size": 144, "num_heads": 2})
    assert_matches_transformers(tmp_path, read_jsonl(sft_rows)[:3])


@pytest.mark.parametrize("level", list(Recompute)[1:])
def test_recomputation_changes_nothing(tiny_model, sft_rows, level, monkeypatch):
    use_small_tiles(monkeypatch)
    engine = direct.build_engine(tiny_model)
    for block in engine.model.blocks():
        block.recompute = level
    assert_matches_transformers(tiny_model, read_jsonl(sft_rows)[:3], engine)


@pytest.mark.parametrize("family", ["Qwen3", "Qwen2", "Llama"])
def test_text_only_families(tmp_path, tiny_model, family):
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(
        vocab_size=320, hidden_size=48, intermediate_size=64, num_hidden_layers=2, num_attention_heads=6,
        num_key_value_heads=2, tie_word_embeddings=family != "Qwen2", pad_token_id=68, initializer_range=0.1,
    )  # fmt: skip
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(tiny_model / name, tmp_path)
    assert_matches_transformers(tmp_path, [chat("see the tree", "yes, there"), chat("and?", "no", "why", "because")])


def test_a_row_cannot_see_its_neighbour(tiny_model, sft_rows):
    rows = read_jsonl(sft_rows)
    engine = direct.build_engine(tiny_model)
    first, other, second = direct.sequences_of(tiny_model, [rows[0], rows[5], rows[2]])
    after_first = direct.logits(engine, direct.pack(engine, [first, second]))[len(first) :]
    after_other = direct.logits(engine, direct.pack(engine, [other, second]))[len(other) :]
    assert relative_error(after_other, after_first) < 1e-6


@pytest.mark.parametrize(("freeze", "saves"), [(["vision", "aligner"], False), ([], True)])
def test_a_frozen_tower_saves_nothing_for_backward(tiny_model, sft_rows, freeze, saves):
    engine, saved = direct.build_engine(tiny_model, freeze=freeze), []
    batch = direct.pack(engine, direct.sequences_of(tiny_model, read_jsonl(sft_rows)[:1]))
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        engine.model.encode(batch.pictures)
    assert bool(saved) == saves


def test_rope_angles_stay_float32_in_a_bf16_model(tiny_model):
    language = direct.build_engine(tiny_model, dtype=torch.bfloat16).model.language
    cos, _ = language.angles(torch.tensor([[30001] * 3]))
    exact = 30001 / 5e6 ** (torch.arange(0, 32, 2, dtype=torch.float64) / 32)
    assert (cos[0] - exact.cos()).abs().max() < 5e-3
