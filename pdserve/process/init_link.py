"""The supervisor's end of init. `child/init.py` is the other, and describes what they say."""

import asyncio
import contextlib
import json
import os
import socket
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn, Self

VARIABLE = "PDSERVE_INIT"

_FORMAT = 1
_BEAT = 1.5


class InitLink:
    def __init__(self, orders: str) -> None:
        given = json.loads(orders)
        if given["format"] != _FORMAT:
            raise ValueError(f"init speaks format {given['format']}, and this release {_FORMAT}")
        self.pid: int = given["pid"]
        self.stop: int = given["stop"]
        self.was_ready: bool = given["ready"]  # the user has been told so
        self.cause: str = given["cause"]  # how the last supervisor ended; empty for the first
        self.fds: dict[str, int] = given["fds"]  # what earlier ones gave it to keep
        self._channel = socket.socket(fileno=given["channel"])
        for fd in (given["channel"], *self.fds.values()):
            os.set_inheritable(fd, False)

    @classmethod
    def from_environment(cls) -> Self:
        return cls(os.environ.pop(VARIABLE))

    def keep(self, name: str, fd: int) -> None:
        socket.send_fds(self._channel, [json.dumps({"keep": name}).encode()], [fd])

    def say(self, **message: object) -> None:
        with contextlib.suppress(OSError):  # then it has died, and we are about to
            self._channel.send(json.dumps(message).encode())

    def detach(self, log: Path) -> None:
        """Lets go of the launcher's output, or whoever reads that would wait for us to end."""
        self.say(ready=str(log))
        try:
            fd = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        except OSError:
            fd = os.open(os.devnull, os.O_WRONLY)
        for stream in (1, 2):
            os.dup2(fd, stream)

    async def attend(self, on_stop: Callable[[int], object]) -> NoReturn:
        """Shows that the event loop turns, and hears of a signal to stop."""
        loop = asyncio.get_running_loop()

        def hear() -> None:
            if how := json.loads(self._channel.recv(1 << 16) or "{}").get("stop"):
                on_stop(how)

        loop.add_reader(self._channel, hear)
        try:
            while True:
                with contextlib.suppress(OSError):
                    self._channel.send(b'{"beat": true}', socket.MSG_DONTWAIT)
                await asyncio.sleep(_BEAT)
        finally:
            loop.remove_reader(self._channel)
