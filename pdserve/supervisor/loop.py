"""The one owner of state: takes events and commands from a queue, and carries out decisions."""

import asyncio
import dataclasses
import functools
import time
from collections.abc import Callable
from typing import NoReturn

import aiohttp

from pdserve.errors import UsageError
from pdserve.findings import Finding
from pdserve.host.tree import Identity
from pdserve.supervisor import gpu_reading, ledger, report
from pdserve.supervisor import messages as m
from pdserve.supervisor.balancer import Balancer
from pdserve.supervisor.changes import Changes, Request
from pdserve.supervisor.crew import Crew
from pdserve.supervisor.diagnosing import Diagnoser
from pdserve.supervisor.launcher import Launcher
from pdserve.supervisor.lives import Context
from pdserve.supervisor.patrol import Patrol
from pdserve.supervisor.plan import Plan
from pdserve.supervisor.preparing import Preparer
from pdserve.supervisor.probes import Prober
from pdserve.supervisor.publisher import Listener, Publisher
from pdserve.supervisor.reconcile import reconcile
from pdserve.supervisor.roster import Roster
from pdserve.supervisor.state import Desired, Observed, Stop, Transition
from pdserve.supervisor.states import DeploymentState, State
from pdserve.supervisor.status import Status
from pdserve.supervisor.store import Store
from pdserve.supervisor.tasks import Background
from pdserve.supervisor.transports import Transports
from pdserve.topology.assignments import Wish

_TICK = 0.1  # how often time alone is looked at, while anything is unsettled


