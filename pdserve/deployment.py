"""`pdserve.serve`: a deployment inside your own program."""

import asyncio
import secrets
import shutil
from typing import Self

from pdserve.admin.client import AdminClient
from pdserve.control.messages import Stop
from pdserve.errors import NotRunningError, UsageError
from pdserve.service import remote
from pdserve.service.options import StartOptions
from pdserve.service.runner import Runner
from pdserve.status.schema import Change, Status
from pdserve.store import Store
from pdserve.topology.model import Topology


class Deployment:
    """Serves from entering its `with` or `async with` block until leaving it."""

    def __init__(self, topology: Topology, *, name: str | None = None, reset: bool = False) -> None:
        if not isinstance(topology, Topology):
            raise UsageError("serve takes a topology\n  Pass pdserve.load_topology(path).")
        self.topology = topology
        self.name = f"serve-{secrets.token_hex(4)}" if name is None else name
        self._reset = reset
        self._named = name is not None
        self._store = Store(self.name)
        self._runner: Runner | None = None

    @property
    def router_url(self) -> str:
        """Where clients connect. Add `/v1` for the OpenAI API."""
        return self._started().ready.result().router_url

    def status(self) -> Status:
        """What `pdserve status --json` prints."""
        runner = self._started()
        return (runner.done.done() and runner.last_status) or remote.status(self._store)

    def restart(self, *worker_ids: str) -> None:
        """Drain and restart workers in turn, and wait until they serve. None means all."""
        self.admin.restart(*worker_ids)

    def apply(self, topology: Topology) -> Change:
        """Become another topology while serving. Raises `ChangeError` after a rollback."""
        change = self.admin.apply(topology)
        self.topology = topology
        return change

    @property
    def admin(self) -> AdminClient:
        """For scaling, assignments, events and logs."""
        self._started()
        return AdminClient(self.name)

    def _started(self) -> Runner:
        if self._runner is None:
            raise NotRunningError("the deployment has not been started\n  Use it in `with`.")
        return self._runner

    def _start(self) -> Runner:
        if self._runner and not self._runner.done.done():
            raise UsageError("the deployment has already been started")
        self._runner = Runner(StartOptions(self.topology, self._reset), self._store)
        self._runner.start()
        return self._runner

    def _tidy(self, failed: bool) -> None:
        """Nobody will ask for an unnamed deployment's logs, unless something went wrong."""
        if not self._named and not failed:
            shutil.rmtree(self._store.folder, ignore_errors=True)

    def __enter__(self) -> Self:
        runner = self._start()
        try:
            runner.ready.result()
        except BaseException:
            runner.stop(Stop.NOW)
            runner.done.result()
            raise
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        runner = self._started()
        runner.stop()
        try:
            runner.done.result()
        except KeyboardInterrupt:
            runner.stop(Stop.NOW)
            raise
        self._tidy(failed=kind is not None)

    async def __aenter__(self) -> Self:
        runner = self._start()
        try:
            await asyncio.wrap_future(runner.ready)
        except BaseException:
            runner.stop(Stop.NOW)
            await asyncio.wrap_future(runner.done)
            raise
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        runner = self._started()
        runner.stop()
        await asyncio.wrap_future(runner.done)
        self._tidy(failed=kind is not None)


def serve(topology: Topology, *, name: str | None = None, reset: bool = False) -> Deployment:
    """A deployment to use in `with` or `async with`, which returns once it is proved ready.

    It works from any thread, installs no signal handlers and prints nothing. A failed start
    raises `StartError`. The CLI can operate it by its `name`. A named deployment gets back
    the assignments of its last run, unless `reset` is set.
    """
    return Deployment(topology, name=name, reset=reset)
