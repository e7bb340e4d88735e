import pytest
import torch

from qvltrain.config.schema import OptimConfig
from qvltrain.generation.vllm.offload import Offload
from qvltrain.parallel.engines.offload import ShardOptimizer
from tests.support import chat, direct, relative_error


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_offload_frees_the_device_and_training_goes_on_as_before(tiny_model, device):
    engine = direct.build_engine(tiny_model, device, torch.bfloat16, compile=False)
    batch = direct.pack(engine, direct.sequences_of(tiny_model, [chat("Which digit?", "seven")]))
    loss, _ = direct.loss_and_gradients(engine, batch)
    offload, held = Offload(), torch.cuda.memory_allocated() if device == "cuda" else 0
    offload.move_out(engine.optimizer_memory(), engine.device, keep=engine.weight_memory())
    assert all(weight.untyped_storage().nbytes() for weight in engine.weight_memory())
    offload.move_out(engine.weight_memory(), engine.device)
    moved = sum(len(copy) for _, copies in offload.away for copy in copies)
    freed = held - torch.cuda.memory_allocated() if device == "cuda" else moved
    offload.move_back()
    # Working weights, masters and gradients.
    assert freed >= (2 + 4 + 4) * engine.local_parameters()
    assert direct.loss_and_gradients(engine, batch)[0].item() == pytest.approx(loss.item(), rel=1e-6)


@pytest.mark.parametrize("gradient_on_host", [False, True])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_state_that_streams_through_the_device_follows_torchs_adamw(device, gradient_on_host, monkeypatch):
    monkeypatch.setattr("qvltrain.parallel.engines.offload.OFFLOAD_CHUNK", 4096)
    optim, size = OptimConfig(), 10 * 4096 + 48
    exact = torch.nn.Parameter(torch.randn(size, dtype=torch.float64).float().double())
    group = {"params": [exact], "lr": 0.1, "weight_decay": 0.1}
    reference = torch.optim.AdamW([dict(group)], betas=tuple(optim.betas), eps=optim.eps)
    optimizer = ShardOptimizer([group], optim, torch.device(device), offloaded=True, pinned=True)
    state = optimizer.with_moments(optimizer.host_zeros(size).copy_(exact.detach()))
    working = torch.empty(size, device=device)
    for number in (1, 2, 3):
        gradient = torch.randn(size)
        exact.grad = gradient.double() / 4
        reference.step()
        gradient = gradient.to("cpu" if gradient_on_host else device)
        optimizer.prepare(number, grad_scale=1 / 4)
        with optimizer.updating():
            optimizer.apply(group, state, gradient, working)
    assert all(not tensor.is_cuda and (device == "cpu" or tensor.is_pinned()) for tensor in state.values())
    assert torch.equal(working.cpu(), state["weight"])
    for kind, expected in (reference.state[exact] | {"weight": exact.detach()}).items():
        assert kind == "step" or relative_error(state[kind], expected) < 1e-5
