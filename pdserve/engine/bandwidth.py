"""How fast a pair moves its KV cache, by the prefill's own clock. Pure."""

import re
from collections import defaultdict

from pdserve.status.load import Transfer

# What the slowest common link of each kind carries, in GB/s. CUDA IPC may cross PCIe.
_EXPECTED = {"nvlink": 20.0, "rdma": 10.0, "shm": 2.0}
_AT_LEAST = 1.0
_FAR_BELOW = 0.1
# A smaller or shorter transfer tells of latency and of the scheduler's polling, not of bandwidth.
_TELLING_BYTES = 32 << 20
_TELLING_SECONDS = 0.1
_SERIES = re.compile(
    r"^sglang:kv_transfer_(total_mb_count|total_mb_sum|latency_ms_sum)(\{.*\}) (\S+)$", re.M
)


def between(before: str, after: str) -> Transfer | None:
    """From two pages of a prefill's /metrics. None unless just one request was sent in between."""
    ranks: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for sign, page in ((-1, before), (1, after)):
        for name, labels, value in _SERIES.findall(page):
            ranks[labels][name] += sign * float(value)
    moved = [rank for rank in ranks.values() if rank["total_mb_count"]]
    if not moved or any(r["total_mb_count"] != 1 or r["latency_ms_sum"] <= 0 for r in moved):
        return None
    slowest = max(moved, key=lambda rank: rank["latency_ms_sum"])
    return Transfer(round(slowest["total_mb_sum"] * 2**20), slowest["latency_ms_sum"] / 1000)


def shortfall(transfer: Transfer | None, transport: str) -> str | None:
    """A warning, if it is far below what its transport should carry."""
    if not transfer or transfer.size < _TELLING_BYTES or transfer.seconds < _TELLING_SECONDS:
        return None
    expected = _EXPECTED.get(transport, _AT_LEAST)
    if transfer.gb_per_second >= _FAR_BELOW * expected:
        return None
    link = transport if transport in _EXPECTED else "any transport"
    return (
        f"its KV cache moves at {transfer.gb_per_second:.2g} GB/s, where {link} should carry "
        f"{expected:g} or more. Unequal TP and a small `--page-size` cut it into tiny pieces."
    )
