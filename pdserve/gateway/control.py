"""The gateway's end of the control socket."""

import asyncio
import contextlib
import logging
import os
import socket
from collections import deque
from collections.abc import Awaitable, Callable
from pathlib import Path

from pdserve.sockets import socket_address
from pdserve.status import gateway as wire

_log = logging.getLogger(__name__)

_MAX_UNSENT = 64 << 20
_KEPT_EVENTS = 256


class Control:
    """It hears one supervisor, the latest to connect."""

    def __init__(self) -> None:
        self._writer: asyncio.StreamWriter | None = None
        self._untold: deque[wire.Poison] = deque(maxlen=_KEPT_EVENTS)

    async def listen(
        self,
        path: Path,
        on_message: Callable[[wire.ToGateway], Awaitable[None]],
        on_presence: Callable[[bool], None],
    ) -> None:
        async def hear(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            if self._writer:
                self._writer.transport.abort()
            self._writer = writer
            on_presence(True)
            while self._untold:
                writer.write(wire.encode(self._untold.popleft()))
            try:
                # Python 3.11 logs a traceback for a handler that is cancelled, as this is at exit.
                with contextlib.suppress(ConnectionError, asyncio.CancelledError):
                    async for line in reader:
                        if self._writer is writer and (message := _read(line)):
                            await on_message(message)
            finally:
                writer.close()
                if self._writer is writer:
                    self._writer = None
                    on_presence(False)

        self._server = await asyncio.start_unix_server(hear, sock=_bind(path), limit=wire.MAX_LINE)

    def send(self, message: wire.FromGateway) -> None:
        writer = self._writer
        if writer and writer.transport.get_write_buffer_size() > _MAX_UNSENT:
            writer.transport.abort()
        if writer and not writer.is_closing():
            writer.write(wire.encode(message))
        elif isinstance(message, wire.Poison):
            self._untold.append(message)


def _read(line: bytes) -> wire.ToGateway | None:
    try:
        return wire.decode_to_gateway(line)
    except ValueError as error:
        _log.warning("skipped a line from the supervisor: %s", error)
        return None


def _bind(path: Path) -> socket.socket:
    """The path is taken over from any gateway before, which keeps the connection that it has."""
    listening = socket.socket(socket.AF_UNIX)
    os.fchmod(listening.fileno(), 0o600)
    path.unlink(missing_ok=True)
    with socket_address(path) as address:
        listening.bind(address)
    return listening
