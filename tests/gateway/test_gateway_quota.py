"""A key's limits and its place in the queue, with no I/O."""

import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pdserve.gateway.dialects import Refusal
from pdserve.gateway.priorities import Priorities
from pdserve.gateway.quota import Quotas
from pdserve.status.gateway import Team

LIMITED = Team(name="a", requests_per_minute=6, tokens_per_minute=600)
ARRIVALS = st.lists(st.tuples(st.floats(0, 20), st.integers(0, 900)), max_size=60)


@settings(derandomize=True, deadline=None)
@given(ARRIVALS)
def test_no_more_than_the_limit_and_one_burst_gets_through(arrivals):
    quotas, now, granted = Quotas(), 0, []
    for gap, tokens in arrivals:
        now += gap
        with contextlib.suppress(Refusal):
            granted.append(quotas.reserve(LIMITED, tokens, now))
        assert len(granted) <= 6 * (1 + now / 60) + 1e-6
        assert sum(granted) <= 600 * (1 + now / 60) + 1e-6


@settings(derandomize=True, deadline=None)
@given(ARRIVALS)
def test_a_client_that_waits_as_told_is_served(arrivals):
    quotas, now = Quotas(), 0
    for gap, tokens in arrivals:
        now += gap
        try:
            quotas.reserve(LIMITED, tokens, now)
        except Refusal as refusal:
            now += refusal.retry_after + 0.001
            quotas.reserve(LIMITED, tokens, now)


def test_the_engines_count_replaces_the_guess():
    quotas = Quotas()
    quotas.settle(LIMITED, quotas.reserve(LIMITED, 600, 0), 10, 0)
    quotas.settle(LIMITED, quotas.reserve(LIMITED, 590, 0), 1190, 0)
    with pytest.raises(Refusal, match="600 tokens a minute") as refused:
        quotas.reserve(LIMITED, 10, 0)
    assert refused.value.retry_after == 61


def test_a_batch_is_last_and_leaves_room_only_while_others_ask():
    priorities, low = Priorities(), Team(name="low", priority=-1000)

    def batch(model, now):
        return priorities.classify(Team(name="high", priority=1000), model, now, batch=True)

    assert batch("m", 0).priority < priorities.classify(low, "m", 0, batch=False).priority
    assert batch("m", 1).fill < batch("other", 1).fill == batch("m", 100).fill == 1
