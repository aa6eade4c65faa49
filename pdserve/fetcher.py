"""Runs a process that downloads a model, and reads its answer."""

from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any, NoReturn

from pdserve.diagnosis import scan
from pdserve.engine import model
from pdserve.errors import StartError, UsageError
from pdserve.process.handle import Child
from pdserve.process.spec import ProcessSpec
from pdserve.process.tasks import first_of

Watchdog = Callable[[int], Coroutine[Any, Any, NoReturn]]  # given the pid; it raises to give up


async def run(spec: ProcessSpec, log: Path, name: str, watchdog: Watchdog | None = None) -> str:
    """Returns the local folder, or raises with a whole sentence."""
    child = await Child.spawn(spec, log)
    try:
        end = await (first_of(child.exited(), watchdog(child.pid)) if watchdog else child.exited())
    finally:
        await child.close()
    if end.code == 0 and (folder := model.fetched_folder(end.tail)):
        return folder
    said = scan.root_error(end.tail) or f"the download of {name} {end}"
    raise (UsageError if end.code == 2 else StartError)(said.removeprefix("error: "))
