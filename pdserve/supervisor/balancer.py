"""Samples the workers' load, and asks for the moves that `balance` decides on."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NoReturn

import aiohttp

from pdserve.engine.client import WorkerClient
from pdserve.errors import UsageError
from pdserve.host import http
from pdserve.supervisor import balance
from pdserve.supervisor.changes import Changes, Request
from pdserve.supervisor.plan import Plan
from pdserve.supervisor.state import Observed
from pdserve.supervisor.states import State
from pdserve.topology.model import Rebalance, Role, SingleNodeTopology

_SAMPLES = 10  # in a window
_SIDES = (Role.PREFILL, Role.DECODE)


@dataclass
class _History:
    lives: object = None  # of the workers that the samples are of
    samples: list[balance.Sample] = field(default_factory=list)
    moved_at: float = -math.inf
    moved_to: Role | None = None
    move: Request | None = None


class Balancer:
    def __init__(
        self,
        plan: Plan,
        observed: Observed,
        changes: Changes,
        session: aiohttp.ClientSession,
        submit: Callable[[Request], None],
    ) -> None:
        self._plan, self._observed, self._changes = plan, observed, changes
        self._session, self._submit = session, submit
        self._histories: dict[str, _History] = {}

    async def run(self) -> NoReturn:
        while True:
            models = [(m, m.rebalance) for m in self._plan.topology.models if m.rebalance]
            for model, bounds in models:
                with contextlib.suppress(*http.FAILURES, UsageError):
                    await self._look_at(model, bounds)
            await asyncio.sleep(min([5, *(max(0.1, b.window / _SAMPLES) for _, b in models)]))

    async def _look_at(self, model: SingleNodeTopology, bounds: Rebalance) -> None:
        """Only while all its workers serve: a fault or a change would skew the picture."""
        name = model.model_name
        history = self._histories.setdefault(name, _History())
        units = [u for u in self._observed.workers if u.model == name and u.role in _SIDES]
        if history.move and history.move.over.is_set():
            history.move, history.moved_at = None, time.monotonic()
        if self._is_changing(name) or {unit.state for unit in units} != {State.READY}:
            history.samples.clear()
            return
        async with asyncio.timeout(5):
            clients = [WorkerClient(self._session, self._plan.url(unit.id)) for unit in units]
            loads = [await client.load() for client in clients]
        if (lives := [(unit.id, unit.life) for unit in units]) != history.lives:
            history.lives, history.samples = lives, []
        sides = [
            [load for u, load in zip(units, loads, strict=True) if u.role is r] for r in _SIDES
        ]
        history.samples.append(balance.sample(time.monotonic(), *sides))
        history.samples = balance.last_window(history.samples, bounds.window)
        shift = balance.decide(history.samples, bounds, history.moved_at, history.moved_to)
        if shift and not self._is_changing(name):
            counts = {
                role: len(side) + (shift.count if role is shift.to else -shift.count)
                for role, side in zip(_SIDES, sides, strict=True)
            }
            shape = ", ".join(f"{count} {role}" for role, count in counts.items())
            cause = f"rebalancing {name} to {shape} ({shift.reason})"
            move = Request(lambda spec: spec.scale(name, counts), cause, [name])
            self._submit(move)
            history.move, history.moved_to = move, shift.to

    def _is_changing(self, name: str) -> bool:
        return any(request.is_about(name) for request in self._changes.pending)
