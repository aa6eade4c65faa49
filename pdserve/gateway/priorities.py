"""The line in which each request waits."""

import math

from pdserve.gateway.flow.ticket import ClientClass
from pdserve.status.gateway import Team

_LOWEST = -1_000_000  # below any that a key can have
_BATCH_FILL = 0.3
_COMPANY_SECONDS = 30.0


class Priorities:
    """A batch may fill a model's workers only while nobody else has asked for it of late."""

    def __init__(self) -> None:
        self._last_asked: dict[str, float] = {}  # by model

    def classify(self, team: Team, model: str, now: float, *, batch: bool) -> ClientClass:
        if not batch:
            self._last_asked[model] = now
            return ClientClass(team.name, team.priority)
        alone = now - self._last_asked.get(model, -math.inf) > _COMPANY_SECONDS
        return ClientClass(team.name, _LOWEST, fill=1 if alone else _BATCH_FILL, timed=False)
