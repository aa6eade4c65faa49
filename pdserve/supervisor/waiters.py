"""Those who have asked for a change, and wait for its end."""

import asyncio

from pdserve.control.requests import Rejection, Request
from pdserve.control.state import ChangeLog
from pdserve.errors import ChangeError, PdserveError

Answer = Rejection | PdserveError | None  # None: it is done


class Waiters:
    def __init__(self) -> None:
        self._waiting: dict[str, asyncio.Future[Answer]] = {}

    def add(self, request: Request) -> asyncio.Future[Answer]:
        self._waiting[request.id] = asyncio.get_running_loop().create_future()
        return self._waiting[request.id]

    def rejoin(self, id_: str, log: ChangeLog) -> asyncio.Future[Answer] | None:
        for request in (*log.pending, *(each.request for each in log.rejected)):
            if request.id == id_:
                return self._waiting.get(id_) or self.add(request)
        if id_ not in log.outcomes:
            return None
        known: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        known.set_result(ChangeError(error) if (error := log.outcomes[id_]) else None)
        return known

    def answer(self, request: Request, result: Answer) -> None:
        if (waiter := self._waiting.pop(request.id, None)) and not waiter.done():
            waiter.set_result(result)

    def abandon(self, log: ChangeLog) -> None:
        for request in log.pending:
            self.answer(request, PdserveError(f"the deployment stopped during {request.cause}"))
        for rejection in log.rejected:
            self.answer(rejection.request, rejection)
