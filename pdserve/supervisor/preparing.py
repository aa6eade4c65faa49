"""What comes before a worker's first start: preflight, and its model's files."""

import asyncio
from collections.abc import Callable, Collection
from dataclasses import replace

from pdserve.engine import model
from pdserve.findings import Finding, Severity
from pdserve.supervisor import vetting
from pdserve.supervisor.fetching import fetch
from pdserve.supervisor.messages import Fetched
from pdserve.supervisor.plan import Plan
from pdserve.supervisor.publisher import Publisher
from pdserve.supervisor.state import Transition
from pdserve.supervisor.status import Download
from pdserve.supervisor.store import Store
from pdserve.supervisor.tasks import Background, TroubleError
from pdserve.topology.model import SingleNodeTopology


class Preparer:
    def __init__(
        self,
        plan: Plan,
        store: Store,
        tasks: Background,
        publisher: Publisher,
        post: Callable[[Fetched], None],
    ) -> None:
        self._plan, self._store, self._tasks = plan, store, tasks
        self._publisher, self._post = publisher, post
        self.findings: list[Finding] = []  # of the latest preflight
        self._downloads: dict[str, Download] = {}
        self._running: dict[asyncio.Task[None], set[str]] = {}

    @property
    def download(self) -> Download | None:
        each = self._downloads.values()
        done, total = sum(d.done for d in each), sum(d.total for d in each)
        return Download(done=done, total=total) if each else None

    def begin(self, ids: Collection[str], uncleared: Collection[int]) -> None:
        """`uncleared` are cards that our own mappings may still hold."""
        waiting = set(ids)
        task = self._tasks.run(self._prepare(waiting, uncleared))
        self._running[task] = waiting
        task.add_done_callback(self._running.pop)

    def forget(self, id_: str) -> None:
        """A download that nobody waits for any more is stopped."""
        for task, waiting in self._running.items():
            waiting.discard(id_)
            if not waiting:
                task.cancel()

    async def _prepare(self, waiting: set[str], uncleared: Collection[int]) -> None:
        workers = self._plan.workers
        if waiting and (refusal := await self._vet(waiting, uncleared)):
            self._post(Fetched(frozenset(waiting), refusal))
            return
        while waiting:
            each = workers[min(waiting)].launch.model
            try:
                await self._fetch(each)
                error = None
            except (TroubleError, OSError) as trouble:
                error = str(trouble)
            ids = frozenset(id_ for id_ in waiting if workers[id_].launch.model == each)
            waiting -= ids
            self._post(Fetched(ids, error))

    async def _vet(self, ids: Collection[str], uncleared: Collection[int]) -> str | None:
        """Why they must not start, if at all. The simulated engine needs nothing."""
        if self._plan.topology.engine == "simulated":
            return None
        subject = vetting.subject(self._plan, ids)
        subject = replace(subject, own_gpus={*subject.own_gpus, *uncleared})
        found = await vetting.vet(subject, self._store)
        if found is None:
            self._publisher.warn("preflight itself failed: see `pdserve logs preflight`")
            return None
        for each in found:
            if each.severity is Severity.WARNING and each not in self.findings:
                self._publisher.warn(str(each).removeprefix("warning "))
        self.findings = found
        errors = [each for each in found if each.severity is Severity.ERROR]
        if not errors:
            return None
        waiver = f"Nothing was loaded. To go on regardless, waive it: `waive: [{errors[0].code}]`."
        return "\n".join(["preflight refuses:", *map(str, errors), waiver])

    async def _fetch(self, each: SingleNodeTopology) -> None:
        def progress(done: int, total: int) -> None:
            self._downloads[each.model_name] = Download(done=done, total=total)
            self._publisher.changed()

        async def get(wanted: SingleNodeTopology) -> str:
            self._publisher.journal(Transition("model", "note", f"fetching {wanted.model_path}"))
            return await fetch(wanted, self._store, progress)

        try:
            if not self._plan.folder(each):
                self._plan.fetched(each, await get(each))
            for draft in model.drafts(each):
                await get(draft)
        finally:
            self._downloads.pop(each.model_name, None)
