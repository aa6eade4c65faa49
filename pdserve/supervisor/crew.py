"""Holds every process's current life, and the processes that are between two lives."""

import asyncio
import contextlib

from pdserve.host.process import Child
from pdserve.supervisor.lives import Bequest, Context, Life
from pdserve.supervisor.tasks import Background


class Crew:
    def __init__(self, tasks: Background) -> None:
        self.lives: dict[str, Life] = {}
        self._tasks = tasks
        self._heirs: dict[str, str] = {}  # by the worker whose process each takes over
        self._bequests: dict[str, Bequest] = {}  # by heir
        self._outgoing: set[Child] = set()

    @property
    def children(self) -> list[Child]:
        bequests = [*self._bequests.values(), *(life.bequest for life in self.lives.values())]
        own = [life.child for life in self.lives.values() if life.child]
        return [*own, *self._outgoing, *(bequest.child for bequest in bequests if bequest)]

    def start(self, context: Context, id_: str, number: int) -> None:
        self.lives[id_] = Life(context, id_, number, self._bequests.pop(id_, None))
        self._tasks.run(self.lives[id_].run())

    def name_heir(self, id_: str, of: str) -> None:
        self._heirs[of] = id_

    def forget(self, id_: str) -> None:
        life, heir = self.lives.pop(id_, None), self._heirs.pop(id_, None)
        self._heirs = {of: each for of, each in self._heirs.items() if each != id_}
        unclaimed = self._bequests.pop(id_, None)
        if life and life.bequest and heir:
            self._bequests[heir] = life.bequest
        elif bequest := unclaimed or (life and life.bequest):
            self.see_out(bequest.child, 0)

    def see_out(self, child: Child, patience: float) -> None:
        """It may go on for that long, though it is no longer anyone's process."""

        async def wait() -> None:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(patience):
                    await child.exited()
            await child.close()
            self._outgoing.discard(child)

        self._outgoing.add(child)
        self._tasks.run(wait())

    async def close(self) -> None:
        """After the tasks have ended."""
        await asyncio.gather(*(child.close() for child in self.children))
