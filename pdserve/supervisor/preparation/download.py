"""Fetches the model once, for all workers."""

import functools
from collections.abc import Callable

from pdserve import fetcher
from pdserve.engine import model
from pdserve.errors import StartError, UsageError
from pdserve.host.files import LogReader
from pdserve.process.tasks import TroubleError
from pdserve.store import Store
from pdserve.supervisor.processes.startup import insist_on_progress
from pdserve.topology.model import SingleNodeTopology


async def fetch(
    topology: SingleNodeTopology, store: Store, on_bytes: Callable[[int, int], object]
) -> str:
    """Returns the local folder, or raises `TroubleError` with a whole sentence."""

    def read(line: str) -> None:
        if (progress := model.fetch_progress(line)) and progress[0] < progress[1]:
            on_bytes(*progress)

    spec = model.fetch_process(topology)
    log = LogReader(store.log(spec.id))
    watchdog = functools.partial(
        insist_on_progress, log=log, timeouts=topology.timeouts, on_line=read
    )
    try:
        return await fetcher.run(spec, store.log(spec.id), topology.model_path, watchdog)
    except TroubleError as error:
        raise TroubleError(f"the download of {topology.model_path} {error}") from None
    except (StartError, UsageError) as error:
        raise TroubleError(str(error)) from None
