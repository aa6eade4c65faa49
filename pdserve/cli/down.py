import contextlib
from typing import Annotated

import typer

from pdserve.cli.options import Json, Name, print_json
from pdserve.errors import NotRunningError


def run(
    name: Name = None,
    force: Annotated[bool, typer.Option("--force", help="Do not wait for requests.")] = False,
    as_json: Json = False,
) -> None:
    """Finish the requests in flight, then stop a deployment."""
    from pdserve.cli import render
    from pdserve.service import remote
    from pdserve.store import Store

    try:
        store = Store.find(name)
        name, was_running = store.name, remote.stop(store, force=force)
    except NotRunningError:
        was_running = False
    if was_running:
        with contextlib.suppress(NotRunningError):
            render.warn_of(remote.status(store).harm)
    if as_json:
        print_json({"name": name, "state": "stopped", "was_running": was_running})
    else:
        print(f"{name} has stopped" if was_running else "nothing to stop")
