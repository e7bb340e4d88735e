import os
import subprocess
import sys

import pytest

from tests.kernels.expert_cases import *  # noqa: F403  (collected here, they test the plain path)
from tests.support import ROOT


@pytest.mark.slow
def test_the_experts_kernels_in_the_interpreter():
    """In a process of its own, because Triton reads the switch when it is imported."""
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "tests.support.interpreter", "tests/kernels/expert_cases.py"]
    environment = os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-4000:]
