"""One life of one process, from spawn to the last descendant's end, told as events."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn, TypeVar

import aiohttp

from pdserve.engine import footprint, logs
from pdserve.engine.client import WorkerClient
from pdserve.host import http, tree
from pdserve.host.files import LogReader
from pdserve.host.process import Child, Exit
from pdserve.router.client import RouterClient
from pdserve.router.command import ROUTER
from pdserve.supervisor import messages as m
from pdserve.supervisor.launcher import Launcher
from pdserve.supervisor.plan import Plan
from pdserve.supervisor.progress import insist_on_progress
from pdserve.supervisor.pulse import Pulse
from pdserve.supervisor.roster import Roster
from pdserve.supervisor.store import Store
from pdserve.supervisor.tasks import TroubleError, first_of

T = TypeVar("T")


@dataclass
class Context:
    """What every life shares."""

    plan: Plan
    store: Store
    launcher: Launcher
    roster: Roster
    session: aiohttp.ClientSession
    post: Callable[[m.Event], None]
    warn: Callable[[str], None]
    changed: Callable[[], None]
    pulses: dict[str, Pulse] = field(default_factory=dict)


class Life:
    def __init__(self, context: Context, id_: str, number: int) -> None:
        self.phase = ""
        self.child: Child | None = None
        self._context = context
        self._plan = context.plan
        self._id = id_
        self._of = (id_, number)
        self._up = False
        self._litter: list[Path] = []
        self._ending = asyncio.Event()
        self._killing = asyncio.Event()

    def terminate(self) -> None:
        self._ending.set()

    def kill(self) -> None:
        self._ending.set()
        self._killing.set()

    async def run(self) -> None:
        context, output, crashed = self._context, "", False
        try:
            context.store.start_log(self._id)
            await self._run()
        except (TroubleError, OSError) as error:
            trouble = isinstance(error, TroubleError)
            context.post(
                m.Faulted(*self._of, str(error) if trouble else f"could not start: {error}")
            )
            output, crashed = getattr(error, "output", ""), not self._up
        finally:
            context.pulses.pop(self._id, None)
            if self.child:
                await self._clear_away(self.child)
                end = await self.child.exited()
                output, crashed = end.tail, crashed or (end.code or 0) > 0
            error_line = logs.root_error(output, marked_only=not crashed)
            context.post(m.Gone(*self._of, error_line, tuple(logs.excerpt(output))))

    async def _clear_away(self, child: Child) -> None:
        if not await child.close():
            pids = sorted(process.pid for process in child.known if tree.is_alive(process))
            self._context.warn(f"{self._id} outlasts SIGKILL and may hold its GPUs: pids {pids}")
        for path in self._litter:
            with contextlib.suppress(OSError):
                path.unlink()

    async def _run(self) -> None:
        context = self._context
        await first_of(context.launcher.prepare(self._id, self._enter), self._until_ending())
        if self._ending.is_set():
            return
        if self._of[1] > 1:
            self._plan.renew_bootstrap_port(self._id)
        log = LogReader(context.store.log(self._id))
        child = self.child = await context.launcher.spawn(self._plan.process(self._id))
        context.post(m.Spawned(*self._of, child.pid))
        self._enter("" if self._id == ROUTER else "launching")
        watch = self._watch_router if self._id == ROUTER else self._watch_worker
        end: Exit | None = await first_of(child.exited(), self._until_ending(), watch(child, log))
        if not self._ending.is_set():
            raise TroubleError(str(end))
        child.terminate()
        await first_of(child.exited(), self._killing.wait())

    async def _until_ending(self) -> None:
        await self._ending.wait()

    def _enter(self, phase: str) -> None:
        self.phase = phase
        self._context.changed()

    def _read(self, line: str) -> None:
        if phase := logs.phase(line):
            self._enter(phase)
        elif logs.fell_back_to_tcp(line) and self._plan.transport == "unknown":
            self._context.warn(f"{self._id} found no RDMA device, so Mooncake falls back to TCP")

    async def _come_up(self, child: Child, log: LogReader, ask: Callable[[], Awaitable[T]]) -> T:
        async def poll() -> T:
            while True:
                with contextlib.suppress(*http.FAILURES):
                    async with asyncio.timeout(10):
                        return await ask()
                await asyncio.sleep(0.1)

        timeouts = self._plan.topology.timeouts
        answer = await first_of(poll(), insist_on_progress(child.pid, log, timeouts, self._read))
        self._up = True
        return answer

    async def _watch_worker(self, child: Child, log: LogReader) -> NoReturn:
        context = self._context
        client = WorkerClient(context.session, self._plan.url(self._id))

        async def ask() -> dict[str, str]:
            await client.check_health()
            return await client.kv_layout()

        layout = await self._come_up(child, log, ask)
        titles = tree.titles(child.pid)
        vital = {process: title for process, title in titles.items() if footprint.is_vital(title)}
        watched = [*child.known, *vital]
        child.known |= titles.keys()
        self._litter = list(filter(footprint.is_litter, tree.shared_memory(titles)))
        pulse = context.pulses[self._id] = Pulse(client, child.pid, self._plan.topology.health.hang)
        context.post(m.Healthy(*self._of, layout))

        async def inner_exit() -> NoReturn:
            # SGLang itself lingers for over a minute after this, waiting for a core dump.
            title = vital[await tree.first_exit(vital)]
            await asyncio.sleep(0.02)  # if the whole worker is going, its exit is the better cause
            raise TroubleError(f"lost its inner process {title}")

        def report(silent: bool) -> None:
            context.post(m.Silent(*self._of, silent))

        await first_of(inner_exit(), pulse.watch(watched, report))

    async def _watch_router(self, child: Child, log: LogReader) -> NoReturn:
        context = self._context
        client = RouterClient(context.session, self._plan.url(ROUTER), self._plan.router_key)
        await self._come_up(child, log, client.entries)
        context.post(m.Healthy(*self._of))
        await context.roster.maintain(
            child, client, lambda workers: context.post(m.Listed(*self._of, workers))
        )
