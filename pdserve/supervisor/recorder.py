"""Stores what has been proved: the assignments for the next start, and the history."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from datetime import UTC, datetime

from pdserve import history
from pdserve.allocation.allocation import Allocation
from pdserve.control.history import KEPT
from pdserve.control.messages import Recorded, Save
from pdserve.control.state import Milestone, Transition
from pdserve.errors import PdserveError
from pdserve.process.double_buffer import DoubleBuffer
from pdserve.process.init_link import InitLink
from pdserve.store import Store
from pdserve.supervisor import report
from pdserve.supervisor.writer import Writer
from pdserve.topology.assignments import DeploymentSpec
from pdserve.topology.document import from_document


class Recorder:
    def __init__(
        self,
        store: Store,
        record: Callable[[Transition], None],
        post: Callable[[Recorded], None],
        init: InitLink | None,
    ) -> None:
        def say(kind: str, text: str) -> None:
            record(Transition("deployment", kind, text))

        self._store, self._post = store, post
        self._assignments, self._history = (
            Writer(f"the {x}", say) for x in ("assignments", "history")
        )
        try:
            self.entries = history.read(store)
        except PdserveError as error:
            self.entries, aside = [], store.history_file.with_suffix(".unreadable")
            with contextlib.suppress(OSError):
                store.history_file.replace(aside)
            say("warning", f"{str(error).splitlines()[0]}, and is now {aside.name}")
        # The file has no secrets. Init keeps them in memory for the next supervisor.
        self._held = DoubleBuffer(init, "history") if init else None
        if self._held and self._held.content:
            with contextlib.suppress(ValueError):  # another release's, so the file has to do
                self.entries = history.decode(self._held.content)

    def save(self, what: Save, milestones: Sequence[Milestone], allocation: Allocation) -> None:
        """A milestone that an earlier supervisor has stored is not entered twice."""
        records = what.proved.record(), what.under_way.record() if what.under_way else None
        self._assignments.save(lambda: self._store.save_assignments(*records))
        if not milestones:
            return
        known = {entry.id for entry in self.entries}
        for milestone in (each for each in milestones if each.id not in known):
            self.entries = [*self.entries, self._entry(milestone, allocation)][-KEPT:]
        entries, ids = self.entries, frozenset(each.id for each in milestones)
        if self._held:
            self._held.write(history.encode(entries))
        loop = asyncio.get_running_loop()

        def write() -> None:
            history.write(self._store, entries)
            loop.call_soon_threadsafe(self._post, Recorded(ids))

        self._history.save(write)

    def _entry(self, milestone: Milestone, allocation: Allocation) -> history.StoredEntry:
        spec = DeploymentSpec(from_document(milestone.file), milestone.assigned)
        last, models = next(reversed(self.entries), None), report.models(spec.topology, allocation)
        return history.StoredEntry(
            number=last.number + 1 if last else 1,
            time=datetime.now(UTC),
            differences=history.since(last, spec, models),
            models=models,
            **vars(milestone),
        )

    async def flush(self) -> None:
        await asyncio.gather(self._assignments.flush(), self._history.flush())

    async def close(self) -> None:
        await asyncio.gather(self._assignments.close(), self._history.close())
