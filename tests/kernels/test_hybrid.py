import pytest

from tests.kernels.hybrid_cases import (  # noqa: F401  (collected here, they test the PyTorch references)
    seeded,
    test_delta_rule_over_packed_rows,
    test_gates,
    test_steps_go_on_from_a_prefill,
)
from tests.support import assert_passes_in_interpreter


@pytest.mark.slow
def test_triton_kernels_in_the_interpreter():
    pytest.importorskip("triton")
    assert_passes_in_interpreter("tests/kernels/hybrid_cases.py")
