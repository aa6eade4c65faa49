"""Checks, picks and reserves TCP ports."""

import contextlib
import errno
import random
import socket

import psutil

# Above Mooncake's 15000-17000 and below the kernel's ephemeral range, which starts at 32768.
_POOL = range(20000, 29000)


def _bind_error(host: str, port: int) -> OSError | None:
    try:
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((host, port))
    except OSError as error:
        return error
    return None


def is_free(host: str, port: int) -> bool:
    return _bind_error(host, port) is None


def _holder(port: int) -> str:
    with contextlib.suppress(psutil.Error):
        for connection in psutil.net_connections("tcp"):
            listens = connection.status == psutil.CONN_LISTEN and connection.pid
            if listens and connection.laddr[1:] == (port,):
                return f" by pid {connection.pid} ({psutil.Process(connection.pid).name()})"
    return ""


class PortBook:
    """The ports of one deployment.

    A worker binds its port a minute or more after we check it. To keep two deployments from
    choosing the same one meanwhile, each port is also held as an abstract Unix socket, which the
    kernel releases however this process ends.
    """

    def __init__(self, *, reserve: bool = True, scatter: bool = False) -> None:
        self._reserve = reserve
        self._held: dict[int, socket.socket | None] = {}
        self._next = random.SystemRandom().randrange(len(_POOL)) if scatter else 0

    def claim(self, host: str, port: int) -> str | None:
        """Take a given port. Returns why that is not possible, if it is not."""
        if port in self._held:
            return "is already taken by this deployment"
        if not self.hold(port):
            return "belongs to another pdserve deployment (see `pdserve status`)"
        if error := _bind_error(host, port):
            if error.errno == errno.EADDRINUSE:
                return f"is in use{_holder(port)}"
            return f"cannot be bound on {host}: {error.strerror}"
        return None

    def exclude(self, port: int) -> None:
        """Never pick this one."""
        self._held.setdefault(port, None)

    def pick(self, *, prefer: int | None = None, length: int = 1) -> int:
        """The first of `length` free ports in a row. It comes round again only after all others."""
        if prefer and self._take(range(prefer, prefer + length)):
            return prefer
        for _ in _POOL:
            first = _POOL[self._next % len(_POOL)]
            self._next += 1
            if self._take(range(first, first + length)):
                return first
        raise OSError(f"no free port from {_POOL[0]} to {_POOL[-1]}")

    def _take(self, ports: range) -> bool:
        if any(port in self._held or _bind_error("0.0.0.0", port) for port in ports):
            return False
        if all(map(self.hold, ports)):
            return True
        for port in ports:
            self.release(port)
        return False

    def hold(self, port: int) -> bool:
        """Reserves it, whether or not it is bound."""
        marker = socket.socket(socket.AF_UNIX) if self._reserve else None
        self._held[port] = marker
        try:
            if marker:
                marker.bind(f"\0pdserve-port-{port}")
        except OSError:
            self.release(port)
            return False
        return True

    def release(self, port: int) -> None:
        if marker := self._held.pop(port, None):
            marker.close()

    def close(self) -> None:
        for port in list(self._held):
            self.release(port)
