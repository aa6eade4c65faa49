"""Bytes in, messages out, with no I/O.

llhttp reads the heads. A request's body is framed here, because httptools does not say where a
message ended, and drops the body of one that asks for an upgrade, as Java's client does.
"""

import re

import httptools

from pdserve.gateway.http.messages import Head, Headers

MAX_HEADERS = 128

_CHUNK_LINE = re.compile(rb"([0-9a-fA-F]{1,16})(;[\t\x20-\x7e]*)?")
_TRAILER = re.compile(rb"[\w!#$%&'*+.^`|~-]+:[\t\x20-\x7e]*")
_MAX_LINE = 1024
_TARGET = re.compile(rb"(?:https?://[\w.:\[\]-]+)?(/[!\"$->@-~]*)(?:\?([!\"$-~]*))?")
_ONCE = (b"host", b"authorization", b"content-length", b"transfer-encoding")


class MalformedError(Exception):
    """Nothing more can be read from the connection."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class _HeadReader:
    """llhttp's callbacks for one head."""

    def __init__(self) -> None:
        self.target = b""
        self.fields: list[tuple[bytes, bytes]] = []
        self.begun = self.complete = 0

    def on_message_begin(self) -> None:
        self.begun += 1

    def on_url(self, part: bytes) -> None:
        self.target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        self.fields.append((name.lower(), value.strip(b" \t")))

    def on_headers_complete(self) -> None:
        self.complete += 1


class RequestParser:
    """For each request call `head`, then `body`. Each gives None until enough has been fed."""

    def __init__(self, max_head: int, max_body: int) -> None:
        self._max_head, self._max_body = max_head, max_body
        self._buffer = bytearray()
        self._searched = 0
        self._length: int | None = 0  # None for a chunked body
        self._chunks = bytearray()
        self._chunk: int | None = None  # the size of the one that is due; 0 among the trailers
        self._trailers = 0

    @property
    def buffered(self) -> int:
        return len(self._buffer) + len(self._chunks)

    def feed(self, data: bytes) -> None:
        self._buffer += data

    def discard(self) -> None:
        self._buffer, self._chunks = bytearray(), bytearray()

    def head(self) -> Head | None:
        buffer = self._buffer
        if buffer.startswith((b"\r", b"\n")):
            buffer[:] = buffer.lstrip(b"\r\n")
        if buffer and not buffer[:1].isupper():
            raise MalformedError(400, "This is not HTTP. Is the client using https:// by mistake?")
        start = max(0, self._searched - 3)
        end = buffer.find(b"\r\n\r\n", start, self._max_head)
        if buffer.find(b"\n\n", start, self._max_head if end < 0 else end) >= 0:
            raise MalformedError(400, "Lines of an HTTP request must end in CRLF.")
        if end < 0:
            self._searched = len(buffer)
            if len(buffer) >= self._max_head:
                raise MalformedError(431, f"The headers exceed {self._max_head} bytes.")
            return None
        head = _read_head(self._take(end + 4))
        self._searched = 0
        self._length = _length_of(head)
        self._check_size(self._length or 0)
        return head

    def body(self) -> bytes | None:
        if self._length is None:
            return self._chunked_body()
        return self._take(self._length) if len(self._buffer) >= self._length else None

    def _take(self, count: int) -> bytes:
        with memoryview(self._buffer) as view:
            taken = bytes(view[:count])
        del self._buffer[:count]
        return taken

    def _check_size(self, size: int) -> None:
        if size > self._max_body:
            raise MalformedError(413, f"The body exceeds {self._max_body} bytes.")

    def _chunked_body(self) -> bytes | None:
        while True:
            if self._chunk:
                if len(self._buffer) < self._chunk + 2:
                    return None
                self._chunks += self._take(self._chunk)
                self._chunk = None
                if self._take(2) != b"\r\n":
                    raise MalformedError(400, "A chunk of the body is longer than it says.")
            elif (line := self._line()) is None:
                return None
            elif self._chunk is None:
                if not (size := _CHUNK_LINE.fullmatch(line)):
                    raise MalformedError(400, "A chunk of the body has no valid size.")
                self._chunk = int(size[1], 16)
                self._check_size(len(self._chunks) + self._chunk)
            elif line:
                self._trailers += 1
                if self._trailers > MAX_HEADERS or not _TRAILER.fullmatch(line):
                    raise MalformedError(400, "The body's trailers are not valid.")
            else:
                body, self._chunks = bytes(self._chunks), bytearray()
                self._chunk, self._trailers = None, 0
                return body

    def _line(self) -> bytes | None:
        end = self._buffer.find(b"\r\n", 0, _MAX_LINE)
        if end < 0 and len(self._buffer) >= _MAX_LINE:
            raise MalformedError(400, "A line of the body's framing is too long.")
        return None if end < 0 else self._take(end + 2)[:-2]


