"""A server's address, as `--url` takes it."""

import re
import urllib.parse
from typing import NamedTuple

_ROUTES = ("/chat/completions", "/completions")


class ServerUrl(NamedTuple):
    parts: urllib.parse.SplitResult  # its path has neither the route nor a last slash
    host: str  # in ASCII
    port: int | None
    route: str | None  # of the API, if the address ended with one


def parse(text: str) -> ServerUrl:
    """People give the root, OpenAI's `base_url`, a route, or only a host. Raises `ValueError`."""
    text = text.strip()
    parts = urllib.parse.urlsplit(text if "://" in text else f"http://{text}")
    host = (parts.hostname or "").encode("idna").decode()
    if parts.scheme not in ("http", "https") or not re.fullmatch(r"[!-~]+", host):
        raise ValueError("not an HTTP server's address")
    path = parts.path.rstrip("/")
    route = next(filter(path.endswith, _ROUTES), None)
    return ServerUrl(parts._replace(path=path.removesuffix(route or "")), host, parts.port, route)
