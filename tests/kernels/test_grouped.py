import pytest

from tests.kernels.expert_cases import *  # noqa: F403  (collected here, they test the plain path)
from tests.support import assert_passes_in_interpreter


@pytest.mark.slow
def test_the_experts_kernels_in_the_interpreter():
    pytest.importorskip("triton")
    assert_passes_in_interpreter("tests/kernels/expert_cases.py")
