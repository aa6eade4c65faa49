"""Holds every process's current life, and the processes that are between two lives."""

import asyncio
import contextlib
import time
from typing import Any

from pdserve.process.handle import Child
from pdserve.process.tasks import Background
from pdserve.supervisor.processes.monitor import ProcessMonitor, Services
from pdserve.supervisor.processes.records import ChildRecord, Handover


class ProcessTable:
    def __init__(self, tasks: Background) -> None:
        self.lives: dict[str, ProcessMonitor] = {}
        self.handovers: dict[str, Handover] = {}  # by the worker that takes each over
        self._tasks = tasks
        self._successors: dict[str, str] = {}  # by the worker whose process each takes over
        self._finishing: dict[Child, float] = {}

    @property
    def children(self) -> list[Child]:
        return [child for child, _ in self._described()]

    @property
    def records(self) -> list[ChildRecord]:
        return [record for _, record in self._described()]

    def _described(self) -> list[tuple[Child, ChildRecord]]:
        found = []

        def add(child: Child, **rest: Any) -> None:
            found.append((child, ChildRecord(pid=child.pid, known=sorted(child.known), **rest)))

        for id_, life in self.lives.items():
            if life.child:
                stage = "switching" if life.switching else "running"
                add(life.child, id=id_, stage=stage, facts=life.facts)
            elif life.handover:
                successor = self._successors.get(id_, "")
                add(life.handover.child, id=successor, stage="handed over", facts=life.facts)
        for id_, handover in self.handovers.items():
            add(handover.child, id=id_, stage="handed over", facts=handover.facts)
        for child, until in self._finishing.items():
            add(child, stage="finishing", until=until)
        return found

    def start(self, services: Services, id_: str, number: int) -> None:
        self.lives[id_] = ProcessMonitor(services, id_, number, self.handovers.pop(id_, None))
        self._tasks.run(self.lives[id_].run())

    def name_successor(self, id_: str, of: str) -> None:
        self._successors[of] = id_

    def forget(self, id_: str) -> None:
        life, successor = self.lives.pop(id_, None), self._successors.pop(id_, None)
        self._successors = {of: each for of, each in self._successors.items() if each != id_}
        unclaimed = self.handovers.pop(id_, None)
        if life and life.handover and successor:
            self.handovers[successor] = life.handover
        elif handover := unclaimed or (life and life.handover):
            self.let_finish(handover.child, 0)

    def let_finish(self, child: Child, patience: float) -> None:
        """It may go on for that long, though it is no longer anyone's process."""

        async def wait() -> None:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(patience):
                    await child.exited()
            await child.close()
            del self._finishing[child]

        self._finishing[child] = time.monotonic() + patience
        self._tasks.run(wait())

    async def close(self) -> None:
        """After the tasks have ended."""
        await asyncio.gather(*(child.close() for child in self.children))
