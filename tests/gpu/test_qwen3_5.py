import pytest
import torch

import qvltrain
from qvltrain.demo.tiny_model import write_random_weights
from qvltrain.models.layers.block import Recompute
from qvltrain_kernels.attention import Segments
from qvltrain_kernels.delta_rule import DeltaWeights, Projected, delta_rule
from tests.gpu.waits import no_waits_in
from tests.kernels.cases import assert_same_function
from tests.kernels.hybrid_cases import *  # noqa: F403
from tests.kernels.hybrid_cases import DEVICE, WIDTHS, assert_follows_the_recurrence, draw
from tests.support import SGD, assert_close_tensors, chat, direct, make_config, metrics, relative_error, write_rows
from tests.support.grpo import grpo_config
from tests.support.qwen3_5 import describe_qwen3_5

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("key_heads", "heads", "dtype", "recompute"),
    [(16, 16, torch.bfloat16, False), (2, 4, torch.bfloat16, True), (1, 3, torch.float16, False)],
)
def test_delta_rule_for_the_published_groups_of_heads(key_heads, heads, dtype, recompute):
    lengths = [1, 508, 256]
    assert_follows_the_recurrence(*draw(sum(lengths), key_heads, heads, (-5, 1), dtype), Segments(lengths), recompute)


@pytest.mark.parametrize("log_rates", [(-9, -7), (2, 3)], ids=["remembering", "forgetting"])
def test_delta_rule_at_the_extremes_of_decay(log_rates):
    """Against the plain form in float64, as the recurrence of so many tokens and heads would take 6 GB."""
    inputs, weights = draw(1000, 16, 16, log_rates)

    def rule(*x):
        return delta_rule(Projected(*x[:3]), DeltaWeights(*x[3:]), WIDTHS, Segments([1000]))

    assert_same_function(rule, rule, [*inputs, *weights])


@pytest.mark.parametrize(("values", "gradients"), [(2**-10, 2**-40), (2**10, 2**40)], ids=["small", "large"])
def test_delta_rule_with_gradients_beyond_the_range_of_fp16(values, gradients):
    inputs, weights = draw(1000, 16, 16)
    weights.filters.detach()[-16 * 128 :] *= values

    def rule(*x):
        return gradients * delta_rule(Projected(*x[:3]), DeltaWeights(*x[3:]), WIDTHS, Segments([700, 300]))

    assert_same_function(rule, rule, [*inputs, *weights])


def test_each_row_and_head_scales_its_own_gradient():
    """A row without a loss has zeros, and so has the first run of a CUDA graph."""
    inputs, weights = draw(900, 16, 16)
    sizes = torch.tensor([1, 0, 2**-30], device="cuda").repeat_interleave(300)[:, None] / 4 ** torch.arange(16).cuda()
    output = delta_rule(inputs, weights, WIDTHS, Segments([300] * 3))
    grad = torch.randn_like(output) * 2**20
    plain = torch.autograd.grad(output, inputs.a, grad, retain_graph=True)[0]
    scaled = torch.autograd.grad(output, inputs.a, (grad * sizes[..., None]).to(grad.dtype))[0]
    assert scaled.equal((plain * sizes).to(grad.dtype))


def test_a_repeated_token_does_not_upset_the_inverse():
    inputs, weights = draw(200, 2, 4, (-9, -7))
    with torch.no_grad():
        inputs.channels.copy_(inputs.channels[:1].clone() + 0.1 * inputs.channels)
        inputs.b.add_(4)
        output = delta_rule(inputs, weights, WIDTHS, Segments([200]))
        exact = delta_rule(Projected(*(x.double() for x in inputs)), weights, WIDTHS, Segments([200]))
    assert relative_error(output, exact) < 8e-3


def test_nothing_of_a_row_reaches_another_and_every_pass_has_the_same_bits():
    """With enough chunks to fill the GPU, where a race would show."""
    (inputs, weights), segments = draw(8192, 16, 16), Segments([3000, 70, 5122])
    grad = torch.randn(8192, 16, 128, device="cuda", dtype=torch.bfloat16)

    def other_rows():
        output = delta_rule(inputs, weights, WIDTHS, segments)
        return [torch.cat([x[:3000], x[3070:]]) for x in (output, *torch.autograd.grad(output, inputs, grad))]

    before = other_rows()
    for tensor in (*inputs, grad):
        tensor.detach()[3000:3070] = torch.nan
    assert all(map(torch.equal, before, other_rows()))


def test_delta_rule_past_two_to_the_31_elements():
    last, tokens = 300, 2**31 // 6144 + 1000
    (inputs, weights), grad = draw(tokens, 16, 16), torch.randn(tokens, 16, 128, device="cuda", dtype=torch.bfloat16)

    def results(inputs, lengths):
        output = delta_rule(inputs, weights, WIDTHS, Segments(lengths))
        return [x[-last:].clone() for x in (output, *torch.autograd.grad(output, inputs, grad[-len(output) :]))]

    alone = results(Projected(*(x[-last:] for x in inputs)), [last])
    assert all(map(torch.equal, results(inputs, [tokens - last, last]), alone))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_value_head_dim": 128}
    folder = describe_qwen3_5(tmp_path_factory.mktemp("hybrid"), heads)
    write_random_weights(folder, torch.bfloat16, "cpu", spread=0.05)
    return folder


@pytest.mark.parametrize("level", [Recompute.NONE, Recompute.CHEAP, Recompute.FULL])
def test_in_bf16_a_model_errs_about_as_its_plain_form_does_and_never_waits(model, level):
    sequences = direct.sequences_of(model, [chat("Count the trees. " * n, "one two three " * 9) for n in (4, 11)])

    def gradients(device, dtype):
        engine = direct.build_engine(model, device, dtype, freeze=["vision", "aligner"])
        for block in engine.model.blocks():
            block.recompute = level
        with no_waits_in("models/qwen3_5"):
            return direct.loss_and_gradients(engine, direct.pack(engine, sequences))[1]

    exact, plain = gradients("cpu", torch.float32), gradients("cpu", torch.bfloat16)
    rounding = max(relative_error(plain[name], exact[name]) for name in exact)
    assert rounding < 0.1
    assert_close_tensors(gradients(DEVICE, torch.bfloat16), exact, 2 * rounding)


def test_grpo_trains_on_the_log_probabilities_that_it_sampled_with(model, sft_rows, tmp_path):
    trainer = {"max_steps": 1, "accelerator": DEVICE, "devices": 1, "precision": "bf16-mixed"}
    config = grpo_config(model, sft_rows, tmp_path / "run", data={"workers": 0}, trainer=trainer)
    assert qvltrain.fit(config).metrics["rollout/logprob_gap"] < 0.03


def test_replayed_passes_give_what_ordinary_ones_give(model, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [chat("Count. " * n, "one two " * (20 - n)) for n in range(1, 17)])
    trainer = {"max_steps": 4, "accelerator": DEVICE, "devices": 1, "precision": "bf16-mixed"}
    for graphs in ("true", "false"):
        config = make_config(model, rows, tmp_path / graphs, trainer=trainer, optim=SGD, batch={"rows": 4})
        qvltrain.fit(config, [f"model.cuda_graphs={graphs}", "model.freeze=[vision,aligner]", "data.workers=0"])
    for replayed, ordinary in zip(metrics(tmp_path / "true"), metrics(tmp_path / "false"), strict=True):
        assert replayed["loss"] == pytest.approx(ordinary["loss"], rel=2e-3)
        assert replayed["grad_norm"] == pytest.approx(ordinary["grad_norm"], rel=0.03)
