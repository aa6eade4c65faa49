import pytest
from hypothesis import given
from hypothesis import strategies as st
from recorded import request, tally

from pdserve.bench import baseline
from pdserve.bench.load import Method
from pdserve.bench.report.progress import BenchProgress
from pdserve.bench.tuning import candidates, judging, search
from pdserve.bench.tuning.journal import Journal
from pdserve.bench.tuning.outcome import outcome
from pdserve.bench.tuning.search import TuningTrial
from pdserve.bench.tuning.trials import Tuner
from pdserve.bench.workload.spec import Workload
from pdserve.errors import UsageError
from pdserve.planner.layout import Group, Layout
from pdserve.status.load import Load
from pdserve.topology.document import from_document

SLO = {"ttft": 250, "tpot": 20}
LAYOUTS = candidates.by_rule_of_thumb(candidates.filling(8, candidates.TP_SIZES), 1000, 100)
SPLIT = Layout(Group(1, 1), Group(1, 1))


def test_mixed_layouts_fill_the_budget_and_no_split_rules_one_out():
    mixed = candidates.mixed(6, [1, 2])
    assert {layout.gpus for layout in mixed} == {6}
    assert all(group.workers for layout in mixed for group in layout)
    assert (len(mixed), candidates.mixed(2, [1])) == (5, [])
    starved = TuningTrial(Layout(Group(3), Group(3)), 5, limit="prefill")
    trials = [TuningTrial(Layout(direct=Group(6)), 5, passed=True), starved]
    assert search.ruled_out_by(Layout(Group(2), Group(4)), trials)
    assert not search.ruled_out_by(mixed[0], trials)


def test_a_search_does_not_double_for_ever_on_too_few_requests(tmp_path):
    journal = Journal(tmp_path / "journal.json", [], fresh=True)
    journal.add(TuningTrial(SPLIT, 1000, passed=True))
    tuner = Tuner({}, [], Workload(requests=20), Method(), journal, BenchProgress())
    with pytest.raises(UsageError, match="--requests 20 meet the SLO even if sent all at once"):
        tuner.search([SPLIT])


def test_a_full_decode_is_blamed_though_its_queue_is_at_the_gateway():
    full, roomy = (Load(0, 0, running, 0, 0, capacity=8) for running in (8, 7))
    assert [judging.waiting_for("decode", load) for load in (full, roomy)] == [8, 0]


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
