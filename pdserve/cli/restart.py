from typing import Annotated

import typer

from pdserve.cli.options import Json, Name, print_json
from pdserve.errors import UsageError


def run(
    workers: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[WORKER]...", help="Such as decode-0, router, gateway or supervisor."
        ),
    ] = None,
    everyone: Annotated[bool, typer.Option("--all", help="Every worker, one at a time.")] = False,
    name: Name = None,
    as_json: Json = False,
) -> None:
    """Drain and restart workers, and wait until they serve again."""
    from pdserve.cli import render
    from pdserve.service import remote
    from pdserve.store import Store

    if bool(workers) == everyone:
        raise UsageError("either name a worker or give --all\n  `pdserve status` lists them.")
    status = remote.client(Store.find(name)).restart(*workers or [])
    render.warn_of(status.harm)
    if as_json:
        print_json(status.model_dump(mode="json"))
    else:
        print(
            f"restarted {', '.join(workers or ['every worker'])}; {status.name} is {status.state}"
        )
