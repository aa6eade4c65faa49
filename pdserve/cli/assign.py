import functools
import os
from typing import Annotated, Any

import typer

from pdserve.cli.options import Decode, DryRun, Json, Name, NoWait, Prefill, print_json
from pdserve.errors import UsageError


def run(
    model: Annotated[
        str | None,
        typer.Argument(metavar="[MODEL]", help="A served name, a hub id or a folder. None lists."),
    ] = None,
    direct: Annotated[
        int | None,
        typer.Option(
            "--direct", "--nodes", min=0, metavar="N", help="Undivided workers. 0 unloads it."
        ),
    ] = None,
    prefill: Prefill = None,
    decode: Decode = None,
    tp: Annotated[int | None, typer.Option(min=1, metavar="N", help="GPUs per worker.")] = None,
    served: Annotated[
        str | None, typer.Option("--as", metavar="NAME", help="The served name, if not MODEL.")
    ] = None,
    name: Name = None,
    dry_run: DryRun = False,
    no_wait: NoWait = False,
    as_json: Json = False,
) -> None:
    """Load, reshape or unload a model while the others serve, or list the assignments.

    The counts give its whole shape. With none, it gets one undivided worker.
    """
    from pdserve.cli import changing, render
    from pdserve.service import remote
    from pdserve.supervisor.store import Store

    counts = {"prefill": prefill, "decode": decode, "direct": direct}
    given = {role: count for role, count in counts.items() if count is not None}
    if model is None and (given or tp or served):
        raise UsageError("name a model\n  Such as: pdserve assign Qwen/Qwen3-8B --direct 2")
    admin = remote.client(Store.find(name))
    if model is None:
        listed = admin.assignments()
        if as_json:
            print_json({"assignments": [each.model_dump(mode="json") for each in listed]})
        else:
            print(render.assignments(listed))
        return
    item: dict[str, Any] = {"model_name": served or model}
    for role, count in (given or {"direct": 1}).items():
        item[role] = {"count": count} | ({"tp": tp} if tp else {})
    if served or model not in (each.name for each in admin.status().models):
        # The supervisor's working folder is not ours.
        if os.path.exists(model):  # noqa: PTH110 - Path.exists can raise
            item["source"] = os.path.abspath(model)  # noqa: PTH100 - a link's name is the model's
        elif served:
            item["source"] = model
    ask = functools.partial(admin.assign, [item])
    changing.carry_out(admin, ask, dry_run=dry_run, wait=not no_wait, as_json=as_json)
