"""How many rows to have in flight. Pure: each rule turns a reading into a limit."""

import collections
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

from pdserve.engine.loads import SchedulerLoad

FIRST = 32
MOST = 8192


@dataclass(frozen=True)
class ServerLoad:
    """The sum of what the workers' schedulers report."""

    ranks: int
    running: int
    queued: int
    room: int  # how many requests they can run at once
    memory: float  # the fullest KV cache, from 0 to 1
    beats: tuple[float, ...]  # each changes when its scheduler reports anew

    @classmethod
    def of(cls, schedulers: Sequence[SchedulerLoad]) -> Self:
        decoding = [each for each in schedulers if not each.only_prefills]
        return cls(
            ranks=len(schedulers),
            running=sum(each.running for each in decoding),
            queued=sum(each.queued for each in schedulers),
            room=sum(each.capacity for each in decoding),
            memory=max(each.kv_use for each in schedulers),
            beats=tuple(each.beat for each in schedulers),
        )


def keep_full(limit: int, in_flight: int, load: ServerLoad) -> int:
    """Keeps a short queue in the engine: with none it idles, and in a long one rows time out."""
    wanted = max(8 * load.ranks, load.running // 2)
    if load.queued > 3 * wanted:
        return max(wanted, min(limit, in_flight - (load.queued - 3 * wanted) // 2))
    if load.queued < wanted and in_flight >= limit:
        grown = limit + (wanted - load.queued if load.queued else max(wanted, limit))
        return max(limit, min(grown, 2 * load.room + wanted if load.room else MOST, MOST))
    return limit


def use_spare(limit: int, in_flight: int, load: ServerLoad, *, shared: bool) -> int:
    """Leaves room and no queue, so that whoever comes next is served at once.

    While others are being served, a row starts only in an engine with no queue, and only one at
    each reading, since it is a row's prefill that holds up another's first token.
    """
    most = max(1, load.room // 32 if shared else load.room * 3 // 4)
    if load.memory > 0.75 or load.queued > (0 if shared else load.running // 8):
        return max(0 if shared else 1, min(most, in_flight - load.queued))
    if shared:
        return min(most, in_flight + 1)
    return min(most, MOST, max(limit, in_flight + max(load.ranks, in_flight // 2)))


@dataclass
class OtherTraffic:
    """Tells whether others use the router, from its count of requests less the batch's own."""

    window: float = 5.0
    _others: float | None = None
    _arrivals: collections.deque[tuple[float, float]] = field(default_factory=collections.deque)

    def note(self, now: float, counted: float, ours: int, slack: int) -> None:
        """`slack` of `ours` may not have been counted yet, being still on their way."""
        others = counted - ours
        if self._others is None or others + slack < self._others:  # a router that has restarted
            self._others = others + slack
        elif others > self._others:
            self._arrivals.append((now, others - self._others))
            self._others = others

    def present(self, now: float, probes_per_second: float) -> bool:
        while self._arrivals and self._arrivals[0][0] < now - self.window:
            self._arrivals.popleft()
        return sum(n for _, n in self._arrivals) > math.ceil(self.window * probes_per_second)


@dataclass
class HillClimb:
    """For a server that does not show its load: more in flight for as long as that gives more."""

    _rate: float = 0  # rows a second in the last round
    _before: int | None = None  # the limit, before the rise that is on trial
    _rest: int = 0  # rounds until the next trial

    def after_round(self, limit: int, rate: float) -> int:
        before, gained, first_climb = self._before, rate > 1.1 * self._rate, self._rest == 0
        self._rate, self._before = rate, None
        if before is not None and not gained:
            self._rest = 8
            return limit if first_climb else before  # the first keeps its queue
        if before is None and self._rest > 1:
            self._rest -= 1
            return limit
        self._before = limit
        return min(MOST, limit * 2 if first_climb else math.ceil(limit * 1.5))

    def after_refusal(self, limit: int) -> int:
        self._before, self._rest = None, 3
        return max(1, limit * 2 // 3)
