"""Turns a worker that has left the router from one side to the other, in place.

Both halves raise `TroubleError` if it must be restarted instead.
"""

import asyncio
import contextlib
from collections.abc import Collection

import aiohttp

from pdserve.allocation.allocation import Allocation
from pdserve.engine.client import WorkerClient
from pdserve.host import http
from pdserve.process.tasks import TroubleError
from pdserve.topology.model import Role


async def until_idle(allocation: Allocation, session: aiohttp.ClientSession, id_: str) -> None:
    """In its old role. Its load report may lag, so the engine is asked whether it could switch."""
    role = Role.DECODE if allocation.workers[id_].template.role is Role.PREFILL else Role.PREFILL
    await _insist(WorkerClient(session, allocation.url(id_)), role, 0, rehearsal=True)


async def switch_role(
    allocation: Allocation, session: aiohttp.ClientSession, id_: str, up: Collection[str]
) -> None:
    """Under its new id. A decode that is `up` tells how much memory its CUDA graphs will take."""
    workers, template, graph_gb = allocation.workers, allocation.workers[id_].template, 0.0
    alike = [other for other in up if other in workers and workers[other].template == template]
    if template.role is Role.DECODE and alike:
        with contextlib.suppress(*http.FAILURES):
            peer = WorkerClient(session, allocation.url(alike[0]))
            async with asyncio.timeout(5):
                graph_gb = await peer.decode_graph_gb()
    worker = WorkerClient(session, allocation.url(id_))
    await _insist(worker, template.role, graph_gb, rehearsal=False)


async def _insist(worker: WorkerClient, role: Role, graph_gb: float, *, rehearsal: bool) -> None:
    try:
        while not await worker.switch_role(role, graph_gb, rehearsal=rehearsal):
            if not rehearsal:
                raise TroubleError("it has been sent requests past the router")
            await asyncio.sleep(0.2)
    except http.FAILURES as error:
        raise TroubleError(http.describe(error)) from None
