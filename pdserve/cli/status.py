from pdserve.cli.options import Json, Name, print_json


def run(name: Name = None, as_json: Json = False) -> None:
    """Show a deployment's workers and KV paths."""
    from pdserve.cli import render
    from pdserve.service import remote
    from pdserve.supervisor.store import Store

    status = remote.status(Store.find(name))
    if as_json:
        print_json(status.model_dump(mode="json"))
    else:
        print(render.status(status))
