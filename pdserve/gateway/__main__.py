"""`python -P -m pdserve.gateway CONTROL_SOCKET`, with the listening socket as standard input."""

import gc
import logging
import os
import resource
import socket
import sys
from pathlib import Path

import uvloop

from pdserve.gateway.process import GatewayProcess

_SPARE_DESCRIPTORS = 64


def _public_socket() -> socket.socket | None:
    try:
        public = socket.socket(fileno=os.dup(0))
    except OSError:
        return None
    # libuv refuses to close descriptor 0, and a gateway that stops must let go of the socket.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    return public if public.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN) else None


def main() -> None:
    if len(sys.argv) != 2 or (public := _public_socket()) is None:
        sys.exit("The gateway is started by `pdserve up`, which hands it a listening socket.")
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    gc.freeze()
    gc.set_threshold(5000)  # thousands of open streams make each full collection a pause
    uvloop.run(GatewayProcess(public, most - _SPARE_DESCRIPTORS).run(Path(sys.argv[1])))


if __name__ == "__main__":
    main()
