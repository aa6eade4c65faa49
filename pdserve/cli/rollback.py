import functools
from typing import Annotated

import typer

from pdserve.cli.options import DryRun, Json, Name, NoWait


def run(
    number: Annotated[
        int | None,
        typer.Argument(metavar="[N]", help="From `history`. Default: undo the last change."),
    ] = None,
    name: Name = None,
    dry_run: DryRun = False,
    no_wait: NoWait = False,
    as_json: Json = False,
) -> None:
    """Go back to an earlier state, while it serves, and wait until that is proved."""
    from pdserve.cli import changing
    from pdserve.service import remote
    from pdserve.store import Store

    admin = remote.client(Store.find(name))
    ask = functools.partial(admin.rollback, number)
    changing.carry_out(admin, ask, dry_run=dry_run, wait=not no_wait, as_json=as_json)
