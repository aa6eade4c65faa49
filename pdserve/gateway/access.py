"""Who may send requests: API keys, those that only the router knows, and web pages' origins."""

import hmac

from pdserve.gateway.dialects import Refusal
from pdserve.gateway.http.messages import Headers
from pdserve.gateway.upstreams import Upstreams
from pdserve.status.gateway import Document, Team, digest
from pdserve.topology.teams import DEFAULT, OWN

PROBE = b"x-pdserve-probe"
ANYONE = Team(name="")

_OWN, _DEFAULT = Team(name=OWN), Team(name=DEFAULT)
_REMEMBERED = 4096
_ASKING = {b"content-type": b"application/json"}


def wrong_key() -> Refusal:
    message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
    return Refusal(401, message, "invalid_api_key")


def authorization(headers: Headers) -> bytes:
    """Anthropic's clients send the key in a header of their own."""
    scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
    key = key.strip() if scheme.lower() == b"bearer" else headers.get(b"x-api-key", b"")
    return b"Bearer " + key if key else b""


class KnownKeys:
    """Keys are looked up by digest, so the time that it takes says nothing about them."""

    def __init__(self, document: Document) -> None:
        self.document = document
        self._teams = {each: team for team in document.teams for each in team.digests}
        if document.api_key:
            self._teams[digest(document.api_key.encode())] = _DEFAULT
        if document.own_digest:
            self._teams[document.own_digest] = _OWN

    def team(self, headers: Headers) -> Team:
        if is_probe(self.document, headers):
            return _OWN
        return self._teams.get(digest(authorization(headers).removeprefix(b"Bearer ")), ANYONE)


def verdict(document: Document, team: Team) -> bool | None:
    """None if only the router can tell, since `router.args` may give it keys of its own."""
    if team is not ANYONE or document.teams:
        return team is not ANYONE
    return None if _router_judges(document) else not document.api_key


def _router_judges(document: Document) -> bool:
    return bool(document.router and document.router.dispatches)


def for_router(document: Document, team: Team, headers: Headers) -> bytes:
    """The router has a key that never changes, and sees none of those that are known here."""
    if team is ANYONE and (not document.router_key or _router_judges(document)):
        return authorization(headers)
    key = document.router_key or document.api_key
    return b"Bearer " + key.encode() if key else b""


def is_batch(headers: Headers) -> bool:
    return headers.get(b"x-pdserve-priority") == b"batch"


def is_probe(document: Document, headers: Headers) -> bool:
    """Whether it is the supervisor's proof of this gateway, and so no client's request."""
    key, given = document.probe_key, headers.get(PROBE)
    return bool(key and given and hmac.compare_digest(given, key.encode()))


class RouterKeys:
    """A retry goes round the router, so a key is put to it before any worker is used."""

    def __init__(self, upstreams: Upstreams) -> None:
        self._upstreams = upstreams
        self._accepted: set[bytes] = set()
        self._judge: object = None

    def accepted(self, headers: Headers) -> bool:
        router = self._upstreams.directory.document.router
        if router and router.up and self._judge != (router.url, router.life):
            self._judge = (router.url, router.life)
            self._accepted.clear()
        return authorization(headers) in self._accepted

    async def ask(self, headers: Headers) -> bool | None:
        """None if the router gave no answer. Both routers check the key before the body."""
        router, given = self._upstreams.directory.document.router, authorization(headers)
        if not (router and router.up):
            return None
        asking = _ASKING | ({b"authorization": given} if given else {})
        reply = await self._upstreams.pool.ask(router.url, "POST", "/v1/completions", asking, b"{}")
        if reply.failure or reply.status >= 500:
            return None
        if reply.status in (401, 403):
            return False
        if len(self._accepted) >= _REMEMBERED:
            self._accepted.clear()
        self._accepted.add(given)
        return True


def cross_origin(document: Document, headers: Headers) -> Headers:
    origin = headers.get(b"origin")
    if origin is None:
        return {}
    anyone = "*" in document.origins
    if not anyone and origin.decode("latin-1") not in document.origins:
        return {b"vary": b"origin"}
    allowed = {
        b"vary": b"origin",
        b"access-control-allow-origin": b"*" if anyone else origin,
        b"access-control-expose-headers": b"x-request-id, retry-after",
    }
    if b"access-control-request-method" in headers:
        allowed[b"access-control-allow-methods"] = b"GET, POST, DELETE"
        asked = headers.get(b"access-control-request-headers", b"")
        allowed[b"access-control-allow-headers"] = asked
    return allowed
