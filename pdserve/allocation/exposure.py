"""Where clients connect, and whether it is safe to let them."""

import socket

from pdserve.errors import UsageError
from pdserve.host import keyring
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


def _is_loopback(bound: str) -> bool:
    return bound.startswith("127.") or bound == "::1"


def _is_open(topology: Topology, bound: str) -> bool:
    return not (topology.key_sources or _is_loopback(bound))


def refusal(topology: Topology, bound: str, keys: keyring.Keyring) -> str | None:
    key = keys.get(f"${topology.api_key_variable}")
    if topology.api_key_variable and not (key and fits_a_header(key)):
        # The name is not quoted, since a key in capitals would pass for one.
        what = "has a character that cannot be sent in a header" if key else "is not set"
        return (
            f"router.api_key: the variable that it names {what}\n"
            "  Write its name there, never the key, and export it before `pdserve up` or `apply`."
        )
    if _is_open(topology, bound) and not topology.allow_unauthenticated:
        return (
            f"router.host: anyone who can reach {topology.router_host} could use the model\n"
            "  Set `gateway.keys`, `router.api_key: $PDSERVE_API_KEY`, or "
            "`router.allow_unauthenticated: true`."
        )
    return keyring.problem(topology, keys)


def warnings(topology: Topology, bound: str) -> list[str]:
    anyone = f"anyone who can reach {topology.router_host} can"
    if _is_open(topology, bound):
        return [f"{anyone} use the model"] if topology.allow_unauthenticated else []
    if not (topology.teams or _is_loopback(bound)):
        return [
            f"{anyone} read /get_server_info, /get_model_info, /engine_metrics and /loads, which "
            "show paths and launch arguments: `router.api_key` leaves them open, and "
            "`gateway.keys` does not"
        ]
    served = {model.model_name for model in topology.models}
    return [
        f"gateway.keys: {team.name} lists the model {name}, which is not served"
        for team in topology.teams
        for name in team.models
        if name not in served
    ]
