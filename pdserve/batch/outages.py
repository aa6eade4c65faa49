"""What a server has lately done with each model, which tells an outage from a row's own fault."""

import collections
import time

from pdserve.batch.replies import RowReply
from pdserve.batch.server import BatchServer

_NO_SUCH_THING = (404, 405, 501)


class OutageDetector:
    """By model, since one can be down while the others of its server answer."""

    def __init__(self, server: BatchServer) -> None:
        self._server = server
        self._answered: set[tuple[str, str | None]] = set()  # endpoints, each with a model
        self._worked: dict[str | None, float] = collections.defaultdict(float)
        self._down: dict[str | None, float] = collections.defaultdict(float)
        self._any_worked = 0.0

    def note(self, url: str, model: str | None, reply: RowReply) -> None:
        if not reply.transient and not reply.doubtful:
            self._any_worked = self._worked[model] = time.monotonic()
        if not reply.code:
            self._answered.add((url, model))

    def note_outage(self, model: str | None) -> None:
        self._down[model] = time.monotonic()

    def is_down(self, model: str | None) -> bool:
        return self._down[model] > self._worked[model]

    def was_down(self, model: str | None, since: float) -> bool:
        return self._down[model] >= since

    def worked(self, model: str | None) -> float:
        """When it last did. A model that nobody has heard of cannot be down on its own."""
        served = self._server.models
        strange = bool(served) and model not in served and not self._worked[model]
        return self._any_worked if strange else self._worked[model]

    def should_work(self, url: str, model: str | None, refusal: RowReply) -> bool:
        """Whether a refusal that any row would get is one to wait out."""
        if (url, model) in self._answered or self._server.workers == []:
            return True
        return refusal.lacks_model and model in self._server.models

    def is_right_server(self, refusal: RowReply) -> bool:
        """Whether it can be believed when it says that it has no such model or endpoint."""
        listed = bool(self._server.models) and refusal.status in _NO_SUCH_THING
        return listed or bool(self._answered)
