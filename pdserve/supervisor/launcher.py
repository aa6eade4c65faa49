"""Makes a process: by exec, or by a fork server that has already imported SGLang."""

import asyncio
import socket
from collections.abc import Callable

from pdserve.host.files import LogReader
from pdserve.host.process import Child
from pdserve.host.spec import ProcessSpec
from pdserve.supervisor.plan import Plan
from pdserve.supervisor.progress import insist_on_progress
from pdserve.supervisor.store import Store
from pdserve.supervisor.tasks import Background, TroubleError, first_of


class _Preloader:
    """A child that imports SGLang and then says so on its standard input, which is a socket."""

    def __init__(self, spec: ProcessSpec, plan: Plan, store: Store, tasks: Background) -> None:
        self.control, self._theirs = socket.socketpair()
        self.control.setblocking(False)
        self.child: Child | None = None
        self.trouble: TroubleError | None = None
        self._loaded = asyncio.Event()
        self._task = tasks.run(self._run(spec, plan, store))

    async def _run(self, spec: ProcessSpec, plan: Plan, store: Store) -> None:
        log = LogReader(store.log(spec.id))
        cause = "ended"
        try:
            with self._theirs:
                self.child = await Child.spawn(
                    spec, store.log(spec.id), stdin=self._theirs, reap=False
                )
            loaded = asyncio.get_running_loop().sock_recv(self.control, 1)
            patience = insist_on_progress(self.child.pid, log, plan.topology.timeouts, len)
            if await first_of(loaded, patience):
                self._loaded.set()
            cause = str(await self.child.exited())
        except (TroubleError, OSError) as error:
            cause = str(error)
        finally:
            self.control.close()
            output = ""
            if self.child:
                await self.child.close()
                output = (await self.child.exited()).tail
            self.trouble = TroubleError(f"could not start: {spec.id} {cause}", output)
            self._loaded.set()

    async def loaded(self) -> None:
        await self._loaded.wait()
        if self.trouble:
            raise self.trouble


class Launcher:
    def __init__(self, plan: Plan, store: Store, tasks: Background) -> None:
        self._plan = plan
        self._store = store
        self._tasks = tasks
        self._specs = plan.preloaders()
        self._running: dict[str, _Preloader] = {}

    def warm_up(self) -> None:
        """Imports take longest, so they begin while the model is still being fetched."""
        for spec in self._specs.values():
            self._preloader(spec)

    def _preloader(self, spec: ProcessSpec) -> _Preloader:
        if spec.id not in self._running or self._running[spec.id].trouble:
            self._running[spec.id] = _Preloader(spec, self._plan, self._store, self._tasks)
        return self._running[spec.id]

    async def prepare(self, id_: str, on_phase: Callable[[str], object]) -> None:
        """The part of a start that may be long, and that can be cancelled with nothing to undo."""
        if id_ in self._specs:
            on_phase("importing SGLang")
            await self._preloader(self._specs[id_]).loaded()

    async def spawn(self, spec: ProcessSpec) -> Child:
        log = self._store.log(spec.id)
        if spec.id not in self._specs:
            return await Child.spawn(spec, log)
        control = self._running[self._specs[spec.id].id].control
        return await Child.through(
            lambda channel: socket.send_fds(control, [b"w"], [channel.fileno()]), spec, log
        )
