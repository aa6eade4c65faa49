"""Holds every process's current life, and the processes that are between two lives."""

import asyncio
import contextlib

from pdserve.process.handle import Child
from pdserve.process.tasks import Background
from pdserve.supervisor.processes.monitor import Handover, ProcessMonitor, Services


class ProcessTable:
    def __init__(self, tasks: Background) -> None:
        self.lives: dict[str, ProcessMonitor] = {}
        self._tasks = tasks
        self._successors: dict[str, str] = {}  # by the worker whose process each takes over
        self._handovers: dict[str, Handover] = {}  # by successor
        self._outgoing: set[Child] = set()

    @property
    def children(self) -> list[Child]:
        handovers = [*self._handovers.values(), *(life.handover for life in self.lives.values())]
        own = [life.child for life in self.lives.values() if life.child]
        return [*own, *self._outgoing, *(handover.child for handover in handovers if handover)]

    def start(self, services: Services, id_: str, number: int) -> None:
        self.lives[id_] = ProcessMonitor(services, id_, number, self._handovers.pop(id_, None))
        self._tasks.run(self.lives[id_].run())

    def name_successor(self, id_: str, of: str) -> None:
        self._successors[of] = id_

    def forget(self, id_: str) -> None:
        life, successor = self.lives.pop(id_, None), self._successors.pop(id_, None)
        self._successors = {of: each for of, each in self._successors.items() if each != id_}
        unclaimed = self._handovers.pop(id_, None)
        if life and life.handover and successor:
            self._handovers[successor] = life.handover
        elif handover := unclaimed or (life and life.handover):
            self.let_finish(handover.child, 0)

    def let_finish(self, child: Child, patience: float) -> None:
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
