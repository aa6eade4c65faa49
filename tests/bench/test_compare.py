"""The logic of `compare` and `tune`, with no servers."""

import random

import pytest
from recorded import request, tally

from pdserve.bench import baseline, compare, confidence, metrics, verdict
from pdserve.planner.layout import Group, Layout

SLO = {"ttft": 250, "tpot": 20}
SUMMARY = metrics.summarize(tally(request()), SLO, 1)


def judge(open_loop=False, **goodputs):
    rounds = {k: [SUMMARY | {"goodput_per_gpu": x} for x in v] for k, v in goodputs.items()}
    return verdict.judge(rounds, open_loop=open_loop)


@pytest.mark.parametrize(
    ("level", "freedom", "t"),
    [(0.95, 1, 12.706), (0.95, 2, 4.303), (0.95, 5, 2.571), (0.99, 30, 2.75)],
)
def test_t_quantiles_match_the_table(level, freedom, t):
    assert confidence.t_quantile(level, freedom) == pytest.approx(t, abs=0.001)


def test_a_steady_lead_wins_though_the_rounds_differ_more():
    result = judge(a=[10, 20, 30], b=[12, 22.2, 31.8])
    assert result["winner"] == "b"
    assert result["verdict"].endswith("+10.0% (95% interval +7.5% to +12.5%).")


@pytest.mark.parametrize("b", [[12, 9, 11], [10.1] * 3, [10] * 3], ids=["noise", "1%", "same"])
def test_no_difference(b):
    result = judge(a=[10] * 3, b=b)
    assert (result["winner"], result["verdict"][:13]) == (None, "No difference")


def test_a_baseline_that_met_no_slo_loses():
    assert judge(a=[0, 0, 0], b=[5, 5.1, 5.2])["winner"] == "b"


def test_equal_layouts_are_seldom_told_apart():
    rng = random.Random(0)
    draws = ({name: [rng.gauss(10, 2) for _ in range(6)] for name in "ab"} for _ in range(150))
    assert 1 <= sum(bool(judge(**each)["winner"]) for each in draws) <= 14  # 7.5 are expected


def test_layouts_are_visited_there_and_back():
    assert compare.visits(2, 4, 2) == [(0, [0, 1]), (1, [0, 1, 2, 3]), (0, [2, 3])]
    assert compare.visits(2, 3, 1) == [(0, [0, 1, 2]), (1, [0, 1, 2])]


def test_the_baseline_has_the_same_gpus_and_the_settings_that_both_sides_had():
    both = ["--dtype", "half", "--disaggregation-enable-kv-checksum"]
    keys = {
        "model": "m",
        "prefill": {"count": 1, "tp": 2, "args": [*both, "--page-size", "1"], "env": {"A": "1"}},
        "decode": {"count": 1, "tp": 4, "args": both, "env": {"A": "1", "B": "2"}},
        "transfer": {"backend": "nixl"},
    }
    layout = baseline.undivided(Layout(Group(1, 2), Group(1, 4)), 6)
    gpus = [2, 3, 4, 5, 6, 7]
    assert baseline.reshaped(keys, layout, gpus) == {
        "model": "m",
        "direct": {"count": 3, "tp": 2, "args": both[:2], "env": {"A": "1"}, "gpus": gpus},
    }


def test_the_baseline_is_routed_by_the_policy_that_the_split_has():
    args = ["--prefill-policy", "random", "--decode-policy=round_robin", "--log-level", "info"]
    keys = {"prefill": {}, "decode": {}, "router": {"args": args}}
    undivided = baseline.reshaped(keys, Layout(direct=Group(2)))
    assert undivided["router"]["args"] == ["--log-level", "info", "--policy", "random"]
