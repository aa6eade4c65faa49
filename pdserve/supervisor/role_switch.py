"""Turns a worker that has left the router from one side to the other, in place."""

import asyncio
import contextlib
import time
from collections.abc import Collection

import aiohttp

from pdserve.engine.client import WorkerClient
from pdserve.host import http
from pdserve.supervisor.plan import Plan
from pdserve.supervisor.tasks import TroubleError
from pdserve.topology.model import Role


async def switch_role(
    plan: Plan, session: aiohttp.ClientSession, id_: str, up: Collection[str]
) -> None:
    """Waits for its last requests first. Raises `TroubleError` if it must be restarted instead."""
    recipe, drain = plan.workers[id_].recipe, plan.topology.timeouts.drain
    alike = [
        other for other in up if other in plan.workers and plan.workers[other].recipe == recipe
    ]
    graph_gb = 0.0
    if recipe.role is Role.DECODE and alike:
        with contextlib.suppress(*http.FAILURES):
            peer = WorkerClient(session, plan.url(alike[0]))
            graph_gb = await asyncio.wait_for(peer.decode_graph_gb(), 5)
    worker, deadline = WorkerClient(session, plan.url(id_)), time.monotonic() + drain
    try:
        while not await worker.switch_role(recipe.role, graph_gb):
            if time.monotonic() > deadline:
                raise TroubleError(f"it still had requests after {drain:g} s")
            await asyncio.sleep(0.2)
    except http.FAILURES as error:
        raise TroubleError(http.describe(error)) from None
