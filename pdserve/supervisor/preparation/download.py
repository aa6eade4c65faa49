"""Fetches the model once, for all workers."""

from collections.abc import Callable

from pdserve.diagnosis import scan
from pdserve.engine import model
from pdserve.host.files import LogReader
from pdserve.process.handle import Child
from pdserve.process.tasks import TroubleError, first_of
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
    child = await Child.spawn(spec, store.log(spec.id))
    try:
        end = await first_of(
            child.exited(), insist_on_progress(child.pid, log, topology.timeouts, read)
        )
    except TroubleError as error:
        raise TroubleError(f"the download of {topology.model_path} {error}") from None
    finally:
        await child.close()
    if end.code == 0 and (folder := model.fetched_folder(end.tail)):
        return folder
    said = scan.root_error(end.tail) or f"the download of {topology.model_path} {end}"
    raise TroubleError(said.removeprefix("error: "))
