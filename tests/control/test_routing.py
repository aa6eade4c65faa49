import itertools

from hypothesis import given
from hypothesis import strategies as st

from pdserve.control.routing import probe_round


@given(st.integers(1, 9), st.integers(1, 9), st.integers(0, 100))
def test_each_round_covers_every_worker_and_a_rotation_every_pair(p, d, first):
    prefills, decodes = [f"p{i}" for i in range(p)], [f"d{i}" for i in range(d)]
    rounds = [probe_round(prefills, decodes, first + n) for n in range(min(p, d))]
    for pairs in rounds:
        assert len(pairs) == max(p, d)
        assert {id_ for pair in pairs for id_ in pair} == {*prefills, *decodes}
    assert {pair for pairs in rounds for pair in pairs} == set(itertools.product(prefills, decodes))
