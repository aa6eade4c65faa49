"""Those who have asked for a change, and wait for its end."""

import asyncio

from pdserve.control.requests import Rejection, Request
from pdserve.control.state import ChangeLog
from pdserve.errors import PdserveError

Answer = Rejection | PdserveError | None  # None: it is done


class Waiters:
    def __init__(self) -> None:
        self._waiting: dict[str, asyncio.Future[Answer]] = {}

    def add(self, request: Request) -> asyncio.Future[Answer]:
        self._waiting[request.id] = asyncio.get_running_loop().create_future()
        return self._waiting[request.id]

    def answer(self, request: Request, result: Answer) -> None:
        if (waiter := self._waiting.pop(request.id, None)) and not waiter.done():
            waiter.set_result(result)

    def abandon(self, log: ChangeLog) -> None:
        for request in log.pending:
            self.answer(request, PdserveError(f"the deployment stopped during {request.cause}"))
        for rejection in log.rejected:
            self.answer(rejection.request, rejection)
