"""Operates a deployment that another process supervises."""

import contextlib
import time
from collections.abc import Callable
from typing import TypeVar

from pydantic import ValidationError

from pdserve.admin.client import AdminClient
from pdserve.errors import NotRunningError, PdserveError
from pdserve.process import tree
from pdserve.status.schema import Status
from pdserve.status.states import DeploymentState, State
from pdserve.store import Store

T = TypeVar("T")

_PATIENCE = 10.0


def _ask(store: Store, question: Callable[[AdminClient], T]) -> T:
    """A supervisor holds its lock a little before it listens, and a little after."""
    deadline = time.monotonic() + 6 * _PATIENCE
    while True:
        try:
            return question(AdminClient(store.name))
        except NotRunningError:
            if not store.is_running() or time.monotonic() > deadline:
                raise
        time.sleep(0.05)


def status(store: Store) -> Status:
    """From the supervisor if it runs, else as it last recorded it."""
    with contextlib.suppress(NotRunningError):
        return _ask(store, AdminClient.status)
    try:
        last = Status.model_validate_json(store.status_file.read_bytes())
    except (OSError, ValidationError):
        raise NotRunningError(
            f"the deployment {store.name} is not running, and left no readable status\n"
            "  Start it with `pdserve up FILE`."
        ) from None
    return last if last.pid is None else _abandoned(last)


def _abandoned(last: Status) -> Status:
    gone = {"state": State.STOPPED, "pid": None, "detail": ""}
    return last.model_copy(
        update={
            "state": DeploymentState.FAILED,
            "pid": None,
            "admin_url": None,
            "changes": [],
            "error": f"the supervisor (pid {last.pid}) was killed, and its processes with it",
            "router": last.router.model_copy(update=gone),
            "gateway": last.gateway and last.gateway.model_copy(update=gone),
            "workers": [w.model_copy(update=gone | {"in_router": False}) for w in last.workers],
            "pairs": [pair.model_copy(update={"ok": None}) for pair in last.pairs],
            "download": None,
        }
    )


def client(store: Store) -> AdminClient:
    """Once it answers. Raises `NotRunningError` if it does not run."""
    _ask(store, AdminClient.status)
    return AdminClient(store.name)


def stop(store: Store, *, force: bool) -> bool:
    """Returns once nothing of it runs. False if it was not running."""
    try:
        exits = tree.identities(_ask(store, lambda admin: admin.stop(force=force)))
    except NotRunningError:
        if store.is_running():
            raise PdserveError(f"the supervisor of {store.name} does not answer") from None
        return False
    while store.is_running():
        time.sleep(0.02)
    deadline = time.monotonic() + _PATIENCE
    while any(map(tree.is_alive, exits)) and time.monotonic() < deadline:
        time.sleep(0.01)
    return True
