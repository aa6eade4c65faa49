"""What the user's own `router.args` ask for, where the gateway has to know."""

import itertools
from collections.abc import Sequence

from pdserve.topology import reserved

# These say nothing about where a request goes, or whether it may.
_OF_THE_PROCESS = ("--log-", "--json-log", "--prometheus-", "--worker-startup-", "--shutdown-")
_OF_A_POLICY = (
    *("--policy", "--prefill-policy", "--decode-policy", "--power-of-two-"),
    *("--cache-threshold", "--balance-", "--max-tree-size", "--eviction-interval"),
)
_ORIGINS, _BODY = "--cors-allowed-origins", "--max-payload-size"
_LEFT_TO_THE_GATEWAY = (_ORIGINS, _BODY, "--disable-retries")


def shape_traffic(args: Sequence[str]) -> bool:
    """Whether requests must pass the router. A flag that we do not know is taken to need it."""
    flags = (word.partition("=")[0] for word in args if word.startswith("--"))
    return any(not f.startswith(_OF_THE_PROCESS) and f not in _LEFT_TO_THE_GATEWAY for f in flags)


def choose_policy(args: Sequence[str]) -> bool:
    """Or tune the router's own default, which then has to stay."""
    return any(word.startswith(_OF_A_POLICY) for word in args)


def origins(args: Sequence[str]) -> tuple[str, ...]:
    """Of the web pages that may call the API."""
    words = [part for word in args for part in (word.split("=", 1) if word[:2] == "--" else [word])]
    if _ORIGINS not in words:
        return ("*",)
    after = words[words.index(_ORIGINS) + 1 :]
    return tuple(itertools.takewhile(lambda word: not word.startswith("--"), after)) or ("*",)


def largest_body(args: Sequence[str]) -> int | None:
    value = reserved.value_of(args, _BODY) or ""
    return int(value) if value.isdecimal() else None
