import pytest
from hypothesis import given
from hypothesis import strategies as st

from pdserve.control.restarts import backoff


@given(st.integers(1, 10**6), st.text())
def test_back_off_doubles_to_a_limit_with_jitter(failures, seed):
    expected = 30 if failures > 6 else 0.5 * 2 ** (failures - 1)
    assert backoff(failures, seed) == pytest.approx(expected, rel=0.1)
    assert backoff(failures, seed) != backoff(failures, seed + "x")
