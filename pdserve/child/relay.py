"""Gives a local TCP server a second port: `python relay.py HOST PORT TO`.

A worker's keeper runs it, so it lasts as long as that worker. Standard library only.
"""

import contextlib
import socket
import sys
import threading


def _copy(source: socket.socket, target: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            target.sendall(data)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)


def _join(near: socket.socket, address: tuple[str, int]) -> None:
    with near, contextlib.suppress(OSError), socket.create_connection(address) as far:
        back = threading.Thread(target=_copy, args=(far, near))
        back.start()
        _copy(near, far)
        back.join()


def main() -> None:
    host, port, to = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    with socket.create_server((host, port)) as server:
        while True:
            threading.Thread(target=_join, args=(server.accept()[0], (host, to))).start()


if __name__ == "__main__":
    main()
