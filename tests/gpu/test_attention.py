"""Our attention kernels against the float64 formula. Gluon has no interpreter, so only a GPU can run them."""

import math

import pytest
import torch

from qvltrain.data.batches.prefixes import sharing_of
from qvltrain.runtime.replay import FixedSegments
from qvltrain_kernels.attention import Segments
from tests.kernels.cases import TOLERANCES, assert_same_function, attended, random, seeded  # noqa: F401
from tests.support import relative_error

on_hopper = torch.cuda.is_available() and torch.cuda.get_device_capability()[0] == 9
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not on_hopper, reason="for Hopper")]

# By head size: query heads, key heads, causal, dtype. Each takes some seconds to compile.
SHAPES = {
    32: (7, 1, True, torch.float16),
    64: (16, 16, False, torch.bfloat16),
    72: (16, 16, False, torch.bfloat16),
    80: (16, 16, False, torch.bfloat16),
    128: (16, 8, True, torch.bfloat16),
    256: (8, 2, True, torch.bfloat16),
}
LENGTHS = [1, 150, 64, 7, 128, 777, 513, 192, 1300]


def inputs_of(tokens, head_dim):
    heads, key_heads, _, dtype = SHAPES[head_dim]
    return [random(tokens, count, head_dim, dtype=dtype) for count in (heads, key_heads, key_heads)]


def ours(inputs, segments):
    from qvltrain_kernels.attention_triton import triton_attention

    return triton_attention(*inputs, segments, SHAPES[inputs[0].shape[2]][2])


def formula(inputs, lengths):
    return attended(*inputs, lengths, SHAPES[inputs[0].shape[2]][2])


def results(inputs, segments):
    output = ours(inputs, segments)
    return output, *torch.autograd.grad(output, inputs, output.detach())


@pytest.mark.parametrize(("head_dim", "lengths"), [*((size, LENGTHS) for size in SHAPES), (80, [64, 48, 4, 64] * 20)])
def test_outputs_and_gradients(head_dim, lengths):
    inputs = inputs_of(sum(lengths), head_dim)
    assert_same_function(lambda *x: ours(x, Segments(lengths)), lambda *x: formula(x, lengths), inputs)


def test_heads_that_lie_side_by_side_in_one_tensor():
    assert_same_function(
        lambda qkv: ours(qkv.unbind(1), Segments(LENGTHS)),
        lambda qkv: formula(qkv.unbind(1), LENGTHS),
        [random(sum(LENGTHS), 3, 16, 72, dtype=torch.bfloat16)],
    )


@pytest.mark.parametrize("head_dim", [32, 128, 256])
def test_shared_prefixes_equal_whole_sequences(head_dim):
    lengths = [700, 650, 900, 300, 40, 513, 514, 600]
    sharing = sharing_of(lengths, [0, 333, 500, 129, 0, 0, 512, 1]).to(torch.device("cuda"))
    assert_same_function(
        lambda *inputs: ours(inputs, sharing.branches),
        lambda *inputs: formula([x[sharing.sources] for x in inputs], lengths)[sharing.places],
        inputs_of(len(sharing.places), head_dim),
    )


@pytest.mark.parametrize("head_dim", SHAPES)
def test_results_repeat_exactly_also_from_a_table_with_empty_rows(head_dim):
    lengths = 4 * LENGTHS
    inputs, fixed = inputs_of(sum(lengths), head_dim), FixedSegments(sum(lengths), 100)
    fixed.set(Segments(lengths[:-1]))
    assert all(map(torch.equal, results(inputs, Segments(lengths)), results(inputs, fixed)))


@pytest.mark.parametrize("head_dim", [32, 64, 128, 256])
@pytest.mark.parametrize("lead", [6, 30, 200])
def test_a_key_that_scores_far_above_the_nearby_ones(lead, head_dim):
    """The lead, in nats, is within the range of fp16, of bf16 only, and of neither."""
    query, key, value = (tensor.detach() for tensor in inputs_of(600, head_dim))
    query[:, :, 0], key[:, :, 0] = math.sqrt(head_dim), 0
    key[[3, 70], :, 0] = lead
    output = ours([query, key, value.requires_grad_()], Segments([600]))
    wide = value.detach().double().requires_grad_()
    expected, grad = formula([query.double(), key.double(), wide], [600]), torch.randn_like(output)
    assert relative_error(output, expected) < TOLERANCES[value.dtype]
    gradients = torch.autograd.grad(output, value, grad), torch.autograd.grad(expected, wide, grad.double())
    assert relative_error(gradients[0][0], gradients[1][0]) < TOLERANCES[value.dtype]


@pytest.mark.parametrize("head_dim", [72, 128])
def test_a_segment_of_nan_spoils_no_other(head_dim):
    inputs = inputs_of(110, head_dim)
    for tensor in inputs:
        tensor.detach()[70:90] = math.nan
    for result in results(inputs, Segments([70, 20, 20])):
        assert result[:70].isfinite().all() and result[90:].isfinite().all()
