"""Latency objectives, as `--slo` takes them."""

import re

from pdserve.errors import UsageError

METRICS = ("ttft", "tpot", "e2e")

_TERM = re.compile(
    r"(?P<metric>[a-z0-9_]+?)(?:_ms)?\s*(?:<=|[=:<])\s*(?P<number>\d{1,12}(?:\.\d*)?|\.\d+)"
    r"\s*(?P<unit>ms|s)?(?:\s*[,;]\s*|\s+|$)",
    re.ASCII,
)
_FIX = "Write it as ttft=500,tpot=50: ttft, tpot or e2e, in milliseconds or with a unit (e2e=20s)."


def parse(text: str) -> dict[str, float]:
    """`ttft=2s,tpot=50` as milliseconds by metric. Empty text sets no objective."""
    limits: dict[str, float] = {}
    rest = text.strip().lower()
    while rest:
        if not (term := _TERM.match(rest)):
            raise UsageError(f"--slo: cannot read {rest[:40]!r}\n  {_FIX}")
        metric = term["metric"]
        if metric not in METRICS:
            raise UsageError(f"--slo: unknown metric {metric[:40]!r}\n  {_FIX}")
        if metric in limits:
            raise UsageError(f"--slo: {metric} is given twice\n  Keep one.")
        limits[metric] = float(term["number"]) * (1000 if term["unit"] == "s" else 1)
        if not limits[metric]:
            raise UsageError(f"--slo: {metric} must be above 0\n  Leave it out to set no limit.")
        rest = rest[term.end() :]
    return limits
