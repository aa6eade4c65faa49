import contextlib

from pdserve.cli.options import Follow, Json, Name, print_json


def run(follow: Follow = False, name: Name = None, as_json: Json = False) -> None:
    """List each change of state, with its time and cause.

    With --follow, --json prints one object per line.
    """
    from pdserve.cli import render
    from pdserve.cli.follow import lines
    from pdserve.status.schema import Event
    from pdserve.store import Store

    store = Store.find(name)
    document = []
    for _, line in lines(store, {"events": store.events_file}, None, follow):
        with contextlib.suppress(ValueError):  # a line torn by a full disk
            event = Event.model_validate_json(line)
            if as_json and not follow:
                document.append(event.model_dump(mode="json"))
            else:
                print(line if as_json else render.event(event, dated=True), flush=follow)
    if as_json and not follow:
        print_json({"events": document})
