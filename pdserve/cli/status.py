import contextlib
from typing import Annotated

import typer

from pdserve.cli.options import Json, Name, print_json
from pdserve.errors import UsageError

Watch = Annotated[
    bool, typer.Option("--watch", "-w", help="Keep it up to date, with the traffic, until Ctrl-C.")
]


def run(name: Name = None, watch: Watch = False, as_json: Json = False) -> None:
    """Show a deployment's workers and KV paths."""
    from pdserve.cli import render
    from pdserve.service import remote
    from pdserve.store import Store

    if watch and as_json:
        raise UsageError(
            "--json prints one document, so it does not go with --watch\n"
            "  For a stream, use `pdserve events --follow --json`."
        )
    store = Store.find(name)
    if watch:
        from pdserve.cli.watch import follow

        with contextlib.suppress(KeyboardInterrupt):
            follow(store)
    elif as_json:
        print_json(remote.status(store).model_dump(mode="json"))
    else:
        print(render.status(remote.status(store)))
