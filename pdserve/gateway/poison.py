"""Tells a request that kills workers from those that were merely there.

Each death under a request is a strike. After one it is sent again at once. After two it is a
suspect, and runs where no other struck request does. A third death there convicts it. New output
wipes the strikes, because a poison request kills at the same point each time and gets no further.
"""

from collections.abc import Collection

from pdserve.gateway.workers import WorkerLife

SUSPECT = 2  # strikes
PROGRESS = 16  # events of new output
_CRASHES_APART = 0.25  # seconds within which those of one cause are known
_HANGS_APART = 3.0
_REMEMBER_SECONDS = 600
_REMEMBERED = 1024


class Strikes:
    """A death may be confirmed after the request has moved on, so they are counted on demand."""

    __slots__ = ("_breaks", "_tried_on")

    def __init__(self) -> None:
        self._breaks: list[Collection[WorkerLife]] = []
        self._tried_on: list[WorkerLife] = []

    def __bool__(self) -> bool:
        return bool(self._breaks)

    def note(self, lives: Collection[WorkerLife]) -> None:
        """An attempt broke while `lives` had it."""
        self._breaks.append(lives)

    def explain(self, lives: Collection[WorkerLife]) -> None:
        """Those that are lost broke that attempt, so a later death of another is not its doing."""
        if self._breaks and self._breaks[-1] is lives:
            self._breaks[-1] = [life for life in lives if life.lost] or lives

    def note_trial(self, apart: Collection[WorkerLife]) -> None:
        """On these it was the only suspect, and one of its workers was lost."""
        if self._breaks:
            self._tried_on = [life for life in apart if life in self._breaks[-1]]

    def clear(self) -> None:
        self._breaks, self._tried_on = [], []

    @property
    def deaths(self) -> list[WorkerLife]:
        """One for each attempt that a death broke."""
        found: list[WorkerLife] = []
        for lives in self._breaks:
            found += [life for life in lives if life.killed and life not in found][:1]
        return found

    @property
    def convicted(self) -> bool:
        return len(self.deaths) > SUSPECT and any(life.killed for life in self._tried_on)

    @property
    def adjournment(self) -> float:
        """Seconds before its trial. One fault of the host can end many workers, which are then
        found out one by one, and a request that met three of them is no poison.
        """
        deaths = self.deaths
        if len(deaths) != SUSPECT:
            return 0
        return _HANGS_APART if deaths[-1].worker.state == "hung" else _CRASHES_APART

    def apart(self, path: Collection[WorkerLife]) -> list[WorkerLife]:
        """The workers of `path` that are on trial with it: those of a kind that it saw die."""
        deaths = self.deaths
        if len(deaths) < SUSPECT:
            return []
        roles = {life.worker.role for life in deaths}
        return [x for x in path if x.worker.role in {*roles, "direct"} or "direct" in roles]

    def allows(self, life: WorkerLife, request: object) -> bool:
        """A struck request stays away from another's trial, or the wrong one could be convicted."""
        return all(other is request for other in life.trial.values()) or not self.deaths


class Convicts:
    """Bodies that were convicted lately, so that a client which insists ends no more workers."""

    def __init__(self) -> None:
        self._until: dict[int, float] = {}

    def add(self, fingerprint: int, now: float) -> None:
        self._until[fingerprint] = now + _REMEMBER_SECONDS
        if len(self._until) > _REMEMBERED:
            del self._until[next(iter(self._until))]

    def holds(self, fingerprint: int, now: float) -> bool:
        return self._until.get(fingerprint, now) > now
