"""What a search found, layout by layout."""

from collections.abc import Sequence
from typing import Any

from pdserve.bench.metrics import rounded
from pdserve.bench.tuning import search
from pdserve.bench.tuning.journal import Journal
from pdserve.bench.tuning.search import TuningTrial
from pdserve.planner.layout import Layout


def _standing(layout: Layout, trials: Sequence[TuningTrial]) -> dict[str, Any]:
    own = [trial for trial in trials if trial.layout == layout]
    top = search.best(own)
    failures = [t.per_gpu for t in own if not t.error and t.rate > (top.rate if top else 0)]
    error = own[-1].error if own else None
    if top:
        state = "best" if top is search.best(trials) else "beaten"
    elif own:
        state = "would not run" if error else "dropped"
    else:
        state = "ruled out" if search.ruled_out_by(layout, trials) else "not tried"
    return {
        "layout": str(layout),
        **layout.every_role(),
        "gpus": layout.gpus,
        "state": state,
        "trials": len(own),
        "rate_per_s": top and rounded(top.rate),
        "rate_per_gpu": top and rounded(top.per_gpu),
        "goodput_per_gpu": top and rounded(top.per_gpu * top.attainment),
        "failed_at_per_gpu": rounded(min(failures)) if failures else None,
        "error": error,
    }


def _verdict(layouts: Sequence[Layout], trials: Sequence[TuningTrial]) -> str:
    if not (top := search.best(trials)):
        if trials and all(trial.error for trial in trials):
            return "No layout would run."
        return "No layout sustained the SLO at any rate that was tried."
    said = (
        f"{top.layout} sustains {top.rate:.3g} requests/s within the SLO, "
        f"a goodput of {top.per_gpu * top.attainment:.3g} per GPU."
    )
    others = [layout for layout in layouts if layout.split != top.layout.split]
    theirs = [trial for trial in trials if trial.layout in others and not trial.error]
    if not theirs:
        return f"{said} No {'undivided' if top.layout.split else 'split'} layout was measured."
    advice = "Split" if top.layout.split else "Do not split"
    runner_up = search.best(theirs)
    if runner_up is None:
        return f"{advice}: {said} No {'undivided' if top.layout.split else 'split'} layout beat it."
    ratio = top.per_gpu / runner_up.per_gpu
    return f"{advice}: {said} That is {ratio:.2f} times the rate per GPU of {runner_up.layout}."


def outcome(layouts: Sequence[Layout], journal: Journal, ending: str) -> dict[str, Any]:
    trials = journal.trials
    everyone = dict.fromkeys([*layouts, *(trial.layout for trial in trials)])
    standings = [_standing(layout, trials) for layout in everyone]
    standings.sort(key=lambda each: (-(each["rate_per_gpu"] or 0), -each["trials"]))
    verdict = _verdict(layouts, trials)
    if ending != "finished":
        verdict = f"Best so far ({ending}; run it again to go on). {verdict}"
    summaries = filter(None, journal.summaries)
    return {
        "verdict": verdict,
        "winner": standings[0] if search.best(trials) else None,
        "ending": ending,
        "layouts": standings,
        "trials": [
            {
                "layout": str(trial.layout),
                "gpus": trial.layout.gpus,
                "rate_per_s": rounded(trial.rate),
                "sustained": trial.passed,
                "limit": trial.limit,
                "error": trial.error,
                "summary": summary,
            }
            for trial, summary in zip(trials, journal.summaries, strict=True)
        ],
        "warnings": [said for summary in summaries for said in summary["warnings"]],
    }
