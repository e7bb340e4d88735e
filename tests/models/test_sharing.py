"""A stream that holds prefixes once gives the losses and gradients of whole sequences."""

import random

import pytest
import torch
import torch.nn.functional as F

from qvltrain.config.schema import LoraConfig
from qvltrain.data.batches.collate import Collator
from qvltrain.data.batches.prefixes import sharing_of
from qvltrain.models.layers.block import Recompute
from qvltrain.models.layers.sharing import on_expansion
from qvltrain_kernels.attention import attention_reference
from qvltrain_kernels.branches import Branches
from tests.support import assert_close_tensors, direct
from tests.support.branches import seen_by_queries
from tests.support.prefixes import apart, random_rows
from tests.support.qwen3_5 import needs_transformers, write_qwen3_5


@pytest.fixture(scope="module")
def engines(tiny_model):
    lora = direct.build_engine(tiny_model, lora=LoraConfig(rank=4))
    for name, value in lora.model.named_parameters():
        if "lora_B" in name:
            value.data.normal_(std=0.05, generator=torch.Generator().manual_seed(0))
    return direct.build_engine(tiny_model), lora


def assert_sharing_changes_nothing(engine, seed, level):
    sequences, keys = random_rows(random.Random(seed))
    collate = Collator(engine.model.architecture.vision, always_pictures=True)
    for block in engine.model.blocks():
        block.recompute = level
    shared, whole = collate(sequences, keys), collate(sequences, apart(keys))
    assert shared.local_tokens < whole.local_tokens
    (loss, gradients), expected = (direct.loss_and_gradients(engine, batch) for batch in (shared, whole))
    torch.testing.assert_close(loss, expected[0], rtol=1e-6, atol=0)
    assert_close_tensors(gradients, expected[1], 1e-5)


@pytest.mark.parametrize("seed", range(12))
def test_losses_and_gradients_equal_the_unshared_ones(engines, seed):
    assert_sharing_changes_nothing(engines[seed % 2], seed, Recompute(seed // 2))


@pytest.mark.parametrize("level", [Recompute.NONE, Recompute.FULL])
def test_so_do_those_of_a_kernel_that_reads_prefixes_in_place(engines, monkeypatch, level):
    layouts = set()

    def attention(query, key, value, segments, causal):
        layouts.add(type(segments))
        if not isinstance(segments, Branches):
            return attention_reference(query, key, value, segments, causal)
        by_head, mask = (x.transpose(0, 1) for x in (query, key, value)), seen_by_queries(segments).bool()
        return F.scaled_dot_product_attention(*by_head, mask, enable_gqa=True).transpose(0, 1)

    monkeypatch.setattr(engines[0].model, "attention", attention)
    monkeypatch.setattr("qvltrain.models.layers.attention.takes_branches", lambda *_: True)
    assert_sharing_changes_nothing(engines[0], 0, level)
    assert Branches in layouts


@pytest.mark.slow
@needs_transformers
def test_so_do_those_of_a_recurrent_mixer(tmp_path):
    engine = direct.build_engine(write_qwen3_5(tmp_path))
    for seed, level in enumerate((Recompute.NONE, Recompute.FULL)):
        assert_sharing_changes_nothing(engine, seed, level)


def test_the_copies_gradients_are_summed_in_float32():
    """In bfloat16, 256 + 1 is 256."""
    copies = 600
    sharing = sharing_of([2] * copies, [0] + [1] * (copies - 1))
    stream = torch.zeros(copies + 1, 1, 8, dtype=torch.bfloat16, requires_grad=True)
    on_expansion(lambda x: x.unflatten(0, (-1, 2)).cumsum(1).flatten(0, 1), [stream], sharing).sum().backward()
    assert stream.grad[:, 0, 0].tolist() == [torch.tensor(copies + 1.0).bfloat16().item()] + [1] * copies
