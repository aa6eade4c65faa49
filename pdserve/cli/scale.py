import functools
from typing import Annotated

import typer

from pdserve.cli.options import Decode, Direct, DryRun, Json, Name, NoWait, Prefill
from pdserve.errors import UsageError


def run(
    prefill: Prefill = None,
    decode: Decode = None,
    direct: Direct = None,
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="Its served name. Default: the only model.")
    ] = None,
    name: Name = None,
    dry_run: DryRun = False,
    no_wait: NoWait = False,
    as_json: Json = False,
) -> None:
    """Change how many workers a model has. A role that is left out stays as it is."""
    from pdserve.cli import changing
    from pdserve.service import remote
    from pdserve.supervisor.store import Store

    if (prefill, decode, direct) == (None, None, None):
        raise UsageError("give --prefill, --decode or --direct\n  Such as: --prefill 3 --decode 1")
    admin = remote.client(Store.find(name))
    ask = functools.partial(admin.scale, prefill=prefill, decode=decode, direct=direct, model=model)
    changing.carry_out(admin, ask, dry_run=dry_run, wait=not no_wait, as_json=as_json)
