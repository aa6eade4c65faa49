"""The log of recent requests, in memory."""

import heapq
import itertools
from collections import deque
from collections.abc import Iterable

from pdserve.status.gateway import Query
from pdserve.status.requests import RequestRecord

_RECENT = 2000
_TROUBLED = 500  # kept apart, so that a busy hour does not push them out
_FAILED = ("failed", "poison", "refused")


class Records:
    def __init__(self) -> None:
        self._recent: deque[RequestRecord] = deque(maxlen=_RECENT)
        self._failed: deque[RequestRecord] = deque(maxlen=_TROUBLED)
        self._retried: deque[RequestRecord] = deque(maxlen=_TROUBLED)

    def add(self, request: RequestRecord) -> None:
        self._recent.append(request)
        if request.outcome in ("failed", "poison"):
            self._failed.append(request)
        elif request.retries:
            self._retried.append(request)

    def select(
        self, query: Query, still_open: Iterable[RequestRecord]
    ) -> tuple[RequestRecord, ...]:
        kept = itertools.chain(still_open, self._recent, self._failed, self._retried)
        found = {
            id(request): request
            for request in kept
            if query.id in (None, request.id)
            and query.key in (None, request.key)
            and (not query.failed or request.outcome in _FAILED)
        }
        return tuple(
            heapq.nlargest(
                query.limit, found.values(), key=lambda r: r.duration if query.slowest else r.time
            )
        )
