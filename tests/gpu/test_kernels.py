import pytest
import torch

from qvltrain.models.layers.backends import attention_by_shape, varlen_attention
from qvltrain_kernels import pointwise
from qvltrain_kernels.attention import Segments, attention_reference
from qvltrain_kernels.linear import project_gelu
from qvltrain_kernels.rope import rope, rope_packed
from tests.kernels.cases import *  # noqa: F403
from tests.kernels.cases import assert_same_function, attended, random, rotated
from tests.support import relative_error

pytestmark = pytest.mark.gpu


def test_rope_at_65536_patches():
    angles = 50 * torch.rand(65536, 36, device="cuda")
    assert_same_function(
        lambda qkv: torch.stack(rope_packed(qkv, angles.cos(), angles.sin())[:2]),
        lambda qkv: torch.stack([rotated(qkv[:, 0], angles), rotated(qkv[:, 1], angles)]),
        [random(65536, 3, 16, 72, dtype=torch.bfloat16)],
    )


@pytest.mark.parametrize(("head_dim", "normed"), [(72, False), (128, True)])
def test_rope_past_two_to_the_31_elements(head_dim, normed):
    tokens = 2**31 // (16 * head_dim) + 4099
    angles = 50 * torch.rand(tokens, head_dim // 2, device="cuda")
    x = torch.randn(tokens, 16, head_dim, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    weight = random(head_dim, dtype=torch.bfloat16) if normed else None
    output, grad = rope(x, angles.cos(), angles.sin(), weight), torch.randn_like(x)
    output.backward(grad)
    for part in (slice(0, 64), slice(-8192, None)):
        wide = x[part].detach().double().requires_grad_()
        expected = rotated(
            torch.rms_norm(wide, [head_dim], weight.detach().double(), 1e-6) if normed else wide, angles[part]
        )
        expected.backward(grad[part].double())
        assert relative_error(output[part], expected) < 4e-3
        assert relative_error(x.grad[part], wide.grad) < 4e-3


@pytest.mark.parametrize("attention", [varlen_attention, attention_by_shape, attention_reference])
@pytest.mark.parametrize("lengths", [[300, 2077, 41, 500], [8269]])
def test_attention_back_ends(attention, lengths):
    if attention is attention_by_shape and torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("for Hopper")
    inputs = [random(sum(lengths), count, 128, dtype=torch.bfloat16) for count in (4, 2, 2)]
    assert_same_function(
        lambda *x: attention(*x, Segments(lengths), True), lambda *x: attended(*x, lengths, True), inputs
    )
    first = lengths[0]
    changed = [torch.cat([torch.randn_like(x[:first]), x[first:]]) for x in inputs]
    assert torch.equal(*(attention(*x, Segments(lengths), True)[first:] for x in (inputs, changed)))


@pytest.mark.parametrize("fused", [pointwise.fused, pointwise.compiled, pointwise.liger])
def test_fused_norms_and_activations(fused):
    def chain(ops):
        def apply(x, update, weight, bias):
            x, normed = ops.add_rms_norm(x, update, weight, 1e-6)
            x, other = ops.add_layer_norm(x, normed, weight, bias, 1e-6)
            return ops.rms_norm(x, weight, 1e-6) * ops.gelu_tanh(other)

        return apply

    inputs = [random(*shape, dtype=torch.float16) for shape in [(96, 1152), (96, 1152), (1152,), (1152,)]]
    assert_same_function(chain(fused()), chain(pointwise.Pointwise()), inputs)


def test_gelu_in_the_products_epilogue():
    x, weight, bias = (random(*shape, dtype=torch.float16).detach() for shape in [(96, 1152), (4304, 1152), (4304,)])
    product = x.double() @ (weight / 32).double().t() + bias.double()
    expected = torch.nn.functional.gelu(product, approximate="tanh")
    assert relative_error(project_gelu(x, weight / 32, bias), expected) < 5e-4
