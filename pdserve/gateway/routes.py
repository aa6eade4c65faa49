"""What is served at each path. Nothing else is: a path is matched as it was spelt, against a list,
and an id cannot hold a dot, a slash or an escape. So no spelling reaches a management route.
"""

import re
from dataclasses import dataclass
from typing import Literal

from pdserve.gateway import dialects

_ID = r"[A-Za-z0-9_-]{1,200}"


@dataclass(frozen=True)
class PublicRoute:
    kind: Literal["model", "router", "models", "health", "readiness", "arrivals"]
    methods: tuple[str, ...]
    keyed: bool  # by `router.api_key`. With `gateway.keys`, all are but those of health.

    @property
    def of_health(self) -> bool:
        return self.kind in ("health", "readiness")


_READ = ("GET", "HEAD")
_TO_MODEL = PublicRoute("model", ("POST",), keyed=True)
_OTHERS = {
    "/health|/liveness": PublicRoute("health", _READ, keyed=False),
    "/readiness|/ready|/health_generate": PublicRoute("readiness", _READ, keyed=False),
    "/arrivals": PublicRoute("arrivals", _READ, keyed=True),
    "/v1/models(/.+)?": PublicRoute("models", _READ, keyed=False),
    "/get_model_info|/get_server_info|/engine_metrics|/loads": PublicRoute(
        "router", _READ, keyed=False
    ),
    ("/rerank|/v1/(interactions|systemone|audio/transcriptions)"): PublicRoute(
        "router", ("POST",), keyed=True
    ),
    (
        f"/v1/responses/{_ID}(/cancel|/input_items)?|/v1/conversations(/{_ID}(/items(/{_ID})?)?)?"
    ): PublicRoute("router", ("GET", "POST", "DELETE"), keyed=True),
}
_PATTERNS = [(re.compile(pattern), route) for pattern, route in _OTHERS.items()]


def find(path: str) -> PublicRoute | None:
    if path in dialects.ROUTES:
        return _TO_MODEL
    return next((route for pattern, route in _PATTERNS if pattern.fullmatch(path)), None)
