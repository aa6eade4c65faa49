"""Gathers the evidence for what each pair's KV cache travels over."""

import asyncio
from collections.abc import Awaitable
from dataclasses import dataclass, field

from pdserve.control.messages import Path
from pdserve.engine.transport import Clues, Verdict, judge
from pdserve.host import sysfs
from pdserve.host.files import LogReader
from pdserve.store import Store
from pdserve.supervisor.current import Current


@dataclass
class TransportLog:
    """One process of one worker. Its log is read only around the first probe of a pair."""

    reader: LogReader | None
    clues: Clues = field(default_factory=Clues)
    verdicts: dict[str, tuple["TransportLog", Verdict]] = field(default_factory=dict)  # by decode
    waiting: int = 0

    async def catch_up(self) -> None:
        while self.reader and (lines := self.reader.read()):
            for line in lines:
                self.clues.hear(line)
            await asyncio.sleep(0)


class Transports:
    def __init__(self, current: Current, store: Store) -> None:
        self.logs: dict[str, TransportLog] = {}
        self._current, self._store = current, store

    def begin(self, id_: str, clues: Clues, *, adopted: bool = False) -> None:
        """`clues` gain what the process says from now on, or if it is adopted, has said of late."""
        self.logs[id_] = TransportLog(LogReader(self._store.log(id_), 2000 * adopted), clues)

    def recall(self, path: Path) -> None:
        """For a pair that an earlier supervisor has proved."""
        launch, (prefill, decode) = (
            self._current.allocation.workers[path[0]].launch,
            map(self.logs.get, path),
        )
        if prefill and decode and launch.model.engine != "simulated":
            verdict = judge(launch.backend, launch.model.device, prefill.clues, decode.clues, None)
            prefill.verdicts[path[1]] = (decode, verdict)

    def verdict(self, path: Path) -> Verdict | None:
        prefill, decode = map(self.logs.get, path)
        found = prefill.verdicts.get(path[1]) if prefill else None
        return found[1] if found and found[0] is decode else None

    async def observe(self, path: Path, probe: Awaitable[None]) -> Verdict:
        """Runs a probe, and judges the pair by it unless that has been done."""
        if known := self.verdict(path):
            await probe
            return known
        prefill, decode = pair = [self.logs[id_] for id_ in path]
        for id_, transport_log in zip(path, pair, strict=True):
            transport_log.reader = transport_log.reader or LogReader(self._store.log(id_))
            transport_log.waiting += 1
        try:
            before = sysfs.rdma_counters()
            await probe
            moved = {name: n - before.get(name, n) for name, n in sysfs.rdma_counters().items()}
            for transport_log in pair:
                await transport_log.catch_up()
        finally:
            for transport_log in pair:
                transport_log.waiting -= 1
        for transport_log in pair:
            transport_log.reader = transport_log.reader if transport_log.waiting else None
        launch = self._current.allocation.workers[path[0]].launch
        verdict = judge(launch.backend, launch.model.device, prefill.clues, decode.clues, moved)
        prefill.verdicts[path[1]] = (decode, verdict)
        return verdict
