"""Tells systemd how a deployment stands, by the protocol of sd_notify(3)."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable

from pdserve.status.schema import Status
from pdserve.status.states import DeploymentState, State

_BEAT = 10.0
_EXTENSION = "EXTEND_TIMEOUT_USEC=120000000"
_LONGEST = 300  # systemd drops a message of over 4 KiB whole


def summary(status: Status) -> str:
    """The line that `systemctl status` shows."""
    ready = sum(worker.state is State.READY for worker in status.workers)
    words = f"{ready} of {len(status.workers)} workers ready"
    waiting = [p for p in status.processes if p.state is not State.READY]
    if status.error:
        words = status.error.partition("\n")[0]
    elif status.download:
        words = f"{100 * status.download.done // max(1, status.download.total)}% downloaded"
    elif status.state is DeploymentState.READY:
        words += f" at {status.router_url}"
    elif waiting and status.pid:
        words += f"; {waiting[0].id}: {waiting[0].detail or waiting[0].state}"
    # A cause quotes a worker's log, and a line break in it would begin another assignment.
    return " ".join(f"{status.state}: {words}".replace("\0", " ").split())[:_LONGEST]


class Notifier:
    """With no way to `send` it does nothing."""

    def __init__(self, send: Callable[[str], object] | None) -> None:
        self._deliver = send
        self._facts: dict[str, str] = {}
        self._told: dict[str, str] = {}
        self._busy = True

    def hear(self, status: Status, *, proved: bool) -> None:
        if not self._deliver:
            return
        ending = status.state is DeploymentState.STOPPING or status.pid is None
        self._facts["STATUS"] = summary(status)
        if proved:
            self._facts["READY"] = "1"
        if ending:
            self._facts["STOPPING"] = "1"
        self._busy = ending or "READY" not in self._facts or bool(status.changes)
        self._send()

    @contextlib.asynccontextmanager
    async def beating(self) -> AsyncIterator[None]:
        """Keeps systemd's time-outs at bay during a start, a reload or a stop.

        The supervisor gives up by itself on whatever makes no progress. systemd's limit is then
        left for the one thing that the supervisor cannot see: that its own loop has stopped.
        """

        async def beat() -> None:
            while self._deliver:
                self._send(*[_EXTENSION] * self._busy)
                await asyncio.sleep(_BEAT)

        task = asyncio.create_task(beat())
        try:
            yield
        finally:
            task.cancel()

    def _send(self, *more: str) -> None:
        lines = [f"{k}={v}" for k, v in self._facts.items() if self._told.get(k) != v] + [*more]
        if lines and self._deliver:
            self._deliver("\n".join(lines))
            self._told = dict(self._facts)
