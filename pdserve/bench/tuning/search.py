"""Which trial to run next. A pure function of the trials so far, so a search can be resumed.

The first layout's highest sustainable rate is found by doubling and bisecting. Each later one gets
a single trial, just above the best rate so far, and is searched only if it passes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from pdserve.planner.layout import Layout

PRECISION = 1.03  # rates closer than this are not told apart
_FIRST_STEP = 1.125  # for a layout that has just beaten the best, and so is near its limit
_HOPELESS_AFTER = 4  # failures, each at a third of the rate before

Side = Literal["prefill", "decode"]


@dataclass(frozen=True)
class TuningTrial:
    layout: Layout
    rate: float = 0  # requests a second
    passed: bool = False
    attainment: float = 0
    limit: Side | None = None  # the side that alone made it fail
    error: str | None = None  # it would not start

    @property
    def per_gpu(self) -> float:
        return self.rate / self.layout.gpus


class Step(NamedTuple):
    layout: Layout
    rate: float | None  # None: nothing is known yet, so any fair guess


def best(trials: Sequence[TuningTrial]) -> TuningTrial | None:
    passed = (trial for trial in trials if trial.passed)
    return max(passed, key=lambda trial: trial.per_gpu, default=None)


def to_beat(layout: Layout, trials: Sequence[TuningTrial]) -> float | None:
    """The rate at which it would be better than every other layout."""
    leader = best([trial for trial in trials if trial.layout != layout])
    return leader.per_gpu * layout.gpus * PRECISION if leader else None


def ruled_out_by(layout: Layout, trials: Sequence[TuningTrial]) -> TuningTrial | None:
    """A side that could not carry a rate cannot carry it with fewer workers of the same size."""
    needed = to_beat(layout, trials)
    for trial in trials if not layout.direct.workers else ():  # which would help either side
        if trial.limit and needed and trial.rate <= needed * 1.0001:
            ours, theirs = getattr(layout, trial.limit), getattr(trial.layout, trial.limit)
            if ours.tp == theirs.tp and 0 < ours.workers <= theirs.workers:
                return trial
    return None


def next_step(layouts: Sequence[Layout], trials: Sequence[TuningTrial]) -> Step | None:
    """`layouts` are in order of promise. None when the search is over."""
    return next(filter(None, (_step(layout, trials) for layout in layouts)), None)


def _step(layout: Layout, trials: Sequence[TuningTrial]) -> Step | None:
    own = [trial for trial in trials if trial.layout == layout]
    needed = to_beat(layout, trials)
    if not own:
        return None if ruled_out_by(layout, trials) else Step(layout, needed)
    passes = [trial.rate for trial in own if trial.passed]
    if own[-1].error or (not passes and (needed or len(own) >= _HOPELESS_AFTER)):
        return None
    if not passes:
        return Step(layout, own[-1].rate / 3)
    low = max(passes)
    high = min((trial.rate for trial in own if trial.rate > low), default=None)
    if high is None:
        growth = _FIRST_STEP ** min(len(passes), 6) if needed else 2
        return Step(layout, low * growth)
    return Step(layout, math.sqrt(low * high)) if high > low * PRECISION else None
