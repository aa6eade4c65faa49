import functools
from typing import Annotated, Any

import typer

from pdserve.cli.options import DryRun, Json, Name, NoWait
from pdserve.cli.role_flags import role_flags
from pdserve.errors import UsageError
from pdserve.topology import roles


@role_flags(before="model")
def run(
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="Its served name. Default: the only model.")
    ] = None,
    name: Name = None,
    dry_run: DryRun = False,
    no_wait: NoWait = False,
    as_json: Json = False,
    **counts: Any,
) -> None:
    """Change how many workers a model has. A role that is left out stays as it is."""
    from pdserve.cli import changing
    from pdserve.service import remote
    from pdserve.store import Store

    if all(count is None for count in counts.values()):
        raise UsageError(f"give {roles.listed('or', '--')}\n  Such as: --prefill 3 --decode 1")
    admin = remote.client(Store.find(name))
    ask = functools.partial(admin.scale, model=model, **counts)
    changing.carry_out(admin, ask, dry_run=dry_run, wait=not no_wait, as_json=as_json)