def _read_head(data: bytes) -> Head:
    reader = _HeadReader()
    parser = httptools.HttpRequestParser(reader)
    try:
        parser.feed_data(data)
    except httptools.HttpParserUpgrade:
        pass  # a server may ignore the wish
    except httptools.HttpParserError as error:
        raise MalformedError(400, f"The request is not valid HTTP: {error}.") from None
    version = parser.get_http_version()
    if (reader.begun, reader.complete) != (1, 1) or version not in ("1.0", "1.1"):
        raise MalformedError(400, "Only HTTP/1.0 and HTTP/1.1 are spoken here.")
    if len(reader.fields) > MAX_HEADERS:
        raise MalformedError(431, f"There are more than {MAX_HEADERS} headers.")
    if not (target := _TARGET.fullmatch(reader.target)):
        raise MalformedError(400, "The request's path is not valid.")
    headers: Headers = {}
    for name, value in reader.fields:
        if name in headers and name in _ONCE:
            raise MalformedError(400, f"The header {name.decode()} is given twice.")
        headers[name] = headers[name] + b", " + value if name in headers else value
    modern = version == "1.1"
    keep_alive = modern and b"close" not in headers.get(b"connection", b"").lower()
    method, query = parser.get_method().decode(), (target[2] or b"").decode()
    return Head(method, target[1].decode(), query, headers, keep_alive, modern)


def _length_of(head: Head) -> int | None:
    coding, length = head.headers.get(b"transfer-encoding"), head.headers.get(b"content-length")
    if coding is not None:
        if coding.lower() != b"chunked" or length is not None or not head.modern:
            raise MalformedError(400, "Send a Content-Length, or Transfer-Encoding: chunked alone.")
        return None
    if length is not None and not (length.isdigit() and len(length) < 20):
        raise MalformedError(400, "The Content-Length is not a number.")
    return int(length or 0)


class ResponseParser:
    """One response. `feed` is called for every streamed event, so it does little."""

    __slots__ = (
        "_feed",
        "_parser",
        "_parts",
        "complete",
        "headers",
        "on_body",
        "reusable",
        "status",
    )

    def __init__(self) -> None:
        self.status = 0  # until the head is whole
        self.headers: Headers = {}
        self.complete = self.reusable = False
        self._parts: list[bytes] = []
        self.on_body = self._parts.append
        self._parser = httptools.HttpResponseParser(self)
        self._feed = self._parser.feed_data

    @property
    def ends_at_close(self) -> bool:
        framed = b"content-length" in self.headers or b"transfer-encoding" in self.headers
        return bool(self.status) and not framed

    def feed(self, data: bytes) -> bytes:
        """Returns the part of the body that `data` holds."""
        try:
            self._feed(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            if not self.complete:
                raise MalformedError(502, f"its reply is not valid HTTP: {error}") from None
            self.reusable = False
        parts = self._parts
        if len(parts) == 1:
            return parts.pop()
        body = b"".join(parts)
        parts.clear()
        return body

    def close(self) -> None:
        """llhttp's parser and this one refer to each other."""
        del self._parser, self._feed

    def on_message_begin(self) -> None:
        if self.complete:
            raise MalformedError(502, "it sent a second reply")
        self.headers = {}

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:
            self.headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:
            self.status = status

    def on_message_complete(self) -> None:
        if self.status:
            self.complete, self.reusable = True, self._parser.should_keep_alive()
