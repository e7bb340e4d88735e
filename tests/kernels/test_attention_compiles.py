"""Gluon has no interpreter, but it compiles for Hopper without one. tests/gpu/test_attention.py checks the results."""

import functools
from types import SimpleNamespace

import pytest
import torch

from qvltrain_kernels.attention import Segments

HOPPER_SHARED_BYTES = 227 * 1024


@pytest.mark.slow
def test_attention_fits_hopper_and_its_matmuls_stay_asynchronous(monkeypatch):
    pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import JITFunction

    from qvltrain_kernels import attention_triton

    target, run, kernels = GPUTarget("cuda", 90, 32), JITFunction.run, []
    hopper = SimpleNamespace(get_current_device=int, get_current_stream=int, get_current_target=lambda: target)
    monkeypatch.setattr("triton.runtime.jit.driver", SimpleNamespace(active=hopper))
    monkeypatch.setattr(JITFunction, "run", lambda *a, **k: kernels.append(run(*a, **k | {"warmup": True})))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(multi_processor_count=132))
    empty = functools.partial(torch.empty, dtype=torch.bfloat16, requires_grad=True)
    inputs = [empty(200, heads, 128) for heads in (4, 2, 2)]
    attention_triton.triton_attention(*inputs, Segments([200]), True).sum().backward()

    assert len(kernels) == 3
    for kernel in kernels:
        assert kernel.metadata.shared <= HOPPER_SHARED_BYTES
        # Where ptxas cannot keep matmuls in flight, it waits after each one.
        assert 0 < 4 * kernel.asm["sass"].count("WARPGROUP.DEPBAR") < kernel.asm["sass"].count("HGMMA")
