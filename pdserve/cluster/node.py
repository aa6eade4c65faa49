"""Ray's side of `forming.py`, which runs it as a child: `start ARGS...` or `count ADDRESS`."""

import sys
import time
from typing import NoReturn

from pdserve.cluster.connection import connected
from pdserve.errors import PdserveError

MARK = "pdserve-index-"  # a resource, by which the leader tells who has joined


def _start() -> None:
    from ray._private.node import Node
    from ray.scripts.scripts import main

    # With no dashboard, all that this server does is report usage, and it asks the clouds'
    # metadata addresses where it runs even when reporting is off. There is no setting for it.
    Node.start_api_server = lambda *_args, **_kwargs: None
    Node.start_ray_client_server = lambda *_: None  # one more open port, which nothing uses
    main()


def _count(address: str) -> NoReturn:
    stdout, last = sys.stdout, None
    with connected(address):
        import ray

        while True:
            names = (name for node in ray.nodes() if node["Alive"] for name in node["Resources"])
            now = sorted(name.removeprefix(MARK) for name in names if name.startswith(MARK))
            if now != last:
                print("joined", *(last := now), file=stdout, flush=True)
            time.sleep(0.2)


if __name__ == "__main__":
    try:
        _start() if sys.argv[1] == "start" else _count(sys.argv[2])
    except PdserveError as error:
        sys.exit(str(error))
