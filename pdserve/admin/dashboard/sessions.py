"""Signing in. A link carries a code that works once, and the page trades it for a session.

So the admin token never reaches a browser, and a link in its history is worthless. A session is
sent as a bearer token, as a cookie would go to every other port of the host too.
"""

import hashlib
import re
import secrets
import time
from collections.abc import Callable

CODE_SECONDS = 600
_KEPT = 64  # of each; the oldest make way

# All that the page does. Above all it cannot `apply`, which sets a worker's arguments.
_ALLOWED = re.compile(
    r"GET /admin/(status|traffic|events|logs/.+)|GET /ui/gpus|GET /v1/batches"
    r"|POST /admin/(restart|scale)|POST /ui/prompt|POST /v1/batches/[^/]+/cancel"
)


class Sessions:
    """They last until the supervisor ends."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._codes: dict[bytes, float] = {}  # both say when each was made
        self._sessions: dict[bytes, float] = {}

    def new_code(self) -> str:
        return self._issue(self._codes)

    def redeem(self, code: str) -> str | None:
        made = self._codes.pop(_digest(code), None)
        if made is None or self._clock() - made > CODE_SECONDS:
            return None
        return self._issue(self._sessions)

    def admits(self, session: str, method: str, path: str) -> bool:
        return _digest(session) in self._sessions and bool(_ALLOWED.fullmatch(f"{method} {path}"))

    def _issue(self, kept: dict[bytes, float]) -> str:
        secret = secrets.token_urlsafe(24)
        kept[_digest(secret)] = self._clock()
        if len(kept) > _KEPT:
            del kept[next(iter(kept))]
        return secret


def _digest(secret: str) -> bytes:
    """The time that a look-up takes then tells nothing of the secret."""
    return hashlib.sha256(secret.encode(errors="replace")).digest()
