"""Each key's limits on requests and tokens a minute, as buckets that refill evenly."""

import math
from collections import defaultdict

from pdserve.gateway.dialects import Refusal
from pdserve.status.gateway import Team


class _Bucket:
    """It holds what was used and has not drained yet, so a new limit applies to that too."""

    def __init__(self) -> None:
        self._used = 0.0
        self._at = 0.0

    def wait(self, amount: float, limit: int | None, now: float) -> float:
        """Seconds until `amount` fits. More than the whole limit fits once it is empty."""
        self.add(0, limit, now)
        return max(0, self._used + min(amount, limit) - limit) * 60 / limit if limit else 0

    def add(self, amount: float, limit: int | None, now: float) -> None:
        left = max(0, self._used - (now - self._at) * limit / 60) if limit else 0
        self._used, self._at = max(0, left + amount) if limit else 0, now


class Quotas:
    """By a key's name, so that a rotation resets nothing."""

    def __init__(self) -> None:
        self._requests: defaultdict[str, _Bucket] = defaultdict(_Bucket)
        self._tokens: defaultdict[str, _Bucket] = defaultdict(_Bucket)

    def reserve(self, team: Team, tokens: int, now: float) -> int:
        """Returns the tokens that it set aside, or raises the 429, which costs nothing."""
        tokens = min(tokens, team.tokens_per_minute or 0)
        asked = {
            "requests": (self._requests[team.name], 1, team.requests_per_minute),
            "tokens": (self._tokens[team.name], tokens, team.tokens_per_minute),
        }
        waits = {unit: bucket.wait(n, limit, now) for unit, (bucket, n, limit) in asked.items()}
        unit = max(waits, key=waits.__getitem__)
        if seconds := math.ceil(waits[unit]):
            message = f"The key {team.name} may use {asked[unit][2]} {unit} a minute."
            message += f" Try again in {seconds} s."
            raise Refusal(429, message, "rate_limit_exceeded", retry_after=seconds)
        for bucket, amount, limit in asked.values():
            bucket.add(amount, limit, now)
        return tokens

    def settle(self, team: Team, reserved: int, used: int, now: float) -> None:
        self._tokens[team.name].add(used - reserved, team.tokens_per_minute, now)
