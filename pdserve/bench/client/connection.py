"""HTTP/1.1 connections that stamp each read, and leave the reading of it for later."""

import asyncio
import os
import socket
import ssl
from time import monotonic
from typing import Any, cast

import httptools

from pdserve.bench.client.endpoint import Endpoint
from pdserve.bench.client.record import Failure
from pdserve.bench.client.reply import StreamedReply

# A read that ends with an event and its HTTP chunk cannot end a reply, so it can wait for others.
_MID_STREAM = b"}\n\n\r\n"
_PARSED_AT = 64  # a stamp and its bytes are two. So many take 50 µs, which no other stream notices.
_OPENED_AT_ONCE = 100  # within the smallest usual listen queue

Over = asyncio.Future[None]


class Connection(asyncio.Protocol):
    def __init__(self) -> None:
        self.open = self.used = self.heard = False
        self._reads: list[Any] = []  # each after its stamp
        self._log: list[Any] = []  # the same, once HTTP's framing is off
        self.on_body = self._log.append  # llhttp calls it with no Python frame between
        self._parser = httptools.HttpResponseParser(self)
        self._reply = StreamedReply()
        self._over: Over | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport, self.open = cast(asyncio.Transport, transport), True

    def send(self, request: bytes, reply: StreamedReply, over: Over) -> Over:
        self._reply, self._over, self.heard = reply, over, False
        self.transport.write(request)
        return over

    def data_received(self, data: bytes) -> None:
        reads = self._reads
        reads.append(monotonic())
        reads.append(data)
        if data[-5:] != _MID_STREAM or len(reads) > _PARSED_AT:
            self._parse()

    def _parse(self) -> None:
        reads, self._reads = iter(self._reads), []
        log, feed = self._log, self._parser.feed_data
        try:
            for stamp in reads:
                log.append(stamp)
                feed(next(reads))
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self.abort(Failure.MALFORMED, f"the reply is not HTTP: {error}")
        if len(log) > _PARSED_AT:
            self._reply.digest(log)
            log.clear()

    def on_message_begin(self) -> None:
        self.heard = True
        if not self._over:  # such as the 408 with which some servers end an idle connection
            self.close()

    def on_headers_complete(self) -> None:
        if self._over and (status := self._parser.get_status_code()) >= 200:
            self._reply.status = status

    def on_message_complete(self) -> None:
        if self._reply.status:  # else it was an interim reply
            self.used = True
            self._end(None)
            if not self._parser.should_keep_alive():
                self.close()

    def connection_lost(self, error: Exception | None) -> None:
        self.abort(Failure.CUT_SHORT, "the connection closed before the reply was complete")

    def abort(self, failure: Failure, message: str) -> None:
        self._parse()
        self._end((failure, message))
        self.close()

    def close(self) -> None:
        if self.open:
            self.open = False
            self.transport.abort()

    def _end(self, trouble: tuple[Failure, str] | None) -> None:
        over, self._over = self._over, None
        if over and not over.done():
            self._reply.digest(self._log)
            self._reply.end(trouble)
            over.set_result(None)
        self._log.clear()


class ConnectionPool:
    """Keeps connections alive, and opens another whenever all are busy."""

    def __init__(self, endpoint: Endpoint, timeout: float) -> None:
        self.resent = 0
        self._endpoint, self._timeout = endpoint, timeout
        self._address = endpoint.host
        self._tls = endpoint.tls_context()
        self._idle: list[Connection] = []
        self._busy: dict[Connection, float] = {}  # with its deadline, the earliest first
        self._loop = asyncio.get_running_loop()
        self._sweeping: asyncio.TimerHandle | None = None

    async def _connect(self) -> Connection:
        endpoint = self._endpoint
        async with asyncio.timeout(min(self._timeout, 30)):
            transport, connection = await self._loop.create_connection(
                Connection,
                self._address,
                endpoint.port,
                ssl=self._tls,
                server_hostname=endpoint.host if self._tls else None,
            )
        if peer := transport.get_extra_info("peername"):
            self._address = peer[0]  # the name is looked up once
        return connection

    async def fill(self, count: int) -> None:
        """Opens connections before the clock starts. A failure is left for a request to meet."""
        for done in range(0, count, _OPENED_AT_ONCE):
            batch = (self._connect() for _ in range(min(_OPENED_AT_ONCE, count - done)))
            opened = await asyncio.gather(*batch, return_exceptions=True)
            self._idle += [each for each in opened if isinstance(each, Connection)]
            if len(self._idle) < done + len(opened):
                break

    async def ask(self, request: bytes, *, fresh: bool = False) -> StreamedReply:
        reply = StreamedReply()
        while self._idle and not self._idle[-1].open:
            self._idle.pop()
        try:
            connection = self._idle.pop() if self._idle and not fresh else await self._connect()
        except OSError as error:
            reply.fail(Failure.CONNECT, _why(error))
            return reply
        if not connection.open:
            reply.fail(Failure.CONNECT, "the server closed the connection at once")
            return reply
        self._busy[connection] = monotonic() + self._timeout
        self._sweeping = self._sweeping or self._loop.call_later(self._timeout, self._sweep)
        try:
            await connection.send(request, reply, self._loop.create_future())
        except asyncio.CancelledError:
            connection.close()
            raise
        finally:
            del self._busy[connection]
        if connection.open:
            self._idle.append(connection)
        elif reply.error == Failure.CUT_SHORT and connection.used and not connection.heard:
            # The server closed an idle connection as it was taken up. The clock keeps running.
            self.resent += 1
            return await self.ask(request, fresh=True)
        return reply

    def _sweep(self) -> None:
        """One timer serves every request, as a timer costs more than reading a token does."""
        self._sweeping = None
        for connection, deadline in self._busy.items():
            if (left := deadline - monotonic()) > 0:
                self._sweeping = self._loop.call_later(left, self._sweep)
                break
            connection.abort(Failure.TIMEOUT, f"not finished after {self._timeout:g} s")

    def close(self) -> None:
        if self._sweeping:
            self._sweeping.cancel()
        for connection in self._idle:
            connection.close()


def _why(error: OSError) -> str:
    """In the C library's words, which libuv's are not."""
    if error.errno and not isinstance(error, ssl.SSLError | socket.gaierror):
        return os.strerror(error.errno)
    return error.strerror or str(error) or "timed out"
