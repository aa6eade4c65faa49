"""Stores the assignments beside the loop, so that a slow disk delays no decision."""

import asyncio
from collections.abc import Callable

from pdserve.control.messages import Save
from pdserve.store import Store


class AssignmentWriter:
    def __init__(self, store: Store, warn: Callable[[str], None]) -> None:
        self._store, self._warn = store, warn
        self._next: Save | None = None
        self._writing: asyncio.Task[None] | None = None

    def save(self, what: Save) -> None:
        self._next = what
        if not self._writing or self._writing.done():
            self._writing = asyncio.create_task(self._write())

    async def flush(self) -> None:
        if self._writing:
            await asyncio.shield(self._writing)

    async def _write(self) -> None:
        while what := self._next:
            self._next = None
            records = what.proved.record(), what.under_way.record() if what.under_way else None
            try:
                await asyncio.to_thread(self._store.save_assignments, *records)
            except OSError as error:
                why = error.strerror
                self._warn(f"assignments will not outlast this run: cannot store them: {why}")
