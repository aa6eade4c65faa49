"""Serves the admin API on a private Unix socket and a loopback port, on the supervisor's loop."""

import asyncio
import contextlib
import importlib
import os
import secrets
import socket
import threading
from collections.abc import AsyncIterator

from pdserve.admin import wire
from pdserve.errors import UsageError
from pdserve.host.files import write_atomically
from pdserve.host.http import fits_a_header
from pdserve.process.tasks import first_of
from pdserve.sockets import socket_address
from pdserve.supervisor.loop import Loop
from pdserve.topology.model import LOOPBACK, http_url

# FastAPI swaps the process's warning filters as it adds routes, and deployments may share one.
_BUILDING = threading.Lock()


def token() -> str:
    given = os.environ.get(wire.TOKEN_VARIABLE)
    if given and not fits_a_header(given):
        raise UsageError(f"{wire.TOKEN_VARIABLE} has a character that cannot be sent in a header")
    return given or secrets.token_urlsafe(32)


@contextlib.asynccontextmanager
async def listen(loop: Loop, *, own_process: bool) -> AsyncIterator[None]:
    """The caller owns the store, so a socket that is already there is a dead one.

    Both listen at once. Connections wait in their backlogs while FastAPI is imported, which
    happens beside the workers' start.
    """
    store, port = loop.store, loop.allocation.admin_port
    path = store.folder / wire.SOCKET
    path.unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX) as private, socket.create_server((LOOPBACK, port)) as public:
        with socket_address(store.folder / wire.SOCKET) as address:
            private.bind(address)
        path.chmod(0o600)
        private.listen(socket.SOMAXCONN)
        loop.admin_url = http_url(LOOPBACK, port)
        try:
            write_atomically(store.token_file, loop.admin_token)
        except OSError as error:
            loop.warn(f"cannot store the admin token: {error.strerror}")
        over = asyncio.Event()
        serving = asyncio.create_task(_serve(loop, own_process, [private, public], over))
        serving.add_done_callback(loop.watch)
        try:
            yield
        finally:
            over.set()
            await asyncio.wait([serving])
            for each in (path, store.token_file):
                with contextlib.suppress(OSError):
                    each.unlink()


async def _serve(
    loop: Loop, own_process: bool, sockets: list[socket.socket], over: asyncio.Event
) -> None:
    for module in ("pdserve.admin.app", "pdserve.admin.batches"):
        await asyncio.to_thread(importlib.import_module, module)
    import uvicorn

    from pdserve.admin import app, batches

    jobs = batches.service(loop)
    with _BUILDING:
        built = app.build(loop, loop.admin_token, jobs, own_process=own_process)
    config = uvicorn.Config(
        built,
        http="h11",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=2,
    )
    # `Server.serve` would take over the signals, and wake ten times a second.
    config.load()
    server = uvicorn.Server(config)
    server.lifespan = config.lifespan_class(config)
    await server.startup(sockets)
    try:
        await first_of(over.wait(), jobs.run())
    finally:
        await server.shutdown(sockets)
