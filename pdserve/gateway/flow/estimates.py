"""What is learnt while serving, so that nobody has to set a limit."""

import math
from collections import deque

SLOW = 2.0  # times the best pace, at which a worker makes about half of the tokens that it could

_BUSY_MEMORY = 10.0  # seconds of a worker's work
_PACE_MEMORY = 1.5
_PACE_GAIN = 1.0  # for each second
_EVIDENCE = 16  # tokens
_STALL = 2.0  # or seconds that streams have waited for them, in all
_FEW = 2.5  # requests on a worker
_LEAVERS = 5
_LEAVING = 0.2  # the share of requests at which it is a habit
_PATIENCE_LASTS = 60.0


class Ratio:
    """Of two sums in which older terms fade. It starts from a guess."""

    def __init__(self, over: float, under: float = 1) -> None:
        self._over, self._under = over, under

    @property
    def value(self) -> float:
        return self._over / self._under

    def add(self, over: float, under: float = 1, keep: float = 0.98) -> None:
        self._over, self._under = self._over * keep + over, self._under * keep + under


class PrefillSpeed:
    """Of one worker of a role, while it has prompts to work on."""

    def __init__(self) -> None:
        self.latency = math.inf  # about the least that a prompt has taken of late
        self._speed = Ratio(500, 0.05)

    @property
    def tokens_per_second(self) -> float:
        return max(1, self._speed.value)

    def worked(self, seconds: float) -> None:
        self._speed.add(0, seconds, math.exp(-seconds / _BUSY_MEMORY))

    def finished(self, tokens: int, seconds: float) -> None:
        self._speed.add(tokens, 0, 1)
        self.latency = min(self.latency * 1.001, seconds)


class DecodePace:
    """A role's time for each output token, and how many requests a worker can run within a target.

    There is no limit until the target is missed, so a quiet hour cannot leave a low one behind.
    """

    def __init__(self) -> None:
        self.limit = math.inf
        self.best = math.inf  # about the least `tpot` of late
        self._seen_unloaded = False
        self._seconds = self._tokens = self._running = self._lag = 0.0

    @property
    def tpot(self) -> float | None:
        known = self._tokens >= _EVIDENCE or self._seconds >= _STALL
        return self._seconds / max(self._tokens, 1) if known and self._seconds else None

    @property
    def unloaded(self) -> float:
        """The best pace, if it is known to be a worker's own and not that of a crowd. Or 0."""
        return self.best if self._seen_unloaded else 0

    def saw(self, seconds: float, tokens: float, running: float, lag: float = 0) -> None:
        """`lag` is how old the news is: a reply that is not streamed tells only as it ends."""
        self._lag += lag * seconds
        self._seconds += seconds
        self._tokens += tokens
        self._running += running * seconds

    def steer(self, elapsed: float, target: float) -> None:
        if tpot := self.tpot:
            running = self._running / self._seconds
            few = running < _FEW and self._tokens >= _EVIDENCE
            self.best = min(self.best * math.exp(few * elapsed / 600), tpot)
            self._seen_unloaded |= few and self.limit < _FEW  # and not as a flood begins
            # To run fewer cannot help where a request would miss the target by itself.
            slack = (target if target > self.unloaded else SLOW * self.unloaded) / tpot
            gain = _PACE_GAIN / (1 + self._lag / self._seconds)
            self.limit *= max(0.5, min(slack, 4)) ** (gain * elapsed)
            if slack < 1:
                self.limit = max(1, min(self.limit, max(slack, 0.5) * running))
            keep = math.exp(-elapsed / _PACE_MEMORY)
            self._seconds, self._tokens = self._seconds * keep, self._tokens * keep
            self._running, self._lag = self._running * keep, self._lag * keep
        if math.isinf(target) or self.limit > 1e5:
            self.limit = math.inf

    def use(self, target: float) -> float:
        """How much of the room between the best pace and the target is taken, from 0 to 1."""
        if not (tpot := self.tpot) or target <= self.best:
            return 0
        return max(0, min(1, (tpot - self.best) / (target - self.best)))


class ClientPatience:
    """How long clients stay, where many of them give up on a slow service."""

    def __init__(self) -> None:
        self.streams_too = False  # they leave even once their reply has begun
        self._seconds, self._until = math.inf, 0.0
        self._ends: deque[tuple[float, bool] | None] = deque(maxlen=50)

    def seconds(self, now: float) -> float:
        return self._seconds if now < self._until else math.inf

    def stayed(self) -> None:
        self._ends.append(None)

    def left(self, now: float, after: float, *, streaming: bool) -> None:
        self._ends.append((after, streaming))
        leavers = sorted(filter(None, self._ends))
        if len(leavers) >= max(_LEAVERS, _LEAVING * len(self._ends)):
            before = self.streams_too and now < self._until
            self.streams_too = before or sum(began for _, began in leavers) >= _LEAVERS
            self._seconds, self._until = leavers[len(leavers) // 2][0], now + _PATIENCE_LASTS
