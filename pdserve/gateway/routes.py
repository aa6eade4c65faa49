"""What is served at each path. Nothing else is: a path is matched as it was spelt, against a list,
and an id cannot hold a dot, a slash or an escape. So no spelling reaches a management route.
"""

import re
from dataclasses import dataclass
from typing import Literal

from pdserve.gateway import dialects

_ID = r"[A-Za-z0-9_-]{1,200}"


@dataclass(frozen=True)
class Route:
    kind: Literal["model", "router", "models", "health", "readiness"]
    methods: tuple[str, ...]
    keyed: bool


_READ = ("GET", "HEAD")
_TO_MODEL = Route("model", ("POST",), keyed=True)
_OTHERS = {
    "/health|/liveness": Route("health", _READ, keyed=False),
    "/readiness|/ready|/health_generate": Route("readiness", _READ, keyed=False),
    "/v1/models(/.+)?": Route("models", _READ, keyed=False),
    "/get_model_info|/get_server_info|/engine_metrics|/loads": Route("router", _READ, keyed=False),
    ("/rerank|/v1/(interactions|systemone|audio/transcriptions)"): Route(
        "router", ("POST",), keyed=True
    ),
    (
        f"/v1/responses/{_ID}(/cancel|/input_items)?|/v1/conversations(/{_ID}(/items(/{_ID})?)?)?"
    ): Route("router", ("GET", "POST", "DELETE"), keyed=True),
}
_PATTERNS = [(re.compile(pattern), route) for pattern, route in _OTHERS.items()]


def find(path: str) -> Route | None:
    if path in dialects.ROUTES:
        return _TO_MODEL
    return next((route for pattern, route in _PATTERNS if pattern.fullmatch(path)), None)
