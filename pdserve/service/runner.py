"""Runs a supervisor on a thread of its own, for the CLI and the library alike."""

import asyncio
import contextlib
import signal
import socket
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from pdserve.admin import server
from pdserve.allocation.allocation import Allocation
from pdserve.allocation.allocator import Allocator, allocate
from pdserve.control.messages import Stop, StopRequested
from pdserve.control.state import ControlState
from pdserve.errors import StartError
from pdserve.host import certificate, http
from pdserve.process import tree
from pdserve.service import notify, restoring
from pdserve.status.schema import Event, Status
from pdserve.status.states import DeploymentState
from pdserve.store import Store
from pdserve.supervisor.loop import Loop
from pdserve.supervisor.publisher import Listener
from pdserve.topology.model import Topology

_EARLY = "the deployment was stopped before it was ready"


class StoppedEarlyError(StartError):
    """It was asked to stop before it was ready."""


@dataclass(frozen=True)
class StartOptions:
    """All that `up` was given."""

    topology: Topology
    reset: bool = False  # forget the stored assignments
    host_file: Path | None = None


def _public_socket(allocation: Allocation) -> AbstractContextManager[socket.socket | None]:
    """It outlasts any one gateway, so clients wait on it rather than being refused."""
    certificate.check(allocation.topology)
    if not (gateway := allocation.gateway):
        return contextlib.nullcontext()
    return socket.create_server(
        (gateway.host, gateway.port),
        family=socket.AF_INET6 if ":" in gateway.host else socket.AF_INET,
        backlog=65535,  # the kernel lowers it to its own limit
        dualstack_ipv6=gateway.host == "::",
    )


class Runner:
    """Every method may be called from any thread, and `stop` from a signal handler too."""

    def __init__(
        self,
        start: StartOptions,
        store: Store,
        listener: Listener = lambda _status, _events: None,
        *,
        own_process: bool = False,
    ) -> None:
        self.ready: Future[Status] = Future()  # fails only after everything has been cleaned up
        self.done: Future[None] = Future()
        for future in (self.ready, self.done):
            future.set_running_or_notify_cancel()  # so that a cancelled waiter cannot cancel it
        self.store = store
        self.last_status: Status | None = None
        self._start = start
        self._listener = listener
        self._own_process = own_process
        # In another's program, it is for that program to say when its service is ready.
        self._notifier = notify.Notifier(notify.take_address() if own_process else None)
        self._stop = Stop.NO
        self._running: tuple[asyncio.AbstractEventLoop, Loop] | None = None

    def start(self) -> None:
        # A daemon, so that a program can end without stopping it. The keepers then clean up.
        threading.Thread(target=self._run, name="pdserve", daemon=True).start()

    def stop(self, how: Stop = Stop.DRAIN) -> None:
        self._stop = max(self._stop, how)
        if self._running:
            with contextlib.suppress(RuntimeError):  # it has just ended
                self._running[0].call_soon_threadsafe(self._running[1].post, StopRequested(how))

    def stop_on_signals(self) -> None:
        """For programs of our own. A first Ctrl-C or SIGTERM drains, and a second Ctrl-C kills."""
        signal.signal(signal.SIGINT, lambda *_: self.stop(Stop.NOW if self._stop else Stop.DRAIN))
        signal.signal(signal.SIGTERM, lambda *_: self.stop())
        # A dropped connection should not end a service that took ten minutes to start.
        signal.signal(signal.SIGHUP, signal.SIG_IGN)

    def _run(self) -> None:
        try:
            with self.store.own():
                # Leftovers may hold the ports that are about to be checked.
                swept = asyncio.run(tree.end(self.store.leftovers()))
                start, token = self._start, server.token()
                restored = restoring.restore(start.topology, self.store, reset=start.reset)
                topology, notes = restored.spec.topology, restored.notes
                with (
                    restoring.hinting(restored.spec),
                    allocate(topology, start.host_file, self.store.folder) as made,
                    _public_socket(made[1]) as public,
                ):
                    notes += made[1].warnings
                    if swept:
                        notes.append(f"ended {swept} processes that an earlier run had left")
                    status = asyncio.run(self._supervise(restored, *made, public, token))
                    if status.error:
                        raise StartError(status.error)
            if not self.ready.done():
                raise StoppedEarlyError(_EARLY)
        except BaseException as error:
            failure = StartError(f"cannot start: {error}") if isinstance(error, OSError) else error
            if self.ready.done():
                return self.done.set_exception(error)
            self.ready.set_exception(failure)
        return self.done.set_result(None)

    async def _supervise(
        self,
        restored: restoring.Restored,
        allocator: Allocator,
        allocation: Allocation,
        public: socket.socket | None,
        token: str,
    ) -> Status:
        async with http.local_session() as session, self._notifier.beating():
            state = ControlState.initial(restored.spec, allocation.host.supply, restored.unfinished)
            loop = Loop(state, allocator, allocation, self.store, session, self._hear, public)
            for warning in restored.notes:
                loop.warn(warning)
            self._running = (asyncio.get_running_loop(), loop)
            loop.post(StopRequested(self._stop))
            async with server.listen(loop, token, own_process=self._own_process):
                await loop.run()
            return loop.status()

    def _hear(self, status: Status, events: Sequence[Event]) -> None:
        self.last_status = status
        self._listener(status, events)
        # By the event: a fault may have followed it before this status was taken.
        proved = any((e.subject, e.state) == ("deployment", DeploymentState.READY) for e in events)
        self._notifier.hear(status, proved=proved)
        if proved and not self.ready.done():
            self.ready.set_result(status)
