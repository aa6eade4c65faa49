"""The logic of `compare` and `tune`, with no servers."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from recorded import request, tally

from pdserve.bench import baseline, compare, confidence, metrics, verdict
from pdserve.bench.tuning import candidates, judging, search
from pdserve.bench.tuning.journal import Journal
from pdserve.bench.tuning.outcome import outcome
from pdserve.bench.tuning.search import TuningTrial
from pdserve.errors import UsageError
from pdserve.planner.layout import Group, Layout
from pdserve.topology.document import from_document

SLO = {"ttft": 250, "tpot": 20}
SUMMARY = metrics.summarize(tally(request()), SLO, 1)
LAYOUTS = candidates.by_rule_of_thumb(candidates.filling(8, candidates.TP_SIZES), 1000, 100)
SPLIT = Layout(Group(1, 1), Group(1, 1))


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


def test_every_candidate_is_a_valid_topology_that_fills_the_budget():
    keys = {"model": "m", "engine": "simulated", "direct": {"count": 1}}
    assert len(set(LAYOUTS)) == 25
    for layout in LAYOUTS:
        assert layout.gpus == 8
        assert Layout.of(from_document(baseline.reshaped(keys, layout)).workers) == layout


def explore(layouts, capacity, broken=()):
    """`capacity` is the rate that one worker can carry, by role and TP size."""
    trials = []
    while step := search.next_step(layouts, trials):
        layout, rate = step.layout, step.rate or 8
        sides = {
            r: g.workers * capacity[r, g.tp] for r, g in layout.every_role().items() if g.workers
        }
        short = [role for role, most in sides.items() if most < rate]
        limit = short[0] if layout.split and len(short) == 1 else None
        ran = TuningTrial(layout, rate, not short, 1, limit)
        trials.append(TuningTrial(layout, error="no") if layout in broken else ran)
    return trials


@given(st.randoms(use_true_random=True), st.sets(st.sampled_from(LAYOUTS), max_size=3))
def test_the_search_lands_near_the_best_in_a_fraction_of_the_trials(rng, broken):
    bases = {role: rng.uniform(1, 5) for role in ("prefill", "decode")} | {"direct": 1.2}
    capacity = {
        (r, tp): x * tp * rng.uniform(0.7, 1) for r, x in bases.items() for tp in (1, 2, 4, 8)
    }
    exhaustive = [trial for layout in LAYOUTS for trial in explore([layout], capacity, broken)]
    trials = explore(LAYOUTS, capacity, broken)
    assert search.best(trials).rate >= 0.94 * search.best(exhaustive).rate
    assert len(trials) < len(exhaustive) / 3


def test_an_slo_that_nothing_meets_ends_the_search():
    trials = explore([SPLIT], {("prefill", 1): 0, ("decode", 1): 0})
    assert (len(trials), search.best(trials)) == (4, None)


@pytest.mark.parametrize(
    ("miss", "misses", "queued", "expected"),
    [
        ({"ttft": 300, "e2e": 400}, 2, {}, (True, None)),
        ({"ttft": 300, "e2e": 400}, 3, {"prefill": 9}, (False, "prefill")),
        ({"ttft": 300, "e2e": 400}, 3, {"decode": 9}, (False, "decode")),
        ({"ttft": 300, "e2e": 400}, 3, {"prefill": 5, "decode": 5}, (False, None)),
        ({"e2e": 900}, 3, {}, (False, "decode")),
        ({"error": 500, "e2e": 900}, 3, {}, (False, None)),
    ],
)
def test_a_trial_needs_95_percent_and_blames_a_side_only_on_evidence(
    miss, misses, queued, expected
):
    run = tally(*[request(**miss)] * misses, *[request()] * (40 - misses))
    trial = judging.judge(SPLIT, 1, run.records(), SLO, 40, queued)
    assert (trial.passed, trial.limit) == expected


def test_a_growing_queue_is_not_sustainable_even_within_the_slo():
    run = tally(*(request(at, ttft=100 * at, e2e=100 * at + 10) for at in range(40)))
    assert not judging.judge(SPLIT, 1, run.records(), {"tpot": 20}, 40, {}).passed


def test_the_journal_resumes_only_the_same_search(tmp_path):
    path, direct = tmp_path / "journal.json", Layout(direct=Group(2, 1))
    trials = [TuningTrial(direct, 4, True, 1), TuningTrial(SPLIT, 4.12, False, 0.5, "decode")]
    journal = Journal(path, "a secret", fresh=False)
    for trial in trials:
        journal.add(trial)
    again = Journal(path, "a secret", fresh=False)
    assert again.trials == trials
    assert outcome([direct, SPLIT], again, "finished")["verdict"].startswith(
        "Do not split: 2 direct"
    )
    assert "secret" not in path.read_text()
    assert Journal(path, "other", fresh=True).trials == []
    with pytest.raises(UsageError, match="another topology"):
        Journal(path, "other", fresh=False)
    path.write_text("{")
    with pytest.raises(UsageError, match="damaged"):
        Journal(path, "a secret", fresh=False)
