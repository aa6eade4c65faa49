"""A pdserve deployment as the server of a batch."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import NoReturn

from pdserve.batch.locations import printable
from pdserve.batch.rows import Weights
from pdserve.batch.server import BatchServer
from pdserve.errors import NotRunningError, PdserveError
from pdserve.status import own_key
from pdserve.status.schema import Status
from pdserve.status.states import DeploymentState

_OVER = (DeploymentState.FAILED, DeploymentState.STOPPING, DeploymentState.STOPPED)
_TICK = 1.0


def models_of(status: Status) -> list[str]:
    return [model.name for model in status.models]


def server_of(status: Status, model: str | None = None) -> BatchServer:
    if status.state in _OVER:
        why = f": {status.error}" if status.error else ""
        raise NotRunningError(f"the deployment {status.name} is {status.state}{why}")
    served = models_of(status)
    return BatchServer(
        status.router_url,
        model or (served[0] if len(served) == 1 else None),
        own_key.key_for(status),
        [worker.url for worker in status.workers if worker.in_router],
        sum(worker.restarts for worker in status.workers),
        served,
        own=True,
    )


def weights_of(status: Callable[[], Status], *, sources: bool) -> Weights:
    """With `sources`, a model that has no revision is known by where it came from."""
    found: dict[str, set[str]] = {}
    with contextlib.suppress(PdserveError, OSError):  # without a supervisor, nothing changes
        for worker in (worker for worker in status().workers if worker.pid):
            if weights := worker.revision or (sources and worker.source):
                found.setdefault(worker.model, set()).add(printable(weights))
    return found


async def follow(server: BatchServer, status: Callable[[], Status]) -> NoReturn:
    """Keeps the list of workers true, and raises once the deployment has ended."""
    while True:
        await asyncio.sleep(_TICK)
        try:
            now = server_of(await asyncio.to_thread(status))
            server.workers, server.restarts, server.models = now.workers, now.restarts, now.models
        except NotRunningError:
            raise
        except (PdserveError, OSError):
            continue  # a supervisor that is slow to answer is still serving
