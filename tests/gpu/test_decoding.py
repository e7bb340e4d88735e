import pytest
import torch

from qvltrain.config.schema import LoraConfig
from qvltrain.data.chat.sequence import TokenSequence
from qvltrain.demo.tiny_model import write_tiny_model
from qvltrain.generation.generate import Generator, Request
from qvltrain.generation.sampling import Sampling
from qvltrain.generation.slots import Arrival, Slots
from qvltrain_kernels import decode_linear
from tests.gpu.waits import no_waits_in
from tests.support import direct, read_jsonl
from tests.support.mixtures import write_mixture
from tests.support.refilling import random_requests

pytestmark = pytest.mark.gpu

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPES = torch.bfloat16, torch.float32


@pytest.fixture(scope="module")
def wide_model(tmp_path_factory):
    """Wide enough for the decoding step's own matmuls."""
    text = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 128}
    return write_tiny_model(tmp_path_factory.mktemp("wide"), text, spread=0.03)


def log_prob_gaps(engine, exact):
    """Between what `engine` samples with, and one plain pass of `exact` over the prompt and the completion."""
    requests, gaps = [Request(request.prompt, range(8)) for request in random_requests(0, 3, longest=150)], []
    with engine.unsharded() as model:
        groups = Generator(model, 512).generate(requests, Sampling(50, ()))
    exact.model.eval()
    for request, group in zip(requests, groups):
        for completion in group:
            ids = torch.tensor([*request.prompt.ids, *completion.ids])
            batch = direct.pack(exact, [TokenSequence(ids.numpy(), torch.zeros(len(ids)).numpy())])
            log_probs = direct.logits(exact, batch)[len(request.prompt) - 1 : -1].log_softmax(-1).cpu()
            gaps.append(torch.tensor(completion.log_probs) - log_probs[range(50), completion.ids])
    return torch.cat(gaps).abs()


@pytest.mark.parametrize("settings", [{}, {"lora": LoraConfig(rank=8)}, {"lora": LoraConfig(use_dora=True)}], ids=str)
def test_the_fused_step_samples_with_the_probabilities_of_a_float32_pass(wide_model, settings, monkeypatch):
    engine, exact = (direct.build_engine(wide_model, DEVICE, dtype, **settings) for dtype in DTYPES)
    torch.manual_seed(0)
    for (name, value), wide in zip(engine.model.named_parameters(), exact.model.parameters(), strict=True):
        wide.data.copy_(value.data.normal_(std=0.02) if "lora_B" in name else value.data)
    taken, takes = [], decode_linear.takes
    monkeypatch.setattr(decode_linear, "takes", lambda *arguments: taken.append(takes(*arguments)) or taken[-1])
    assert log_prob_gaps(engine, exact).max() < 0.1
    assert set(taken) <= {decode_linear.runs_on(engine.device)}


def test_so_does_a_mixture(wide_model, tmp_path):
    """By the median, because rounding sends a few tokens to other experts."""
    folder = write_mixture(tmp_path / "mixture", wide_model)
    assert log_prob_gaps(*(direct.build_engine(folder, DEVICE, dtype) for dtype in DTYPES)).median() < 0.02


@torch.no_grad()
def test_a_prefill_and_the_capture_after_it_never_wait(tiny_model, sft_rows):
    model = direct.build_engine(tiny_model, DEVICE, torch.bfloat16).model.eval()
    prompts = direct.sequences_of(tiny_model, read_jsonl(sft_rows)[:2])
    arrivals = [Arrival(prompt, 0, (1, 2), [2 * n, 2 * n + 1], 1000 * n) for n, prompt in enumerate(prompts)]
    slots = Slots(model, Sampling(8, ()), 4, 2000)
    with no_waits_in("generation"):
        slots.fill(arrivals, 2000)
        slots.advance(7)
    assert slots.progress() == [(True, 8)] * 4
