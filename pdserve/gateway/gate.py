"""Where requests wait for room: each model's admission, with a clock and a timer."""

import asyncio
import math
import time

from pdserve.gateway.dialects import Refusal
from pdserve.gateway.flow.admission import TICK, ModelAdmission, Overload
from pdserve.gateway.flow.ticket import Ticket
from pdserve.gateway.workers import Directory
from pdserve.status.gateway import Model, UnmetDemand

_LONGEST_RETRY_AFTER = 60


class Gate:
    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self._admissions: dict[str, ModelAdmission] = {}
        self._turns: dict[Ticket, asyncio.Event] = {}
        self._timer: asyncio.TimerHandle | None = None

    def update(self) -> None:
        """After a new document. What was learnt of a model lasts as long as the model."""
        document, before = self._directory.document, self._admissions
        self.release()  # those of a model that is gone
        self._admissions = {name: each for name, each in before.items() if each.busy}
        for model in document.models:
            admission = before.get(model.name) or ModelAdmission(model, document.limits.queue)
            admission.model, admission.queue_limit = model, document.limits.queue
            self._admissions[model.name] = admission

    def of(self, model: str) -> ModelAdmission | None:
        return self._admissions.get(model)

    def open(self, model: str) -> ModelAdmission:
        """For a ticket that is about to be added. The model has usable workers."""
        if not self._timer:
            self._timer = asyncio.get_running_loop().call_later(TICK, self._tick)
        if model not in self._admissions:  # it has been removed, and its workers not yet
            self._admissions[model] = ModelAdmission(Model(name=model, state="down"), 0)
        return self._admissions[model]

    async def enter(self, admission: ModelAdmission, ticket: Ticket) -> None:
        """Returns when it has a path, or when there is none to wait for. Or raises the 429."""
        lives = self._directory.usable(admission.model.name)
        if overload := admission.arrive(ticket, lives, time.monotonic()):
            raise _refusal(admission, overload)
        if not ticket.path:
            turn = self._turns[ticket] = asyncio.Event()
            try:
                await turn.wait()
            finally:
                del self._turns[ticket]

    def prefilled(self, admission: ModelAdmission, ticket: Ticket) -> None:
        admission.prefilled(ticket, time.monotonic())
        self._release(admission)

    def leave(self, admission: ModelAdmission, ticket: Ticket) -> None:
        admission.end(ticket, time.monotonic())
        self._release(admission)

    def release(self) -> None:
        """After any change to the workers."""
        for admission in self._admissions.values():
            self._release(admission)

    def demand(self) -> dict[str, UnmetDemand]:
        return {
            name: admission.demand(self._directory.usable(name), time.monotonic())
            for name, admission in self._admissions.items()
        }

    def _release(self, admission: ModelAdmission) -> None:
        if admission.queue:
            lives = self._directory.usable(admission.model.name)
            for ticket in admission.release(lives, time.monotonic()):
                if turn := self._turns.get(ticket):
                    turn.set()

    def _tick(self) -> None:
        busy = [admission for admission in self._admissions.values() if admission.busy]
        self._timer = asyncio.get_running_loop().call_later(TICK, self._tick) if busy else None
        for admission in busy:
            admission.tick(self._directory.usable(admission.model.name), time.monotonic())
            self._release(admission)


def _refusal(admission: ModelAdmission, overload: Overload) -> Refusal:
    model = admission.model
    if overload.full:
        why, code = f"{admission.queue_limit} requests are waiting already", "queue_full"
    else:
        why = f"a request would wait {overload.wait:.1f} s, and miss its TTFT of {model.ttft:g} s"
        code = "slo_exceeded"
    later = max(1, min(math.ceil(overload.wait), _LONGEST_RETRY_AFTER))
    return Refusal(429, f"The model {model.name} is overloaded: {why}.", code, retry_after=later)
