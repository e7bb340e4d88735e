import os
import subprocess
import sys

import pytest
import torch

from tests.kernel_cases import (  # noqa: F401  (collected here, they test the PyTorch references)
    seeded,
    test_a_new_step_overwrites_the_last_steps_sum,
    test_accumulate,
    test_adamw_matches_pytorch,
    test_cross_entropy,
    test_decode_attention,
    test_rope,
    test_swiglu_of_two_projections,
)
from tests.support import ROOT, relative_error


def test_triton_kernels_in_the_interpreter():
    """In a process of its own, because Triton reads the switch when it is imported."""
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "tests.interpreter", "tests/kernel_cases.py"]
    environment = os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-4000:]


def test_float8_products_stay_near_the_exact_ones():
    pytest.importorskip("torchao")
    from qvltrain_kernels.float8 import project_float8

    inputs = [torch.randn(rows, 64).bfloat16().requires_grad_() for rows in (32, 48, 16)]
    wide = [tensor.detach().double().requires_grad_() for tensor in inputs]
    output, expected = torch.cat(project_float8(inputs[0], inputs[1:]), dim=1), wide[0] @ torch.cat(wide[1:]).t()
    grad = 1e-6 * torch.randn_like(output)
    assert relative_error(output, expected) < 0.05
    for ours, exact in zip(
        torch.autograd.grad(output, inputs, grad), torch.autograd.grad(expected, wide, grad.double())
    ):
        assert relative_error(ours, exact) < 0.08