class Loop:
    def __init__(
        self,
        wish: Wish,
        plan: Plan,
        store: Store,
        session: aiohttp.ClientSession,
        listener: Listener,
    ) -> None:
        self.plan, self.store = plan, store
        self.admin_url: str | None = None
        self.unfinished: Wish | None = None  # the goal of the last run, if it did not get there
        self.observed = Observed(only=plan.only)
        self._desired = Desired()
        self.changes = Changes(wish, plan, self._desired, self.observed, self._remember)
        self._queue: asyncio.Queue[m.Event | Callable[[], object] | BaseException] = asyncio.Queue()
        post = self._queue.put_nowait
        self._tasks = Background(crashed=post)
        self.publisher = Publisher(store, self.status, self._processes, listener)
        self.warn = self.publisher.warn
        self._crew = Crew(self._tasks)
        self._newcomers: list[str] = []
        self._has_served = self._over = False
        self._launcher = Launcher(plan, store, self._tasks)
        self._preparer = Preparer(plan, store, self._tasks, self.publisher, post)
        self._diagnoser = Diagnoser(store)
        self._findings: list[Finding] = []  # of a failed start
        self.diagnoses: dict[str, asyncio.Task[Finding | None]] = {}  # of each one's last fault
        self._transports = Transports(plan, store)
        self._context = Context(
            plan,
            store,
            self._launcher,
            Roster(plan),
            self._transports,
            session,
            post,
            self.warn,
            self.publisher.changed,
            self._crew.see_out,
        )
        prober = Prober(plan, session, self._context.pulses, self._transports, self.warn)
        self._patrol = Patrol(self.observed, prober, self._tasks, post)
        self._balancer = Balancer(plan, self.observed, self.changes, session, self.submit)
        for id_ in plan.workers:
            self._act(plan.enlistment(id_), time.monotonic())

    def stop(self, how: Stop) -> None:
        def command() -> None:
            self._desired.stop = max(self._desired.stop, how)

        self._queue.put_nowait(command)

    def replace(self, id_: str, life: int) -> None:
        def command() -> None:
            if id_ in self.observed.units:
                self._desired.replace[id_] = max(life, self._desired.replace.get(id_, -1))

        self._queue.put_nowait(command)

    def submit(self, request: Request) -> None:
        """Raises at once if it is refused. Call it on the loop's own thread."""
        self.changes.submit(request)
        self._queue.put_nowait(lambda: None)

    def watch(self, task: asyncio.Task[None]) -> None:
        """For the end of a task that the deployment cannot do without."""
        if not task.cancelled() and (error := task.exception()):
            self._queue.put_nowait(error)

    def _remember(self, proved: Wish, goal: Wish) -> None:
        """A file that is being applied counts only once it is proved."""
        pending = goal.record() if goal != proved and goal.file is proved.file else None
        try:
            self.store.save_assignments(proved.record(), pending)
        except OSError as error:
            self.warn(f"assignments will not outlast this run: cannot store them: {error.strerror}")

    def _resume(self) -> None:
        """What no longer holds is forgotten only now, and what was under way is tried again."""
        self._remember(self.changes.wish, self.changes.wish)
        if unfinished := self.unfinished:
            try:
                self.submit(Request(lambda _: unfinished, "resuming the last run's change", None))
            except UsageError as error:
                self.warn(f"the last run's unfinished change is given up: {error}")

    def status(self) -> Status:
        extras = report.Extras(
            phases={id_: life.phase for id_, life in self._crew.lives.items()},
            download=self._preparer.download,
            admin_url=self.admin_url,
            over=self._over,
            changes=[request.cause for request in self.changes.pending],
            diagnosis=self._findings,
            preflight=self._preparer.findings,
            verdict=self._transports.verdict,
        )
        return report.status(self.observed, self.plan, self.store, extras)

    def _processes(self) -> list[Identity]:
        children = self._crew.children + self._launcher.children
        return [known for child in children for known in child.known]

    async def run(self) -> None:
        """Returns once it has stopped, and nothing of it runs."""
        self.publisher.journal(Transition("deployment", DeploymentState.STARTING, ""))
        publishing = asyncio.create_task(self.publisher.run())
        self._tasks.run(self._patrol.go_rounds(lambda: self._desired.health.interval))
        self._tasks.run(self._balancer.run())
        self._tasks.run(self._count_gpus())
        try:
            while True:
                self._decide()
                if self.observed.finished:
                    break
                await self._take_in()
            if self.observed.aborted and not self.observed.fetch_error:
                seen = [self.observed.aborted.error]
                self._findings = await self._diagnoser.failed_start(seen)
        finally:
            self.changes.abandon()
            await self._tasks.close()
            await self._crew.close()
            self.observed.finished = self._over = True
            self.publisher.changed()
            await publishing

    async def _take_in(self) -> None:
        settled = (proof.settled for proof in self.observed.proofs.values())
        ready = self.observed.state is DeploymentState.READY
        calm = ready and not self.changes.active and all(settled)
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
        self.publisher.changed()

    def _decide(self) -> None:
        now, desired, observed = time.monotonic(), self._desired, self.observed
        was_changing = self.changes.active
        # Even with no action of its own, a change may have altered what is desired.
        while actions := (
            reconcile(desired, observed, now)
            or self.changes.advance()
            or reconcile(desired, observed, now)
        ):
            for action in actions:
                self._act(action, now)
        if self._newcomers:
            self._launcher.stock_up(serving=False)
            self._preparer.begin(self._newcomers, observed.memory.uncleared)
            self._newcomers = []
        if was_changing and not self.changes.active:
            self._launcher.stock_up(serving=True)
        self._patrol.cancel_outdated()
        while observed.journal:
            self.publisher.journal(observed.journal.pop(0))

    def _act(self, action: m.Action, now: float) -> None:
        if isinstance(action, m.Enlist) and self.plan.site.has_cards:
            gpus = frozenset(self.plan.workers[action.id].spec.gpu_ids)
            action = dataclasses.replace(action, gpus=gpus)
        ledger.record(self.observed, action, now)
        match action:
            case m.Measure(delay):
                self._tasks.run(gpu_reading.measure(self.plan.site, delay, self._queue.put_nowait))
            case m.Move(id_, State.BACKOFF | State.FAILED, cause) if self.observed.served:
                peers = [peer.id for peer, _ in self.observed.peers(self.observed.units[id_])]
                self.diagnoses[id_] = self._tasks.run(self._diagnose(id_, peers, cause))
            case m.Start(id_):
                self._crew.start(self._context, id_, self.observed.units[id_].life)
            case m.Terminate(id_):
                self._crew.lives[id_].terminate(hand_over=action.hand_over)
            case m.Kill(id_):
                self._crew.lives[id_].kill()
            case m.Probe(path):
                self._patrol.probe(path)
            case m.Route(workers):
                self._context.roster.want(workers)
            case m.Declare(DeploymentState.READY):
                if not self._has_served:
                    self._has_served = True
                    self._resume()
                self._launcher.stock_up(serving=True)
            case m.Enlist(id_, heir_of=str(of)):
                self._crew.name_heir(id_, of)
                self._launcher.stock_up(serving=False)
            case m.Enlist(id_):
                self._newcomers.append(id_)
            case m.Forget(id_):
                self._forget(id_)

    async def _diagnose(self, id_: str, peers: list[str], cause: str) -> Finding | None:
        for found in await self._diagnoser.restart([id_, *peers], cause):
            self.publisher.journal(Transition(id_, "diagnosis", str(found).removeprefix("error ")))
            return found
        return None

    def _forget(self, id_: str) -> None:
        self._newcomers = [each for each in self._newcomers if each != id_]
        self._desired.replace.pop(id_, None)
        self._transports.witnesses.pop(id_, None)
        self._preparer.forget(id_)
        self._crew.forget(id_)
        self.plan.remove(id_)

    async def _count_gpus(self) -> NoReturn:
        site = self.plan.site

        def take_in(lost: frozenset[int]) -> None:
            for gpu in sorted(lost ^ site.setting.lost):
                self.warn(f"GPU {gpu} {'has gone' if gpu in lost else 'is back'}")
            site.lose(lost)
            self.changes.active = True

        while True:
            await asyncio.sleep(self._desired.health.reconcile)
            if (lost := await asyncio.to_thread(site.find_lost)) != site.setting.lost:
                self._queue.put_nowait(functools.partial(take_in, lost))
