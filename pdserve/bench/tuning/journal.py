"""The trials of a search, saved after each so that it can be resumed."""

import dataclasses
import hashlib
import json
from pathlib import Path
from typing import Any

from pdserve.bench.tuning.search import TuningTrial
from pdserve.errors import UsageError
from pdserve.host.files import write_atomically
from pdserve.planner.layout import Group, Layout


class Journal:
    """`about` is all that a trial's result depends on. Only its hash is kept."""

    def __init__(self, path: Path, about: object, *, fresh: bool) -> None:
        self.trials: list[TuningTrial] = []
        self.summaries: list[dict[str, Any] | None] = []
        self.curves: dict[str, Any] = {}  # of the best trial
        self._path = path
        self._about = hashlib.sha256(json.dumps(about, sort_keys=True).encode()).hexdigest()
        if path.exists() and not fresh:
            self._read()

    def _read(self) -> None:
        fix = "Give --fresh to start again, or another --out."
        try:
            saved = json.loads(self._path.read_bytes())
            same = (saved["format"], saved["about"]) == (1, self._about)
            for each in saved["trials"] if same else ():
                layout = Layout(*(Group(*group) for group in each.pop("layout")))
                self.summaries.append(each.pop("summary"))
                self.trials.append(TuningTrial(layout, **each))
            self.curves = saved["curves"]
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise UsageError(f"{self._path} is damaged\n  {fix}") from None
        if not same:
            raise UsageError(f"{self._path} is of another topology, workload or SLO\n  {fix}")
        if all(trial.error for trial in self.trials):  # the host's fault, and perhaps mended since
            self.trials, self.summaries = [], []

    def add(self, trial: TuningTrial, summary: dict[str, Any] | None = None) -> None:
        self.trials.append(trial)
        self.summaries.append(summary)
        trials = [
            dataclasses.asdict(trial) | {"summary": summary}
            for trial, summary in zip(self.trials, self.summaries, strict=True)
        ]
        saved = {"format": 1, "about": self._about, "trials": trials, "curves": self.curves}
        write_atomically(self._path, json.dumps(saved))
