"""Stands before every route: Host, Origin, the token, and the size of the body."""

import hmac
from collections.abc import Callable, Collection

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_BODY_BYTES = 1 << 20

_HOSTS = ("127.0.0.1", "localhost", "[::1]")


def by_socket(scope: Scope) -> bool:
    """Only the deployment's owner can open the Unix socket, so it needs no token."""
    return bool(scope["server"]) and scope["server"][1] is None


class Guard:
    def __init__(
        self,
        app: ASGIApp,
        token: str,
        public: Collection[str],
        uploads: Collection[str],
        admits: Callable[[str, str, str], bool],
    ) -> None:
        """`public` paths hold no data. `uploads` bound their bodies themselves.

        `admits(token, method, path)` says whether a lesser token is good for one request.
        """
        self._admits = admits
        self._app, self._token, self._public, self._uploads = app, token, public, uploads

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if refusal := None if by_socket(scope) else self._refusal(scope):
            await refusal(scope, receive, send)
        elif scope["path"] in self._uploads:
            await self._app(scope, receive, send)
        elif (body := await _bounded(receive)) is None:
            too_large = _refuse(413, f"the body is over the limit of {MAX_BODY_BYTES:,} bytes")
            await too_large(scope, receive, send)
        else:
            unread = [body]

            async def replay() -> Message:
                return unread.pop() if unread else await receive()

            await self._app(scope, replay, send)

    def _refusal(self, scope: Scope) -> JSONResponse | None:
        """Any port passes, so that an SSH tunnel works. Any other name may be DNS rebinding."""
        headers = Headers(scope=scope)
        host = headers.get("host", "").lower()
        name, colon, port = host.rpartition(":")
        if (name if colon and port.isdigit() else host) not in _HOSTS:
            return _refuse(403, "the Host header must name loopback: 127.0.0.1 or localhost")
        if headers.get("origin", f"http://{host}").lower() != f"http://{host}":
            return _refuse(403, "requests from a page of another origin are refused")
        if scope["path"] in self._public:
            return None
        scheme, _, given = headers.get("authorization", "").partition(" ")
        right = hmac.compare_digest(given.strip().encode("latin-1"), self._token.encode())
        right = right or self._admits(given.strip(), scope["method"], scope["path"])
        if scheme.lower() == "bearer" and right:
            return None
        refusal = _refuse(401, "send `Authorization: Bearer TOKEN`; `pdserve token` prints it")
        refusal.headers["WWW-Authenticate"] = "Bearer"
        return refusal


def _refuse(status: int, why: str) -> JSONResponse:
    return JSONResponse({"detail": why, "kind": "refused"}, status)


async def _bounded(receive: Receive) -> Message | None:
    """The whole body as one message, or None if it is too large."""
    body = bytearray()
    while (message := await receive())["type"] == "http.request":
        body += message.get("body", b"")
        if len(body) > MAX_BODY_BYTES:
            return None
        if not message.get("more_body"):
            return {"type": "http.request", "body": bytes(body)}
    return message
