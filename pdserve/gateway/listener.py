"""Accepts on the public socket, which the supervisor holds and other gateways may share."""

import asyncio
import socket
import ssl
from collections.abc import Callable
from pathlib import Path

from pdserve.status.gateway import TlsFiles

_BACKLOG = 16384
_HANDSHAKE_SECONDS = 10


class Listener:
    def __init__(self, public: socket.socket, connect: Callable[[], asyncio.Protocol]) -> None:
        self._public = public
        self._connect = connect
        self._server: asyncio.Server | None = None
        self._version: object = None
        self._closed = False

    async def listen(self, tls: TlsFiles | None) -> str | None:
        """Starts, or takes up a changed certificate. After an error, all stays as it was."""
        try:
            version = tls and (tls, _modified(tls))
            if self._closed or (self._server and version == self._version):
                return None
            context = _context(tls) if tls else None
        except OSError as error:
            return f"cannot load the certificate and key of gateway.tls: {error}"
        old, self._version = self._server, version
        self._server = await asyncio.get_running_loop().create_server(
            self._connect,
            sock=self._public.dup(),
            backlog=_BACKLOG,
            ssl=context,
            ssl_handshake_timeout=_HANDSHAKE_SECONDS if context else None,
        )
        if old:
            old.close()
        return None

    def close(self) -> None:
        """The socket goes on listening, for the next gateway."""
        self._closed = True
        self._public.close()
        if self._server:
            self._server.close()


def _modified(tls: TlsFiles) -> list[int]:
    return [Path(name).stat().st_mtime_ns for name in (tls.cert, tls.key)]


def _context(tls: TlsFiles) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_alpn_protocols(["http/1.1"])
    context.load_cert_chain(tls.cert, tls.key, password="")  # or OpenSSL asks the terminal
    return context
