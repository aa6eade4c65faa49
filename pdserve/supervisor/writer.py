"""Stores a file beside the loop, so that a slow disk delays no decision."""

import asyncio
from collections.abc import Callable

_RETRY = 1.0


class Writer:
    """Only the latest content matters. If it cannot be stored, it is tried until it can."""

    def __init__(self, what: str, say: Callable[[str, str], None]) -> None:
        """`say` takes the kind of event, and its text."""
        self._what, self._say = what, say
        self._next: Callable[[], None] | None = None
        self._writing: asyncio.Task[None] | None = None
        self._retry: asyncio.TimerHandle | None = None

    def save(self, write: Callable[[], None]) -> None:
        self._next = write
        self._begin()

    async def flush(self) -> None:
        """Tries now, and returns once that has worked or failed."""
        self._begin()
        if self._writing:
            await asyncio.shield(self._writing)

    async def close(self) -> None:
        await self.flush()
        self._next = None

    def _begin(self) -> None:
        if self._next and (not self._writing or self._writing.done()):
            self._writing = asyncio.create_task(self._write())

    async def _write(self) -> None:
        while write := self._next:
            if self._retry:
                self._retry.cancel()
            try:
                await asyncio.to_thread(write)
            except OSError as error:
                if not self._retry:
                    why = error.strerror
                    self._say("warning", f"cannot store {self._what}: {why}. It keeps trying.")
                self._retry = asyncio.get_running_loop().call_later(_RETRY, self._begin)
                return
            if self._retry:
                self._retry = None
                self._say("note", f"has stored {self._what} after all")
            if self._next is write:
                self._next = None
