"""From scrapes to the live figures."""

import math

import pytest

from pdserve.admin.metrics import window
from pdserve.admin.metrics.scrape import ScrapeResult
from pdserve.status.load import Load
from pdserve.topology.model import Role


def answer(role, *, life=1, requests=0, slow=0, **load):
    buckets = {"0.1": requests, "0.5": requests + slow, "+Inf": requests + slow}
    lines = [
        f"sglang:num_requests_total {requests + slow}",
        f'sglang:realtime_tokens_total{{mode="{role}"}} {requests * 10}',
        *(
            f'sglang:time_to_first_token_seconds_bucket{{le="{bound}"}} {count}'
            for bound, count in buckets.items()
            if role != "prefill"
        ),
    ]
    load = Load(**{"beat": 0, "work": 0, "running": 0, "queued": 0, "sending": 0} | load)
    return ScrapeResult(role, life, "m", Role(role), True, "\n".join(lines), load)


def figures(*rounds):
    readings = [window.read(2.0 * i, list(answers)) for i, answers in enumerate(rounds)]
    return window.traffic(readings, ["m"]).models[0]


def test_rates_are_of_the_window_and_count_a_request_once():
    found = figures(
        [answer("prefill", requests=100), answer("decode", requests=100)],
        [answer("prefill", requests=110), answer("decode", requests=110, slow=10)],
    )
    assert (found.requests_per_second, found.output_tokens_per_second) == (10, 50)
    assert found.input_tokens_per_second == 50
    assert (found.ttft.p50_ms, found.ttft.p95_ms) == pytest.approx((100, 460))
    assert (found.tpot, found.verdict) == (None, "No bottleneck")


def test_the_first_look_invents_nothing():
    found = figures([answer("prefill", requests=100), answer("decode", requests=100)])
    assert (found.verdict, found.requests_per_second, found.ttft) == ("Measuring", None, None)


def test_a_restart_does_not_count_backwards():
    lives = [(1, 100), (1, 106), (2, 1), (2, 7)]
    found = figures(*([answer("direct", life=life, requests=n)] for life, n in lives))
    assert (found.requests_per_second, found.verdict) == (2, "No sides to compare")


@pytest.mark.parametrize(
    ("prefill", "decode", "side"),
    [
        ({"queued": 3}, {"running": 1, "receiving": 9, "kv_use": 0.95}, "prefill"),
        ({}, {"running": 8, "kv_use": 0.95}, "decode"),
        ({}, {"running": 8, "kv_use": 0.5}, None),
    ],
)
def test_the_bottleneck(prefill, decode, side):
    both = [answer("prefill", **prefill), answer("decode", **decode)]
    assert figures(both, both).bottleneck == side


def test_a_side_that_does_not_answer_gets_no_verdict():
    silent = ScrapeResult("decode", 1, "m", Role.DECODE, True)
    rounds = [answer("prefill", queued=9), answer("decode")], [answer("prefill", queued=9), silent]
    assert (figures(*rounds).verdict, figures(*rounds).bottleneck) == ("No verdict", None)


def test_past_the_last_bucket_a_quantile_is_its_bound():
    assert window.quantile({1.0: 1, math.inf: 10}, 0.5) == 1
