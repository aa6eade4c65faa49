"""The roles that a worker can have, and what sets each apart."""

from enum import StrEnum
from typing import NamedTuple


class Role(StrEnum):
    PREFILL = "prefill"
    DECODE = "decode"
    DIRECT = "direct"


class RoleTraits(NamedTuple):
    help: str
    port_base: int
    peer: Role | None = None  # the role that it moves KV cache to or from, and cannot serve without
    bootstrap: bool = False  # it runs the server at which its peers find it


ROLES = {
    Role.PREFILL: RoleTraits("Prefill workers.", 30000, peer=Role.DECODE, bootstrap=True),
    Role.DECODE: RoleTraits("Decode workers.", 31000, peer=Role.PREFILL),
    Role.DIRECT: RoleTraits("Undivided workers.", 32000),
}
SIDES = tuple(role for role in Role if ROLES[role].peer)  # of a split


def listed(conjunction: str, prefix: str = "") -> str:
    """For a message: `prefill, decode or direct`."""
    *first, last = (prefix + role for role in Role)
    return f"{', '.join(first)} {conjunction} {last}"
