"""Reads SGLang's /v1/loads, which has an entry for each scheduler of a worker."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from pdserve.topology.roles import Role

PATH = "/v1/loads"


class SchedulerLoad(NamedTuple):
    beat: float  # changes when it reports anew
    only_prefills: bool
    work: float
    running: int
    queued: int
    sending: int
    receiving: int
    capacity: int
    kv_use: float
    prefill_seconds: float


def parse(reply: Any) -> list[SchedulerLoad]:
    """A reply of another shape raises one of `http.FAILURES`."""
    return [_scheduler(dict(entry)) for entry in reply["loads"]]


def _scheduler(entry: Mapping[str, Any]) -> SchedulerLoad:
    queues, transfers = (dict(entry.get(key) or {}) for key in ("queues", "disaggregation"))
    # Not `num_waiting_reqs`, which counts requests that only wait for their KV to arrive.
    queued = queues.get("waiting", 0) + queues.get("retracted", 0)
    decoded = (entry.get("decode_moments") or [0])[0]
    return SchedulerLoad(
        beat=float(entry["timestamp"]),
        only_prefills=transfers.get("mode") == Role.PREFILL,
        work=entry.get("total_prefill_uncached_tokens", 0) + decoded,
        running=int(entry.get("num_running_reqs", 0)),
        queued=int(queued + transfers.get("decode_prealloc_queue_reqs", 0)),
        sending=int(transfers.get("prefill_inflight_queue_reqs", 0)),
        receiving=int(transfers.get("decode_transfer_queue_reqs", 0)),
        capacity=int(entry.get("max_running_requests", 0)),
        kv_use=float(entry.get("token_usage") or 0),
        prefill_seconds=(entry.get("total_prefill_busy_us") or 0) / 1e6,
    )
