"""Whether a layout sustained a rate, and if not, which side gave way. Pure."""

from collections.abc import Mapping

import numpy as np

from pdserve.bench.tally import Records, good, latencies
from pdserve.bench.tuning.search import Side, TuningTrial
from pdserve.planner.layout import Layout
from pdserve.status.load import Load

SUSTAINED = 0.95
_MOSTLY = 0.8
_FULL = 0.9  # of the KV cache


def lost(records: Records, slo: Mapping[str, float], planned: int) -> bool:
    """So many have missed that the rest cannot make up for them."""
    return int((~good(records, slo)).sum()) > round((1 - SUSTAINED) * planned, 6)


def queue_grows(records: Records, slo: Mapping[str, float]) -> bool:
    """A short trial under a loose limit can end before an overload shows as misses."""
    ok = records[records["error"] == 0]
    if len(ok) < 20:
        return False
    _, early, _, late = np.array_split(ok, 4)
    growth = np.median(late["ttft_ms"]) - np.median(early["ttft_ms"])
    between = 1000 * (np.median(late["start_s"]) - np.median(early["start_s"]))
    noise = min(slo.get("ttft", 2000), 2000) / 4
    return bool(growth > max(noise, (1 - SUSTAINED) * between))


def waiting_for(role: str, load: Load) -> int:
    """Those who wait for a full decode do so at the gateway. Its own requests stand for them."""
    taken = load.running + load.receiving
    full = role == "decode" and (0 < load.capacity <= taken or load.kv_use > _FULL)
    return load.queued + full * taken


def judge(
    layout: Layout,
    rate: float,
    records: Records,
    slo: Mapping[str, float],
    planned: int,
    queued: Mapping[str, int],
) -> TuningTrial:
    """`queued` is the requests seen waiting at each role, summed over the trial."""
    met = good(records, slo)
    growing = queue_grows(records, slo)
    passed = len(records) >= planned and not lost(records, slo, planned) and not growing
    limit = None
    if layout.split and not layout.direct.workers and not passed and not records["error"].any():
        limit = _side(records[~met], slo, queued)
    return TuningTrial(layout, rate, passed, float(met.mean()) if len(met) else 0, limit)


def _side(missed: Records, slo: Mapping[str, float], queued: Mapping[str, int]) -> Side | None:
    measured = latencies(missed)

    def mostly(metric: str) -> bool:
        return int((measured[metric] > slo.get(metric, np.inf)).sum()) > _MOSTLY * len(missed)

    if mostly("tpot"):
        return "decode"
    # A full decode delays first tokens too, so the queues have to say who it was.
    prefill, decode = queued.get("prefill", 0), queued.get("decode", 0)
    if mostly("ttft") and max(prefill, decode) > _MOSTLY * (prefill + decode):
        return "prefill" if prefill > decode else "decode"
    return None
