"""Runs the trials that the search asks for, on a real deployment."""

import collections
import dataclasses
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from pdserve.bench import baseline, curves, deployer
from pdserve.bench.load import LoadRunner, Method
from pdserve.bench.report.progress import BenchProgress
from pdserve.bench.tally import Tally
from pdserve.bench.tuning import judging, search
from pdserve.bench.tuning.journal import Journal
from pdserve.bench.tuning.search import Step
from pdserve.bench.workload.spec import Workload
from pdserve.errors import PdserveError, UsageError
from pdserve.planner.layout import Layout

Ending = Literal["finished", "out of time", "interrupted"]
_LEAST_REQUESTS = 40  # with fewer, one miss decides a trial
_AT_ONCE = 0.02  # seconds
_LOOK_EVERY = 0.5


def at_rate(workload: Workload, rate: float) -> Workload:
    """Every trial has the same seed, so two layouts meet the same requests."""
    count = workload.requests or max(_LEAST_REQUESTS, round(rate * (workload.duration or 0)))
    return dataclasses.replace(workload, rate=rate, requests=count, duration=None, repeat=True)


@dataclass
class Tuner:
    keys: dict[str, Any] = field(repr=False)
    gpu_ids: Sequence[int]  # those that the file keeps its workers to, if it does
    workload: Workload
    method: Method
    journal: Journal
    progress: BenchProgress
    deadline: float = math.inf

    def __post_init__(self) -> None:
        self.stage = deployer.Deployer(self.progress)
        self._serving: tuple[Layout, LoadRunner] | None = None

    def keys_for(self, layout: Layout) -> dict[str, Any]:
        return baseline.reshaped(self.keys, layout, self.gpu_ids)

    def search(self, layouts: Sequence[Layout]) -> Ending:
        try:
            with self.stage:
                while step := search.next_step(layouts, self.journal.trials):
                    if not self._attempt(step):
                        return "out of time"
        except KeyboardInterrupt:
            return "interrupted"
        return "finished"

    def _attempt(self, step: Step) -> bool:
        """False once the time is spent."""
        length = (at_rate(self.workload, step.rate).requests or 0) / step.rate if step.rate else 0
        if self.workload.requests and 0 < length < _AT_ONCE and search.best(self.journal.trials):
            raise UsageError(
                f"--requests {self.workload.requests} meet the SLO even if sent all at once, so "
                "they cannot show a limit\n  Give more, or --duration."
            )
        if time.monotonic() + length > self.deadline:
            return False
        try:
            load = self._load(step.layout)
            rate = step.rate or self.workload.rate or self._guess(load, step.layout)
        except PdserveError as error:
            self._serving = None
            self.journal.add(search.TuningTrial(step.layout, error=str(error)))
            self.progress.say(f"{step.layout} will not run: {error}")
            return True
        return time.monotonic() < self.deadline and self._trial(load, step.layout, rate)

    def _load(self, layout: Layout) -> LoadRunner:
        if self._serving and not (
            self.stage.healthy() and deployer.settle(self._serving[1].target)
        ):
            self._serving = None  # the last trial broke it, and the next must not pay for that
            self.stage.stop()
        if not self._serving or self._serving[0] != layout:
            # What the gateway held back for an SLO would hide the side that gave way.
            keys = {key: value for key, value in self.keys_for(layout).items() if key != "slo"}
            served = self.stage.serve(keys, str(layout), reshape=True)
            load = LoadRunner(served, at_rate(self.workload, 1), self.method, self.progress)
            self._serving = layout, load
        return self._serving[1]

    def _guess(self, load: LoadRunner, layout: Layout) -> float:
        """The rate that keeps two requests in flight for each GPU, were none to slow another."""
        return (
            2 * layout.gpus / max(0.01, float(load.warm_up(3, 1).records()["e2e_ms"].mean()) / 1000)
        )

    def _trial(self, load: LoadRunner, layout: Layout, rate: float) -> bool:
        workload, slo = at_rate(self.workload, rate), self.method.slo
        planned = workload.requests or 0
        queued: collections.Counter[str] = collections.Counter()
        looked = 0.0

        def hopeless(tally: Tally) -> bool:
            nonlocal looked
            if layout.split and time.monotonic() > looked + _LOOK_EVERY:
                for role, worker in deployer.loads(load.target):
                    queued[role] += judging.waiting_for(role, worker)
                looked = time.monotonic()
            return time.monotonic() > self.deadline or judging.lost(tally.records(), slo, planned)

        label = f"trial {len(self.journal.trials) + 1}, {layout} at {rate:.3g}/s"
        run = load.run(workload, label, hopeless)
        records = run.tally.records()
        if run.tally.interrupted:
            raise KeyboardInterrupt
        if len(records) < planned and not judging.lost(records, slo, planned):
            return False
        trial = judging.judge(layout, rate, records, slo, planned, queued)
        if search.best([*self.journal.trials, trial]) is trial:
            self.journal.curves = curves.of(records, run.tally.gaps)
        self.journal.add(trial, run.summary)
        why = f", limited by {trial.limit}" if trial.limit else ""
        why = why if judging.lost(records, slo, planned) else ", as the queue kept growing"
        self.progress.say("  sustained" if trial.passed else f"  not sustained{why}")
        return True
