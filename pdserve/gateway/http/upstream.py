"""Requests to workers and the router, over connections that are kept for reuse.

It works by callbacks, so that an event goes from one socket to the other with no task woken.
"""

import asyncio
import errno
import functools
from collections.abc import Callable
from typing import Literal, cast
from urllib.parse import urlsplit

from pdserve.gateway.http import messages
from pdserve.gateway.http.messages import Headers
from pdserve.gateway.http.parsing import MalformedError, ResponseParser

_KEPT_SECONDS = 20  # well within what workers and routers allow an idle connection
_KEPT_CONNECTIONS = 128  # to each address
_MAX_COLLECTED = 16 << 20
_CONNECT_SECONDS = 30
_OUR_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL, errno.ENOBUFS, errno.ENOMEM)

Failure = Literal[
    "refused",  # the request was never sent
    "broken",  # it may have been read
    "short",  # of descriptors or ports, on this side
]


@functools.lru_cache(maxsize=256)
def address_of(url: str) -> tuple[str, int, str]:
    """The host, the port, and the two as a Host header has them."""
    parts = urlsplit(url)
    return parts.hostname or "", parts.port or 80, parts.netloc


class Fetch:
    """One request and its response.

    The body of a 200 goes to `on_data` as it comes, if that is given. Any other is collected in
    `body`. `on_end` is called once, never from within `send` and never after `abort`.
    """

    __slots__ = (
        *("_connecting", "_connection", "_on_end", "_parser"),
        *("body", "failure", "on_data", "open", "paused"),
    )

    def __init__(
        self, on_data: Callable[[bytes], None] | None, on_end: Callable[["Fetch"], None]
    ) -> None:
        self.on_data = on_data
        self.body = bytearray()
        self.failure: Failure | None = None
        self.open = True
        self.paused = False
        self._on_end: Callable[[Fetch], None] | None = on_end
        self._parser = ResponseParser()
        self._connection: _Connection | None = None
        self._connecting: asyncio.Task[None] | None = None

    @property
    def status(self) -> int:
        return self._parser.status

    @property
    def headers(self) -> Headers:
        return self._parser.headers

    def pause(self) -> None:
        if self._connection and not self.paused:
            self.paused = True
            self._connection.transport.pause_reading()

    def resume(self) -> None:
        if self._connection and self.paused:
            self.paused = False
            self._connection.transport.resume_reading()

    def abort(self) -> None:
        """Closing the connection is what makes an engine drop the work."""
        self._on_end = None
        if self._connecting:
            self._connecting.cancel()
        self._end("broken")

    def _start(self, connection: "_Connection", message: bytes) -> None:
        self._connection, self._connecting, connection.fetch = connection, None, self
        connection.transport.write(message)

    def _end(self, failure: Failure | None) -> None:
        if not self.open:
            return
        self.resume()
        connection, on_end = self._connection, self._on_end
        self.open, self.failure = False, failure
        self.on_data = self._on_end = self._connection = self._connecting = None
        if connection:
            connection.release(reusable=self._parser.reusable)
        self._parser.close()
        if on_end:
            on_end(self)


class _Connection(asyncio.Protocol):
    __slots__ = ("_idle", "expiry", "fetch", "transport")

    transport: asyncio.Transport

    def __init__(self, idle: dict["_Connection", None]) -> None:
        self.fetch: Fetch | None = None
        self.expiry: asyncio.TimerHandle | None = None
        self._idle = idle

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        fetch = self.fetch
        if fetch is None:
            self.transport.abort()
            return
        parser = fetch._parser
        try:
            body = parser.feed(data)
        except MalformedError:
            fetch._end("broken")
            return
        if body:
            if parser.status == 200 and (on_data := fetch.on_data):
                on_data(body)
            elif len(fetch.body) + len(body) > _MAX_COLLECTED:
                fetch._end("broken")
            else:
                fetch.body += body
        if parser.complete:
            fetch._end(None)

    def connection_lost(self, error: Exception | None) -> None:
        self._idle.pop(self, None)
        if fetch := self.fetch:
            fetch.paused = False
            fetch._end(None if fetch._parser.ends_at_close and not error else "broken")

    def release(self, *, reusable: bool) -> None:
        self.fetch = None
        transport = self.transport
        # An early answer can leave the rest of the request unsent.
        clean = reusable and not transport.is_closing() and not transport.get_write_buffer_size()
        if clean and len(self._idle) < _KEPT_CONNECTIONS:
            self._idle[self] = None
            self.expiry = asyncio.get_running_loop().call_later(_KEPT_SECONDS, transport.abort)
        else:
            transport.abort()


class UpstreamPool:
    def __init__(self) -> None:
        self._idle: dict[str, dict[_Connection, None]] = {}

    def send(
        self,
        fetch: Fetch,
        url: str,
        method: str,
        target: str,
        headers: Headers,
        body: bytes = b"",
    ) -> Fetch:
        message = messages.request(method, target, address_of(url)[2], headers, body)
        idle = self._idle.setdefault(url, {})
        while idle:
            connection, _ = idle.popitem()
            if connection.expiry:
                connection.expiry.cancel()
            if not connection.transport.is_closing():
                fetch._start(connection, message)
                return fetch
        fetch._connecting = asyncio.create_task(self._connect(fetch, url, message))
        return fetch

    async def ask(
        self, url: str, method: str, target: str, headers: Headers, body: bytes = b""
    ) -> Fetch:
        """A whole response, or its `failure`."""
        ended = asyncio.Event()
        fetch = self.send(Fetch(None, lambda _: ended.set()), url, method, target, headers, body)
        try:
            await ended.wait()
        finally:
            fetch.abort()
        return fetch

    def forget(self, url: str) -> None:
        """Close the idle connections to a process that may have gone."""
        idle = self._idle.get(url, {})
        while idle:
            idle.popitem()[0].transport.abort()

    async def _connect(self, fetch: Fetch, url: str, message: bytes) -> None:
        host, port, _ = address_of(url)
        connection = _Connection(self._idle[url])
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                await asyncio.get_running_loop().create_connection(lambda: connection, host, port)
        except OSError as error:
            fetch._end("short" if error.errno in _OUR_SHORTAGES else "refused")
            return
        if connection.transport.is_closing():
            fetch._end("refused")
        else:
            fetch._start(connection, message)
