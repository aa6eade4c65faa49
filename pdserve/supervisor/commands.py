"""What `status`, `restart` and `down` do inside the supervisor."""

import asyncio
import os
from collections.abc import Sequence
from typing import Any

from pdserve.errors import PdserveError
from pdserve.router.command import ROUTER
from pdserve.supervisor.loop import Loop
from pdserve.supervisor.state import Stop
from pdserve.supervisor.states import DeploymentState, State
from pdserve.supervisor.store import unknown_process


async def handle(loop: Loop, own_process: bool, request: dict[str, Any]) -> Any:
    if request["do"] == "stop":
        loop.stop(Stop.NOW if request["force"] else Stop.DRAIN)
        return {"exits": [os.getpid()] if own_process else []}
    if request["do"] == "restart":
        await restart(loop, request["ids"])
    return loop.status().model_dump(mode="json")


async def restart(loop: Loop, ids: Sequence[str]) -> None:
    """One at a time, each serving again before the next goes. No ids means every worker."""
    observed = loop.observed
    for id_ in ids:
        if id_ not in observed.units:
            raise unknown_process(id_, list(observed.units))
    if not observed.served:
        raise PdserveError("the deployment is still starting\n  Wait until it is ready.")
    # Those that are down come first, so that their peers have someone to hand over to.
    everyone = sorted(observed.workers, key=lambda unit: unit.state is State.READY)
    for id_ in ids or [unit.id for unit in everyone]:
        life = observed.units[id_].life
        loop.replace(id_, life)
        while not _is_back(loop, id_, life):
            await asyncio.sleep(0.05)


def _is_back(loop: Loop, id_: str, old_life: int) -> bool:
    observed = loop.observed
    unit = observed.units[id_]
    if observed.finished or observed.state is DeploymentState.STOPPING:
        raise PdserveError(f"the deployment was stopped before {id_} came back")
    if unit.life <= old_life:
        return False
    if unit.state in (State.BACKOFF, State.FAILED):
        raise PdserveError(f"{id_} did not come back: {unit.cause}\n  See `pdserve logs {id_}`.")
    if unit.state is State.PROVING:
        # It is up, but has nobody to be proved with.
        return all(map(observed.stranded, [unit] if unit.role else observed.workers))
    return unit.state is State.READY and bool(observed.proofs[ROUTER,].ok)
