"""Gathers the evidence for what each pair's KV cache travels over."""

import asyncio
from collections.abc import Awaitable
from dataclasses import dataclass, field

from pdserve.engine.transport import Clues, Verdict, judge
from pdserve.host import sysfs
from pdserve.host.files import LogReader
from pdserve.supervisor.current import Current
from pdserve.supervisor.messages import Path
from pdserve.supervisor.store import Store


@dataclass
class Witness:
    """One process of one worker. Its log is read only around the first probe of a pair."""

    reader: LogReader | None
    clues: Clues = field(default_factory=Clues)
    verdicts: dict[str, tuple["Witness", Verdict]] = field(default_factory=dict)  # by decode
    waiting: int = 0

    async def catch_up(self) -> None:
        while self.reader and (lines := self.reader.read()):
            for line in lines:
                self.clues.hear(line)
            await asyncio.sleep(0)


class Transports:
    def __init__(self, current: Current, store: Store) -> None:
        self.witnesses: dict[str, Witness] = {}
        self._current, self._store = current, store

    def begin(self, id_: str, earlier: Witness | None = None) -> None:
        """A process that changes sides has already said what it had to."""
        reader = LogReader(self._store.log(id_))
        self.witnesses[id_] = Witness(reader, earlier.clues) if earlier else Witness(reader)

    def verdict(self, path: Path) -> Verdict | None:
        prefill, decode = map(self.witnesses.get, path)
        found = prefill.verdicts.get(path[1]) if prefill else None
        return found[1] if found and found[0] is decode else None

    async def observe(self, path: Path, probe: Awaitable[None]) -> Verdict:
        """Runs a probe, and judges the pair by it unless that has been done."""
        if known := self.verdict(path):
            await probe
            return known
        prefill, decode = pair = [self.witnesses[id_] for id_ in path]
        for id_, witness in zip(path, pair, strict=True):
            witness.reader = witness.reader or LogReader(self._store.log(id_))
            witness.waiting += 1
        try:
            before = sysfs.rdma_counters()
            await probe
            moved = {name: n - before.get(name, n) for name, n in sysfs.rdma_counters().items()}
            for witness in pair:
                await witness.catch_up()
        finally:
            for witness in pair:
                witness.waiting -= 1
        for witness in pair:
            witness.reader = witness.reader if witness.waiting else None
        launch = self._current.allocation.workers[path[0]].launch
        verdict = judge(launch.backend, launch.model.device, prefill.clues, decode.clues, moved)
        prefill.verdicts[path[1]] = (decode, verdict)
        return verdict
