"""Heads of requests and responses, and their bytes."""

from collections.abc import Iterable
from dataclasses import dataclass
from http import HTTPStatus

Headers = dict[bytes, bytes]  # names in lower case; the values of a repeated name are joined

LAST_CHUNK = b"0\r\n\r\n"
CONTINUE = b"HTTP/1.1 100 Continue\r\n\r\n"

_REASONS = {status.value: status.phrase.encode() for status in HTTPStatus}
# They describe one connection or one framing, so each side writes its own.
_OF_ONE_HOP = frozenset(
    b"connection keep-alive proxy-connection proxy-authorization te trailer transfer-encoding "
    b"upgrade http2-settings content-length host expect accept-encoding".split()
)


@dataclass(frozen=True, slots=True)
class Head:
    method: str
    path: str  # as it was spelt: nothing is decoded or normalised
    query: str
    headers: Headers
    keep_alive: bool
    modern: bool  # HTTP/1.1, not 1.0

    @property
    def has_body(self) -> bool:
        length = self.headers.get(b"content-length", b"")
        return bool(length.strip(b"0")) or b"transfer-encoding" in self.headers

    @property
    def target(self) -> str:
        return f"{self.path}?{self.query}" if self.query else self.path


def end_to_end(headers: Headers) -> Headers:
    named = {word.strip() for word in headers.get(b"connection", b"").lower().split(b",")}
    return {k: v for k, v in headers.items() if k not in _OF_ONE_HOP and k not in named}


def request(method: str, target: str, host: str, headers: Headers, body: bytes) -> bytes:
    """Always written anew, with its true length, so no client's framing reaches an upstream."""
    start = f"{method} {target} HTTP/1.1\r\nhost: {host}\r\ncontent-length: {len(body)}\r\n"
    return b"".join([start.encode(), *_lines(headers), b"\r\n", body])


def response_head(status: int, headers: Headers) -> bytes:
    start = b"HTTP/1.1 %d %b\r\n" % (status, _REASONS.get(status, b""))
    return b"".join([start, *_lines(headers), b"\r\n"])


def _lines(headers: Headers) -> Iterable[bytes]:
    return [b"%b: %b\r\n" % pair for pair in headers.items()]
