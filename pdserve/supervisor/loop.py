"""The one owner of state: takes events and commands from a queue, and carries out decisions."""

import asyncio
import time
from collections.abc import Callable

import aiohttp

from pdserve.engine import model
from pdserve.host.tree import Identity
from pdserve.supervisor import ledger, report
from pdserve.supervisor import messages as m
from pdserve.supervisor.fetching import fetch
from pdserve.supervisor.launcher import Launcher
from pdserve.supervisor.lives import Context, Life
from pdserve.supervisor.patrol import Patrol
from pdserve.supervisor.plan import Plan
from pdserve.supervisor.probes import Prober
from pdserve.supervisor.publisher import Listener, Publisher
from pdserve.supervisor.reconcile import reconcile
from pdserve.supervisor.roster import Roster
from pdserve.supervisor.state import Desired, Observed, Stop, Transition
from pdserve.supervisor.states import DeploymentState
from pdserve.supervisor.status import Download, Status
from pdserve.supervisor.store import Store
from pdserve.supervisor.tasks import Background, TroubleError

_TICK = 0.1  # how often time alone is looked at, while anything is unsettled


class Loop:
    def __init__(
        self, plan: Plan, store: Store, session: aiohttp.ClientSession, listener: Listener
    ) -> None:
        topology = plan.topology
        self.observed = Observed.of((w.worker_id, w.role) for w in topology.workers)
        self._desired = Desired(topology.timeouts, topology.health)
        self._plan = plan
        self._store = store
        self._queue: asyncio.Queue[m.Event | Callable[[], object] | BaseException] = asyncio.Queue()
        post = self._queue.put_nowait
        self._tasks = Background(crashed=post)
        self._publisher = Publisher(store, self.status, self._processes, listener)
        self._lives: dict[str, Life] = {}
        self._download: Download | None = None
        self._launcher = Launcher(plan, store, self._tasks)
        self.warn = self._publisher.warn
        self._context = Context(
            plan,
            store,
            self._launcher,
            Roster(plan),
            session,
            post,
            self.warn,
            self._publisher.changed,
        )
        self._prober = Prober(plan, session, self._context.pulses, self.warn)
        self._patrol = Patrol(self.observed, self._prober, self._tasks, post)

    def stop(self, how: Stop) -> None:
        def command() -> None:
            self._desired.stop = max(self._desired.stop, how)

        self._queue.put_nowait(command)

    def replace(self, id_: str, life: int) -> None:
        self._queue.put_nowait(lambda: self._desired.replace.update({id_: life}))

    def status(self) -> Status:
        phases = {id_: life.phase for id_, life in self._lives.items()}
        return report.status(self.observed, self._plan, self._store, phases, self._download)

    def _processes(self) -> list[Identity]:
        children = [life.child for life in self._lives.values() if life.child]
        return [known for child in children + self._launcher.children for known in child.known]

    async def run(self) -> None:
        """Returns once it has stopped, and nothing of it runs."""
        self._publisher.journal(Transition("deployment", DeploymentState.STARTING, ""))
        publishing = asyncio.create_task(self._publisher.run())
        self._launcher.stock_up(serving=False)
        self._tasks.run(self._fetch())
        self._tasks.run(self._patrol.go_rounds(self._desired.health.interval))
        try:
            while True:
                self._decide()
                if self.observed.finished:
                    break
                await self._take_in()
        finally:
            await self._tasks.close()
            self.observed.finished = True
            self._publisher.changed()
            await publishing

    async def _take_in(self) -> None:
        settled = (proof.settled for proof in self.observed.proofs.values())
        calm = self.observed.state is DeploymentState.READY and all(settled)
        try:
            async with asyncio.timeout(None if calm else _TICK):
                items = [await self._queue.get()]
        except TimeoutError:
            return
        items += [self._queue.get_nowait() for _ in range(self._queue.qsize())]
        for item in items:
            if isinstance(item, BaseException):
                raise item
            if callable(item):
                item()
            else:
                ledger.observe(self.observed, item, time.monotonic())
        self._publisher.changed()

    def _decide(self) -> None:
        now = time.monotonic()
        while actions := reconcile(self._desired, self.observed, now):
            for action in actions:
                ledger.record(self.observed, action, now)
                self._carry_out(action)
        self._patrol.cancel_outdated()
        while self.observed.journal:
            self._publisher.journal(self.observed.journal.pop(0))

    def _carry_out(self, action: m.Action) -> None:
        match action:
            case m.Start(id_):
                self._lives[id_] = Life(self._context, id_, self.observed.units[id_].life)
                self._tasks.run(self._lives[id_].run())
            case m.Terminate(id_):
                self._lives[id_].terminate()
            case m.Kill(id_):
                self._lives[id_].kill()
            case m.Probe(path):
                self._patrol.probe(path)
            case m.Route(workers):
                self._context.roster.want(workers)
            case m.Declare(DeploymentState.READY):
                self._launcher.stock_up(serving=True)

    async def _fetch(self) -> None:
        def progress(done: int, total: int) -> None:
            self._download = Download(done=done, total=total)
            self._publisher.changed()

        plan, error = self._plan, None
        try:
            if plan.model_folder is None:
                self._publisher.journal(
                    Transition("model", "note", f"fetching {plan.topology.model_path}")
                )
                plan.model_folder = await fetch(plan.topology, self._store, progress)
            self._prober.vocabulary = model.vocabulary_size(plan.model_folder)
        except (TroubleError, OSError) as trouble:
            error = str(trouble)
        self._download = None
        self._queue.put_nowait(m.Fetched(error))
