"""The values of a topology's keys for inference, by their sources.

Only `up` and `apply` read a source, each as its caller. A running supervisor is handed the values.
"""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path

from pdserve.errors import UsageError
from pdserve.topology.model import Topology
from pdserve.topology.teams import FILE

Keyring = Mapping[str, str]

_LARGEST_FILE = 16 << 10
_SHORTEST = 8


def read(topology: Topology) -> dict[str, str]:
    """A variable that is not set is left out."""
    found = {source: _value(source, name) for name, source in topology.key_sources.items()}
    return {source: value for source, value in found.items() if value}


def readable(sources: Mapping[str, str]) -> set[str]:
    """Every key that can be had here, for those who must keep them out of a text."""
    found = set()
    for name, source in sources.items():
        with contextlib.suppress(UsageError):
            found |= set(keys_in(_value(source, name)))
    return found


def keys_in(value: str) -> list[str]:
    """A team may have several, one to a line, so that the old and the new can overlap."""
    return [line.strip() for line in value.splitlines() if line.strip()]


def problem(topology: Topology, keyring: Keyring) -> str | None:
    """Of `gateway.keys`."""
    owners = {keyring.get(f"${topology.api_key_variable}"): "router.api_key"}
    for team in topology.teams:
        subject, keys = f"gateway.keys: {team.name}", keys_in(keyring.get(team.key, ""))
        if not keys:
            what = "file gave no key" if team.key.startswith(FILE) else "variable is not set"
            return (
                f"{subject}: its {what}\n"
                "  Put a key in it, then run `pdserve up` or `pdserve apply` on the host."
            )
        for key in keys:
            if len(key) < _SHORTEST or not (key.isascii() and key.isprintable()) or " " in key:
                return (
                    f"{subject}: a key needs {_SHORTEST} or more visible ASCII characters\n"
                    "  `openssl rand -hex 24` makes one. Write one to a line, and nothing else."
                )
            if owners.setdefault(key, team.name) != team.name:
                return f"{subject}: it has the same key as {owners[key]}\n  Give each its own."
    return None


def _value(source: str, name: str) -> str:
    if not source.startswith(FILE):
        return os.environ.get(source[1:], "")
    path = Path(source.removeprefix(FILE))
    try:
        if path.stat().st_size <= _LARGEST_FILE and path.is_file():
            return path.read_text(encoding="utf-8-sig")
        why = f"it is not a plain file of at most {_LARGEST_FILE >> 10} KiB"
    except OSError as error:
        why = str(error.strerror)
    except UnicodeError:
        why = "it is not UTF-8"
    raise UsageError(
        f"gateway.keys: {name}: cannot read its file: {why}\n"
        "  Name a text file that holds the key. A relative path starts at the topology file."
    )
