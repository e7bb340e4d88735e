import pytest

from tests.kernels.cases import (  # noqa: F401  (collected here, they test the PyTorch references)
    seeded,
    test_a_new_step_overwrites_the_last_steps_sum,
    test_accumulate,
    test_adamw_matches_pytorch,
    test_cross_entropy,
    test_decode_attention,
    test_rope,
    test_swiglu_of_two_projections,
)
from tests.support import assert_passes_in_interpreter


def test_triton_kernels_in_the_interpreter():
    pytest.importorskip("triton")
    assert_passes_in_interpreter("tests/kernels/cases.py")
