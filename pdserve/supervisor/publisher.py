"""Writes status and events to disk and hands them to a listener.

It runs beside the loop, so that a slow or full disk delays no decision.
"""

import asyncio
from collections.abc import Callable, Sequence

from pdserve.control.state import Transition
from pdserve.process.tree import Identity
from pdserve.status.schema import Event, Listener, Status
from pdserve.store import Store

_GAP = 0.05
_BEHIND = 10_000


class Publisher:
    def __init__(
        self,
        store: Store,
        status: Callable[[], Status],
        processes: Callable[[], list[Identity]],
        listener: Listener,
    ) -> None:
        self._store = store
        self._status = status
        self._processes = processes
        self._listener = listener
        self._dirty = asyncio.Event()
        self._events: list[Event] = []
        self.subscribers: set[asyncio.Queue[Event | None]] = set()  # None ends a stream

    def changed(self) -> None:
        self._dirty.set()

    def record(self, change: Transition) -> None:
        self._events.append(Event.now(change.subject, change.state, change.cause))
        self.changed()

    def warn(self, text: str) -> None:
        self.record(Transition("deployment", "warning", text))

    async def run(self) -> None:
        """Returns after the final status."""
        writable = True
        while True:
            await self._dirty.wait()
            self._dirty.clear()
            status, events, self._events = self._status(), self._events, []
            try:
                await asyncio.to_thread(self._save, status, events, self._processes())
                writable = True
            except OSError as error:
                if writable:
                    self.warn(f"cannot write to {self._store.folder}: {error.strerror}")
                writable = False
            self._listener(status, events)
            self._fan_out([*events, None] if status.pid is None else events)
            if status.pid is None:
                return
            await asyncio.sleep(_GAP)

    def _fan_out(self, events: Sequence[Event | None]) -> None:
        """A subscriber that falls far behind is cut off rather than buffered for."""
        for queue in list(self.subscribers):
            if queue.qsize() > _BEHIND:
                self.subscribers.discard(queue)
            for event in events if queue in self.subscribers else [None]:
                queue.put_nowait(event)

    def _save(self, status: Status, events: list[Event], processes: list[Identity]) -> None:
        self._store.append_events(event.model_dump_json() for event in events)
        self._store.save(status.model_dump_json(indent=2), processes)
