"""Runs a supervisor on a thread of its own, for the CLI and the library alike."""

import asyncio
import contextlib
import socket
import threading
from collections.abc import Sequence
from concurrent.futures import Future

from pdserve.admin import server
from pdserve.allocation.allocation import Allocation
from pdserve.allocation.allocator import Allocator, allocate, reallocate
from pdserve.control import snapshot
from pdserve.control.messages import Stop, StopRequested
from pdserve.control.state import ControlState, Transition
from pdserve.errors import StartError
from pdserve.host import certificate, http
from pdserve.process import tree
from pdserve.process.handle import Child
from pdserve.process.init_link import InitLink
from pdserve.service import notify, restoring
from pdserve.service.options import StartOptions
from pdserve.status.schema import Event, Listener, Status
from pdserve.status.states import DeploymentState
from pdserve.store import Store
from pdserve.supervisor.checkpoint import Checkpoint, Checkpoints
from pdserve.supervisor.loop import Loop

_EARLY = "the deployment was stopped before it was ready"


class StoppedEarlyError(StartError):
    """It was asked to stop before it was ready."""


def _public_socket(allocation: Allocation) -> socket.socket | None:
    """It outlasts any one gateway, so clients wait on it rather than being refused."""
    certificate.check(allocation.topology)
    if not (gateway := allocation.gateway):
        return None
    return socket.create_server(
        (gateway.host, gateway.port),
        family=socket.AF_INET6 if ":" in gateway.host else socket.AF_INET,
        backlog=65535,  # the kernel lowers it to its own limit
        dualstack_ipv6=gateway.host == "::",
    )


class Runner:
    """Every method may be called from any thread."""

    def __init__(
        self,
        options: StartOptions,
        store: Store,
        listener: Listener = lambda _status, _events: None,
        *,
        init: InitLink | None = None,
    ) -> None:
        self.ready: Future[Status] = Future()  # fails only after everything has been cleaned up
        self.done: Future[None] = Future()
        for future in (self.ready, self.done):
            future.set_running_or_notify_cancel()  # so that a cancelled waiter cannot cancel it
        self.store = store
        self.last_status: Status | None = None
        self._options = options
        self._listener = listener
        self._init = init
        # In another's program, it is for that program to say when its service is ready.
        self._notifier = notify.Notifier((lambda text: init.say(notify=text)) if init else None)
        self._stop = Stop(init.stop if init else 0)
        self._has_served = False
        self._running: tuple[asyncio.AbstractEventLoop, Loop] | None = None

    def start(self) -> None:
        # A daemon, so that a program can end without stopping it. The keepers then clean up.
        threading.Thread(target=self._run, name="pdserve", daemon=True).start()

    def stop(self, how: Stop = Stop.DRAIN) -> None:
        self._stop = max(self._stop, how)
        if self._running:
            with contextlib.suppress(RuntimeError):  # it has just ended
                self._running[0].call_soon_threadsafe(self._running[1].post, StopRequested(how))

    @property
    def has_stopped(self) -> bool:
        """In good order, with nothing of it left."""
        return bool(self.last_status and self.last_status.pid is None)

    def _run(self) -> None:
        try:
            with contextlib.ExitStack() as stack:
                Child.init = self._init
                checkpoints = Checkpoints(self._init) if self._init else None
                if checkpoints and checkpoints.inherited:
                    status = self._take_over(stack, checkpoints, checkpoints.inherited)
                else:
                    status = self._start_afresh(stack, checkpoints)
            if not self.ready.done():
                raise StartError(status.error) if status.error else StoppedEarlyError(_EARLY)
        except BaseException as error:
            failure = StartError(f"cannot start: {error}") if isinstance(error, OSError) else error
            if self.ready.done():
                return self.done.set_exception(error)
            self.ready.set_exception(failure)
        return self.done.set_result(None)

    def _start_afresh(self, stack: contextlib.ExitStack, checkpoints: Checkpoints | None) -> Status:
        if not self._init:
            stack.enter_context(self.store.own())
        # Leftovers may hold the ports that are about to be checked.
        swept = asyncio.run(tree.end(self.store.leftovers()))
        options, token = self._options, server.token()
        restored = restoring.restore(options.topology, self.store, reset=options.reset)
        stack.enter_context(restoring.hinting(restored.spec))
        allocating = allocate(restored.spec.topology, options.host_file, self.store.folder)
        allocator, allocation = stack.enter_context(allocating)
        if public := _public_socket(allocation):
            stack.enter_context(public)
            if self._init:
                self._init.keep("public", public.fileno())
        state = ControlState.initial(restored.spec, allocation.host.supply, restored.unfinished)
        notes = [*restored.notes, *allocation.warnings]
        notes += [f"ended {swept} processes that an earlier run had left"] * bool(swept)
        state.observed.outbox += [Transition("deployment", "warning", note) for note in notes]
        status = asyncio.run(
            self._supervise(state, allocator, allocation, public, token, checkpoints)
        )
        if status.error:
            raise StartError(status.error)
        return status

    def _take_over(
        self, stack: contextlib.ExitStack, checkpoints: Checkpoints, last: Checkpoint
    ) -> Status:
        init = checkpoints.init
        with contextlib.suppress(OSError):
            self.store.make_folders()
        allocator, allocation = stack.enter_context(
            reallocate(Allocation.from_bytes(last.allocation))
        )
        state = snapshot.resume(last.state, init.cause)
        for unit in state.observed.workers:
            unit.template = allocation.workers[unit.id].template
        self._has_served = state.observed.served
        public = None
        if allocation.gateway:  # a deployment that is stopping has let go of it
            public = stack.enter_context(socket.socket(fileno=init.fds.get("public")))
        token = last.admin_token
        return asyncio.run(
            self._supervise(state, allocator, allocation, public, token, checkpoints)
        )

    async def _supervise(
        self,
        state: ControlState,
        allocator: Allocator,
        allocation: Allocation,
        public: socket.socket | None,
        token: str,
        checkpoints: Checkpoints | None,
    ) -> Status:
        async with http.local_session() as session, self._notifier.beating():
            loop = Loop(
                state,
                allocator,
                allocation,
                self.store,
                session,
                self._hear,
                public,
                token,
                checkpoints,
            )
            self._running = (asyncio.get_running_loop(), loop)
            loop.post(StopRequested(self._stop))
            async with server.listen(loop, own_process=bool(self._init)):
                await loop.run()
            return loop.status()

    def _hear(self, status: Status, events: Sequence[Event]) -> None:
        self.last_status = status
        self._listener(status, events)
        # By the event: a fault may have followed it before this status was taken.
        proved = any((e.subject, e.state) == ("deployment", DeploymentState.READY) for e in events)
        proved |= self._has_served
        self._notifier.hear(status, proved=proved)
        if proved and not self.ready.done():
            self.ready.set_result(status)
