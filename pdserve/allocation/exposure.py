"""Where clients connect, and whether it is safe to let them."""

import socket

from pdserve.errors import UsageError
from pdserve.host.http import fits_a_header
from pdserve.topology.model import LOOPBACK, Topology


def address(host: str) -> str:
    """The routers bind addresses, not names."""
    if host == "localhost":
        return LOOPBACK
    try:
        return host if ":" in host else socket.gethostbyname(host)
    except OSError as error:
        raise UsageError(
            f"router.host: cannot resolve {host}: {error}\n  Use an address."
        ) from None


def _is_open(topology: Topology, bound: str) -> bool:
    return not (topology.api_key_variable or bound.startswith("127.") or bound == "::1")


def refusal(topology: Topology, bound: str, key: str | None) -> str | None:
    if topology.api_key_variable and not (key and fits_a_header(key)):
        # The name is not quoted, since a key in capitals would pass for one.
        what = "has a character that cannot be sent in a header" if key else "is not set"
        return (
            f"router.api_key: the variable that it names {what}\n"
            "  Write its name there, never the key, and export the key in it before `pdserve up`."
        )
    if _is_open(topology, bound) and not topology.allow_unauthenticated:
        return (
            f"router.host: anyone who can reach {topology.router_host} could use the model\n"
            "  Set `router.api_key: $PDSERVE_API_KEY`, or `router.allow_unauthenticated: true`."
        )
    return None


def warnings(topology: Topology, bound: str) -> list[str]:
    allowed = _is_open(topology, bound) and topology.allow_unauthenticated
    return [f"anyone who can reach {topology.router_host} can use the model"] if allowed else []
