"""Tells a probe that is stuck from one that waits its turn."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field


@dataclass
class Wait:
    """A queue on its path excuses a probe, but a broken path makes queues of its own at its
    healthy end. Queues are first come, first served. So once a later probe has got through a
    worker, that worker's queue excuses nothing.
    """

    patience: float
    heard_at: float  # its start, or its latest token
    excused_at: dict[str, float] = field(default_factory=dict)
    overtaken_at: float = math.inf

    def hear(self, now: float) -> None:
        self.heard_at, self.overtaken_at = now, math.inf

    def is_stuck(
        self, now: float, busy: Collection[str], passed: Mapping[str, tuple[float, float]]
    ) -> bool:
        """`passed` gives, by worker, when its latest good probe began and ended."""
        self.excused_at |= dict.fromkeys(busy, now)
        margin = self.patience / 3  # for probes that are close enough to swap places
        since = self.heard_at
        for worker, excused in self.excused_at.items():
            # It joins one worker's queue only when the other's has let it go.
            joined = max([self.heard_at, *(at for w, at in self.excused_at.items() if w != worker)])
            began, ended = passed.get(worker, (joined, now))
            overtaken = began > joined + margin
            if overtaken:
                self.overtaken_at = min(self.overtaken_at, ended)
            if not (overtaken and now >= self.overtaken_at + margin):
                since = max(since, excused)
        return now - since >= self.patience
