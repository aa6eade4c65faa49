import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pdserve.engine.sharing import memory_fraction


@settings(max_examples=60)
@given(st.integers(2, 4), st.lists(st.integers(0, 3), max_size=12))
def test_shares_leave_room_through_any_starts_and_stops(sharers, toggles):
    """As SGLang does it: a fraction of what is free, and then graphs and activations."""
    overhead, held = 0.03, {}
    for worker in [*range(sharers), *(toggle % sharers for toggle in toggles)]:
        if held.pop(worker, None) is None:
            fraction = memory_fraction(sharers)
            share = fraction * (1 - sum(held.values()))
            held[worker] = share + overhead
            assert sum(held.values()) < 0.97
            assert share > 0.25 / sharers


def test_the_total_is_split_and_nonsense_refused():
    assert memory_fraction(2, 0.7) == 0.35
    with pytest.raises(ValueError, match="cannot split"):
        memory_fraction(2, 1.5)
