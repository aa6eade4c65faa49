import contextlib

from pdserve.cli.options import Json, Name, print_json
from pdserve.errors import NotRunningError


def run(name: Name = None, as_json: Json = False) -> None:
    """List each state that was proved, for `rollback`."""
    from pdserve import history
    from pdserve.admin.client import AdminClient
    from pdserve.cli import render
    from pdserve.store import Store

    store, entries = Store.find(name), None
    with contextlib.suppress(NotRunningError):  # a full disk may lack the latest
        entries = AdminClient(store.name).history()
    if entries is None:
        entries = [entry.shown() for entry in history.read(store)]
    if as_json:
        print_json({"entries": [entry.model_dump(mode="json") for entry in entries]})
    else:
        print(render.history(entries))
