"""When workers should change sides. Pure.

A move needs two things for a whole window: one side is starved, and the other would still have
slack without the workers that it gives up. Under overload the two sides starve by turns, so to
undo the last move takes much more slack.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from pdserve.status.gateway import UnmetDemand
from pdserve.status.load import Load
from pdserve.topology.model import Rebalance, Role

_QUEUE = 1.0  # requests waiting for each prefill, at which prefill is starved
_FULL = 0.9  # of the KV cache or the batch, at which decode is
_SLACK = 0.8  # the most that a side may be left loaded by giving up workers
_SLACK_TO_UNDO = 0.5
_STEADY = 0.8  # the share of a window's samples that must agree


@dataclass(frozen=True)
class LoadSample:
    at: float
    prefills: int
    decodes: int
    prefill_queue: float  # requests for each worker
    prefill_busy: float  # seconds of work so far, of all together
    decode_use: float  # 0 to 1


@dataclass(frozen=True)
class Strain:
    starved: Role | None
    prefill_busy: float  # the share of its time; a long step that ends can take it past 1
    decode_use: float
    facts: str


@dataclass(frozen=True)
class Shift:
    to: Role
    count: int
    reason: str


def sample(
    at: float, prefills: Sequence[Load], decodes: Sequence[Load], demand: UnmetDemand | None = None
) -> LoadSample:
    """`demand` is the gateway's. A decode is also full when it is as slow as the SLO allows."""
    demand = demand or UnmetDemand()
    waiting = demand.for_prefill / len(prefills)
    held_back = 1.0 if demand.for_decode else demand.decode_use
    backlog = max(demand.prefilling, sum(load.queued for load in prefills))
    return LoadSample(
        at,
        len(prefills),
        len(decodes),
        # After a move, the backlog stays with the old workers, and is no reason for another.
        statistics.median_low(load.queued for load in prefills) + waiting,
        sum(load.prefill_seconds for load in prefills),
        max(held_back, _decode_use(decodes, backlog)),
    )


def _decode_use(decodes: Sequence[Load], backlog: int) -> float:
    """A decode sets room aside for requests that still wait for their prefill. So a starved
    prefill fills the decodes too, and the share of its `backlog` does not count.
    """

    def use(load: Load) -> float:
        slots = (load.running + load.receiving) / (load.capacity or math.inf)
        return 1.0 if load.queued else max(load.kv_use, slots)

    running, receiving = sum(d.running for d in decodes), sum(d.receiving for d in decodes)
    own = running + max(0, receiving - backlog)
    return statistics.fmean(map(use, decodes)) * own / (running + receiving) if own else 0.0


def last_window(samples: Sequence[LoadSample], seconds: float) -> list[LoadSample]:
    """The fewest of the latest samples that span it, or all if none do."""
    old = (i for i, each in enumerate(samples) if samples[-1].at - each.at >= seconds)
    return list(samples[max(old, default=0) :])


def decide(
    samples: Sequence[LoadSample], bounds: Rebalance, moved_at: float, moved_to: Role | None = None
) -> Shift | None:
    """`samples` are in order of time, and of one unchanged set of workers."""
    last = samples[-1]
    if last.at - samples[0].at < bounds.window or last.at - moved_at < bounds.cooldown:
        return None
    window = last_window(samples, bounds.window)
    found = strain(window)
    if found.starved is Role.PREFILL:
        # Long answers outlast the traffic that asked for them, so the later half says more.
        use = statistics.fmean(each.decode_use for each in window[len(window) // 2 :])
        givers, floor, takers = last.decodes, bounds.min_decode, last.prefills
    else:
        use = found.prefill_busy
        givers, floor, takers = last.prefills, bounds.min_prefill, last.decodes
    if moved_to not in (None, found.starved) and givers * use > _SLACK_TO_UNDO * (givers - 1):
        return None
    count = _spare(givers, use, floor, takers)
    return Shift(found.starved, count, found.facts) if found.starved and count else None


def strain(window: Sequence[LoadSample]) -> Strain:
    """It takes two samples or more, in order of time, and of one unchanged set of workers."""
    first, last = window[0], window[-1]
    busy = (last.prefill_busy - first.prefill_busy) / (last.at - first.at) / last.prefills
    queue = statistics.fmean(each.prefill_queue for each in window)
    use = statistics.fmean(each.decode_use for each in window)
    facts = (
        f"over {last.at - first.at:.0f} s, prefill was {min(busy, 1):.0%} busy with "
        f"{queue:.1f} requests waiting for each worker, and decode was {use:.0%} full"
    )
    return Strain(starved(window), busy, use, facts)


def starved(window: Sequence[LoadSample]) -> Role | None:
    """The side that holds the other back, if one does."""
    if statistics.fmean(each.prefill_queue >= _QUEUE for each in window) >= _STEADY:
        return Role.PREFILL
    if statistics.fmean(each.decode_use >= _FULL for each in window) >= _STEADY:
        return Role.DECODE
    return None


def _spare(workers: int, load: float, floor: int, takers: int) -> int:
    """Its own load rises as the other side is freed, at most in step with that side's growth. So
    it gives one if it has slack at today's flow, and more only if it would at the highest.
    """

    def copes(count: int) -> bool:
        growth = (takers + count) / takers if count > 1 else 1
        return workers * load * growth <= _SLACK * (workers - count)

    return max(filter(copes, range(1, workers - floor + 1)), default=0)
