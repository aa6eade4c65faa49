"""An HTTP client that never retries, and costs little beside what it measures. It times events."""

import asyncio
import time
import urllib.parse
from typing import NamedTuple

import httptools
import msgspec


class Answer(NamedTuple):
    """What two replies to one request must agree on."""

    text: str
    finish: tuple[str, ...]
    usage: tuple[int, int] | None
    ids: int


def encode(path, body):
    data = msgspec.json.encode(body)
    head = b"POST %b HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n"
    return (head + b"Content-Length: %d\r\n\r\n%b") % (path.encode(), len(data), data)


def completion(prompt, count, *, stream, chat=False):
    body = {"model": "m", "max_tokens": count, "temperature": 0, "stream": stream}
    if stream:
        body["stream_options"] = {"include_usage": True}
    if chat:
        messages = [{"role": "user", "content": prompt}]
        return encode("/v1/chat/completions", body | {"messages": messages})
    return encode("/v1/completions", body | {"prompt": prompt})


class Reply:
    def __init__(self):
        self.sent = self.last = time.monotonic()
        self.first = None
        self.pause = 0.0  # the longest wait for anything, the first event included
        self.reads = 0
        self.status = None
        self.streamed = False
        self.id = ""
        self.parts = []
        self.trouble = None  # "hung", or what the connection did

    def answer(self, *, whole=True):
        """Raises ValueError, with the cause, unless it is a reply without an error."""
        body = b"".join(self.parts)
        if self.trouble or self.status != 200:
            raise ValueError(self.trouble or f"status {self.status}: {body[:200]}")
        documents = [body]
        if self.streamed:
            events = body.split(b"\n\n")[:-1]
            documents = [event[6:] for event in events if event.startswith(b"data: ")]
            if documents[-1:] == [b"[DONE]"]:
                documents.pop()
            elif whole:
                raise ValueError(f"cut short: {body[-200:]}")
        text, finish, usage, ids = [], [], None, set()
        for document in map(msgspec.json.decode, documents):
            if "choices" not in document:
                raise ValueError(f"error event: {document}")
            ids.add(document["id"])
            if used := document.get("usage"):
                usage = used["prompt_tokens"], used["completion_tokens"]
            for choice in document["choices"]:
                message = choice.get("delta") or choice.get("message") or {}
                text.append(choice.get("text") or message.get("content") or "")
                if reason := choice.get("finish_reason"):
                    finish.append(reason)
        return Answer("".join(text), tuple(finish), usage, len(ids))


class _Connection(asyncio.Protocol):
    def __init__(self):
        self._parser = httptools.HttpResponseParser(self)
        self.transport = self._reply = self._ended = self._timer = None
        self._reusable = False

    async def ask(self, request, reply, patience):
        """Returns whether it can take another."""
        self._reply, self._ended, self._reusable = reply, asyncio.Future(), False
        self.transport.write(request)
        self._watch(patience)
        try:
            await self._ended
        finally:
            self._timer.cancel()
            if not self._reusable:
                self.transport.abort()
        return self._reusable

    def _watch(self, patience):
        left = self._reply.last + patience - time.monotonic()
        self._timer = asyncio.get_running_loop().call_later(max(left, 0.01), self._watch, patience)
        if left <= 0:
            self._end("hung")

    def _end(self, trouble):
        if self._ended and not self._ended.done():
            self._reply.trouble = trouble
            self._ended.set_result(None)

    def connection_made(self, transport):
        self.transport = transport

    def connection_lost(self, _error):
        self._end("connection closed")

    def data_received(self, data):
        self._reply.reads += 1
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError as error:
            self._end(f"not HTTP: {error}")

    def on_header(self, name, value):
        if name.lower() == b"content-type":
            self._reply.streamed = b"event-stream" in value
        elif name.lower() == b"x-request-id":
            self._reply.id = value.decode()

    def on_headers_complete(self):
        self._reply.status = self._parser.get_status_code()

    def on_body(self, data):
        reply = self._reply
        reply.parts.append(data)
        if data.startswith(b": ") and data.find(b"\n\n") == len(data) - 2:
            return  # a heartbeat is no progress
        now = time.monotonic()
        reply.pause = max(reply.pause, now - reply.last)
        reply.first, reply.last = reply.first or now, now

    def on_message_complete(self):
        self._reusable = self._parser.should_keep_alive()
        self._end(None)


class Client:
    """A request has hung once nothing of its reply has come for `patience` seconds."""

    def __init__(self, url, patience=20):
        self._address = urllib.parse.urlsplit(url)
        self._patience = patience
        self._idle = []

    async def ask(self, request, reply=None):
        """Pass a `reply` to look at it while it arrives."""
        reply = reply or Reply()
        try:
            connection = await self._connection()
        except OSError as error:
            reply.trouble = "hung" if isinstance(error, TimeoutError) else type(error).__name__
            return reply
        if await connection.ask(request, reply, self._patience):
            self._idle.append(connection)
        return reply

    async def _connection(self):
        while self._idle:
            if not (connection := self._idle.pop()).transport.is_closing():
                return connection
        connect = asyncio.get_running_loop().create_connection
        async with asyncio.timeout(self._patience):
            return (await connect(_Connection, self._address.hostname, self._address.port))[1]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for connection in self._idle:
            connection.transport.abort()
