"""Clients' connections: one request at a time on each, within limits of size, number and time."""

import asyncio
import math
import time
from collections.abc import Callable
from typing import Protocol, cast

from pdserve.gateway.http import messages
from pdserve.gateway.http.messages import Head, Headers
from pdserve.gateway.http.parsing import MalformedError, RequestParser
from pdserve.gateway.http.upstream import Fetch
from pdserve.status.gateway import Limits

_MIN_RATE = 8192  # bytes a second, at which a body must arrive on average
_WRITE_BUFFER = 16 << 10  # past this, a stream's upstream is no longer read
_SMALL_BODY = 64 << 10  # a few large bodies cannot shut these out
_LINGER = 5.0  # for a client to finish sending what was refused, and so read the refusal
_LAST_CALL = 1.0  # for an idle connection to send a request that is on its way, at a stop
_HEARTBEAT = 15.0


class Application(Protocol):
    def screen(self, client: "Client", head: Head) -> None:
        """May answer at once, so that the body is not read."""

    def serve(self, client: "Client", head: Head, body: bytes) -> None:
        """Must come to `respond`, `finish` or `abort`, unless the client leaves first."""

    def reject(self, client: "Client", head: Head | None, status: int, message: str) -> None:
        """Must answer at once."""


class HttpServer:
    def __init__(self, handler: Application, descriptors: int) -> None:
        self.handler = handler
        self.limits = Limits()
        self.clients: set[Client] = set()
        self.waiting: dict[Client, None] = {}  # those with no request, the longest waiting first
        self.body_bytes = 0
        self.stopping = False
        self._descriptors = descriptors
        self._sweeping: asyncio.TimerHandle | None = None

    @property
    def capacity(self) -> int:
        """A stream takes two descriptors."""
        return min(self.limits.connections, self._descriptors // 2)

    def connect(self) -> "Client":
        return Client(self)

    def admit(self, client: "Client") -> bool:
        """When full, a connection that is doing nothing makes room."""
        if len(self.clients) >= self.capacity and self.waiting:
            next(iter(self.waiting)).abort()
        self.clients.add(client)
        if not self._sweeping:
            self._sweep()
        return len(self.clients) <= self.capacity

    async def stop(self) -> None:
        """Returns when every open request has been answered."""
        self.stopping = True
        for client in self.waiting:
            client.last_call()
        while True:
            await asyncio.sleep(0.05)
            if not self.clients:
                return

    def _sweep(self) -> None:
        """One timer for all connections, so that a streamed event touches none."""
        now = time.monotonic()
        for client in list(self.clients):
            client.tick(now)
        period = min(1.0, self.limits.slow / 4)
        loop = asyncio.get_running_loop()
        self._sweeping = loop.call_later(period, self._sweep) if self.clients else None


class Client(asyncio.Protocol):
    __slots__ = (
        *("_chunked", "_closing", "_counted", "_deadline", "_head", "_heartbeat", "_keep_alive"),
        *("_parser", "_quiet_since", "_server", "_serving", "_sources", "_transport", "_unsent"),
        "on_leave",
    )

    _transport: asyncio.Transport

    def __init__(self, server: HttpServer) -> None:
        self.on_leave: Callable[[], object] | None = None  # for the request being served
        self._server = server
        self._parser = RequestParser(server.limits.head, server.limits.body)
        self._head: Head | None = None
        self._serving = self._closing = self._chunked = False
        self._keep_alive = True
        self._counted = 0  # its share of the server's `body_bytes`
        self._deadline = math.inf
        self._unsent = 0  # when last seen, if the client is behind with reading
        self._sources: set[Fetch] = set()
        self._heartbeat = b""
        self._quiet_since = 0.0

    # Answering.

    def respond(self, status: int, headers: Headers, body: bytes) -> None:
        if status not in (204, 304):
            headers = headers | {b"content-length": b"%d" % len(body)}
        bare = self._head is not None and self._head.method == "HEAD"
        self._send(self._head_of(status, headers) + (b"" if bare else body))
        self._next()

    def start(self, status: int, headers: Headers, heartbeat: bytes = b"") -> None:
        """`heartbeat` is written whenever nothing else has been for long."""
        self._chunked = self._head is not None and self._head.modern
        self._heartbeat, self._quiet_since = heartbeat, 0.0
        framing = {b"transfer-encoding": b"chunked"} if self._chunked else {}
        self._send(self._head_of(status, headers | framing))

    def write(self, data: bytes) -> None:
        """`data` is not empty."""
        self._quiet_since = 0.0
        transport = self._transport
        if not transport.is_closing():
            transport.write(b"%x\r\n%b\r\n" % (len(data), data) if self._chunked else data)

    def finish(self) -> None:
        if self._chunked:
            self._send(messages.LAST_CHUNK)
        self._next()

    def abort(self) -> None:
        self._leave()
        self._transport.abort()

    def add_source(self, fetch: Fetch) -> None:
        """It is read only as fast as the client reads."""
        self._sources.add(fetch)
        if self._unsent:
            fetch.pause()

    def remove_source(self, fetch: Fetch) -> None:
        self._sources.discard(fetch)

    def _send(self, data: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(data)

    def _head_of(self, status: int, headers: Headers) -> bytes:
        whole = self._serving and self._head is not None and self._head.keep_alive
        if not whole or self._server.stopping or not self._keep_alive:
            self._keep_alive = False
            headers = headers | {b"connection": b"close"}
        return messages.response_head(status, headers)

    def _next(self) -> None:
        unread = not self._serving
        self._head, self._serving, self._heartbeat, self.on_leave = None, False, b"", None
        self._count(0)
        if self not in self._server.clients:
            return
        if self._keep_alive:
            self._wait(self._server.limits.idle)
            if self._parser.buffered:
                asyncio.get_running_loop().call_soon(self._read)
            return
        self._closing = True
        self._parser.discard()
        if unread:  # closing now would reset the connection, and the answer could be lost
            self._wait(_LINGER)
            if self._transport.can_write_eof() and not self._transport.is_closing():
                self._transport.write_eof()
        else:
            self._deadline = time.monotonic() + self._server.limits.slow
            self._transport.close()

    # Reading.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(_WRITE_BUFFER)
        if self._server.admit(self):
            self._wait(self._server.limits.slow)
        else:
            self._reject(503, f"All {self._server.capacity} connections are in use.")

    def data_received(self, data: bytes) -> None:
        if self._closing or not self._keep_alive:
            return
        limits = self._server.limits
        if self._serving or self._unsent:
            # Reading on is what shows that a client has left, so an excess is dropped instead.
            if self._parser.buffered + len(data) > limits.head and self._serving:
                self._keep_alive = False
                self._parser.discard()
                return
            if self._parser.buffered > limits.head and not self._head:
                self.abort()
                return
        elif self._head:
            earned = self._deadline + len(data) / _MIN_RATE
            self._deadline = min(earned, time.monotonic() + limits.slow)
        elif not self._parser.buffered and data.strip():
            self._deadline = time.monotonic() + limits.slow
        self._parser.feed(data)
        self._read()

    def _read(self) -> None:
        server = self._server
        if self._serving or self._closing or self._unsent or self not in server.clients:
            return
        try:
            head = self._head or self._read_head()
            if head is None:
                return
            body = self._parser.body()
        except MalformedError as error:
            self._reject(error.status, str(error))
            return
        self._count(self._parser.buffered if body is None else len(body))
        if server.body_bytes > server.limits.bodies and self._counted > _SMALL_BODY:
            self._reject(503, "The gateway holds as many large requests as it can.")
        elif body is not None:
            server.waiting.pop(self, None)
            self._serving, self._deadline = True, math.inf
            server.handler.serve(self, head, body)

    def _read_head(self) -> Head | None:
        head = self._head = self._parser.head()
        if head is None:
            return None
        self._deadline = time.monotonic() + self._server.limits.slow
        self._server.waiting.pop(self, None)
        self._server.waiting[self] = None  # to the back of the line
        self._server.handler.screen(self, head)
        if self._head and head.modern and b"expect" in head.headers:
            self._send(messages.CONTINUE)
        return self._head

    def _reject(self, status: int, message: str) -> None:
        self._server.handler.reject(self, self._head, status, message)

    def _count(self, size: int) -> None:
        self._server.body_bytes += size - self._counted
        self._counted = size

    # Waiting and leaving.

    def _wait(self, seconds: float) -> None:
        self._deadline = time.monotonic() + seconds
        if not self._unsent:
            self._server.waiting[self] = None
        if self._server.stopping:
            self.last_call()

    def last_call(self) -> None:
        if not self._head and not self._unsent:
            self._deadline = min(self._deadline, time.monotonic() + _LAST_CALL)

    def pause_writing(self) -> None:
        self._unsent = self._transport.get_write_buffer_size() or 1
        self._deadline = time.monotonic() + self._server.limits.slow
        self._server.waiting.pop(self, None)
        for fetch in self._sources:
            fetch.pause()

    def resume_writing(self) -> None:
        self._unsent = 0
        for fetch in self._sources:
            fetch.resume()
        if self._serving:
            self._deadline = math.inf
        elif not self._closing and self in self._server.clients:
            self._wait(self._server.limits.idle)
            asyncio.get_running_loop().call_soon(self._read)

    def tick(self, now: float) -> None:
        if self._unsent:
            before, self._unsent = self._unsent, self._transport.get_write_buffer_size() or 1
            if self._unsent < before:
                self._deadline = now + self._server.limits.slow
        elif self._heartbeat:
            self._quiet_since = self._quiet_since or now
            if now - self._quiet_since >= _HEARTBEAT:
                self.write(self._heartbeat)
        if now < self._deadline:
            return
        if (self._head or self._parser.buffered) and not (self._unsent or self._closing):
            self._reject(408, "The request was sent too slowly.")
        else:
            self.abort()

    def connection_lost(self, error: Exception | None) -> None:
        self._leave()

    def _leave(self) -> None:
        self._server.clients.discard(self)
        self._server.waiting.pop(self, None)
        self._count(0)
        self._parser.discard()
        on_leave, self.on_leave = self.on_leave, None
        if on_leave:
            on_leave()
