import os
import sys
from typing import Annotated

import typer

from pdserve.cli.options import Json, Name, print_json


def run(
    name: Name = None,
    no_open: Annotated[bool, typer.Option("--no-open", help="Only print the link.")] = False,
    as_json: Json = False,
) -> None:
    """Open a deployment's dashboard, signed in."""
    from pdserve.cli.watch import MonitorClient
    from pdserve.service import remote
    from pdserve.store import Store

    store = Store.find(name)
    remote.client(store)
    client = MonitorClient(store.name)
    url, seconds = client.link()
    if as_json:
        print_json({"url": url, "expires_in": seconds})
        return
    print(url, flush=True)
    print(f"The link signs in once, within {seconds // 60} minutes.", file=sys.stderr)
    print(f"From another machine, first run there:\n  {_tunnel(url)}", file=sys.stderr)
    # With no screen, Python would start a text browser, which cannot run the page.
    if not no_open and any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER"))):
        import webbrowser

        webbrowser.open(client.link()[0])  # a link of its own, so the printed one stays good


def _tunnel(url: str) -> str:
    import contextlib
    import getpass
    import shlex
    import socket
    import urllib.parse

    place, login = urllib.parse.urlsplit(url), socket.gethostname()
    with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
        login = f"{getpass.getuser()}@{login}"
    return shlex.join(["ssh", "-N", "-L", f"{place.port}:{place.netloc}", login])
