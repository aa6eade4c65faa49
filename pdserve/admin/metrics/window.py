"""Turns the last few scrapes into rates, latencies and a verdict. Pure."""

import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from pdserve.admin.metrics import exposition, scrape
from pdserve.admin.metrics.scrape import ScrapeResult
from pdserve.control import balance
from pdserve.status.traffic import Latency, ModelTraffic, Traffic, WorkerTraffic
from pdserve.topology.model import Role

SECONDS = 15.0

_HISTOGRAMS = {
    "ttft": "sglang:time_to_first_token_seconds_bucket",
    "tpot": "sglang:inter_token_latency_seconds_bucket",
}

_Counts = dict[tuple[str, float], float]  # by what is counted, and a bucket's bound or 0


@dataclass(frozen=True)
class Reading:
    at: float
    answers: list[ScrapeResult]  # without their pages
    counts: dict[tuple[str, int], _Counts]  # by worker and life
    sides: dict[str, balance.LoadSample]  # by model


def read(at: float, answers: list[ScrapeResult]) -> Reading:
    counts = {(a.id, a.life): _counts(a.page, a.role) for a in answers if a.page is not None}
    found = {model: scrape.sides(answers, model) for model in {a.model for a in answers}}
    sides = {model: replace(sample, at=at) for model, sample in found.items() if sample}
    return Reading(at, [replace(answer, page=None) for answer in answers], counts, sides)


def _counts(page: str, role: Role | None) -> _Counts:
    """Both sides see every request, so only the one that finishes it counts it."""
    counts: _Counts = {}

    def add(what: str, value: float, bound: float = 0) -> None:
        if math.isfinite(value):
            counts[what, bound] = counts.get((what, bound), 0) + value

    for what, name in _HISTOGRAMS.items():
        for labels, value in exposition.samples(page, name):
            add(what, value, float(labels.get("le", "inf")))
    for labels, value in exposition.samples(page, "sglang:realtime_tokens_total"):
        add("output" if labels.get("mode") == "decode" else "input", value)
    if role is not Role.PREFILL:
        for _, value in exposition.samples(page, "sglang:num_requests_total"):
            add("requests", value)
    return counts


def traffic(readings: Sequence[Reading], models: Sequence[str]) -> Traffic:
    """`readings` are in order of time, and there is one at least."""
    workers = [
        WorkerTraffic(
            id=answer.id,
            queued=load.queued,
            running=load.running,
            transferring=load.sending + load.receiving,
            kv_use=load.kv_use,
        )
        for answer in readings[-1].answers
        if (load := answer.load)
    ]
    return Traffic(
        seconds=readings[-1].at - readings[0].at,
        models=[
            _judged(name, readings).model_copy(update=_rates(name, readings)) for name in models
        ],
        workers=workers,
    )


def _rates(model: str, readings: Sequence[Reading]) -> dict[str, object]:
    """Each life of a worker adds what it counted between its first and last answers."""
    grown: Counter[tuple[str, float]] = Counter()
    measured = False
    for life in {(a.id, a.life) for each in readings for a in each.answers if a.model == model}:
        seen = [each.counts[life] for each in readings if life in each.counts]
        if len(seen) > 1:
            measured = True
            grown.update({key: max(0, n - seen[0].get(key, 0)) for key, n in seen[-1].items()})
    if not measured:
        return {}
    seconds = readings[-1].at - readings[0].at
    latencies = {
        what: _latency({bound: n for (of, bound), n in grown.items() if of == what})
        for what in _HISTOGRAMS
    }
    return {
        **latencies,
        "requests_per_second": grown["requests", 0] / seconds,
        "input_tokens_per_second": grown["input", 0] / seconds,
        "output_tokens_per_second": grown["output", 0] / seconds,
    }


def _latency(buckets: Mapping[float, float]) -> Latency | None:
    if not buckets.get(math.inf):
        return None
    return Latency(p50_ms=quantile(buckets, 0.5) * 1000, p95_ms=quantile(buckets, 0.95) * 1000)


def quantile(buckets: Mapping[float, float], share: float) -> float:
    """As Prometheus's `histogram_quantile`, so that the dashboard and Grafana agree."""
    rank = share * buckets[math.inf]
    steps = itertools.pairwise([(0.0, 0.0), *sorted(buckets.items())])
    (low, below), (high, count) = next(step for step in steps if step[1][1] >= rank)
    return low if high == math.inf else low + (high - low) * (rank - below) / (count - below)


def _judged(model: str, readings: Sequence[Reading]) -> ModelTraffic:
    def lives(reading: Reading) -> list[tuple[str, int]]:
        return [
            (a.id, a.life) for a in reading.answers if a.model == model and a.serving and a.load
        ]

    last = readings[-1]
    if model not in last.sides:
        direct = [a.load for a in last.answers if a.model == model and a.role is Role.DIRECT]
        if not (loads := list(filter(None, direct))):
            return ModelTraffic(name=model, verdict="No verdict", facts="a side is down or silent")
        running, queued = sum(x.running for x in loads), sum(x.queued for x in loads)
        queued += next((a.demand.queued for a in last.answers if a.model == model and a.demand), 0)
        facts = f"direct workers do both jobs; requests: {running} running, {queued} queued"
        return ModelTraffic(name=model, verdict="No sides to compare", facts=facts)
    alike = list(itertools.takewhile(lambda each: lives(each) == lives(last), reversed(readings)))
    if len(alike) < 2:
        return ModelTraffic(name=model, verdict="Measuring")
    strain = balance.strain([each.sides[model] for each in reversed(alike)])
    side = strain.starved
    return ModelTraffic(
        name=model,
        bottleneck=str(side) if side else None,
        verdict=f"{side.capitalize()} is the bottleneck" if side else "No bottleneck",
        facts=strain.facts,
        prefill_busy=min(1, max(0, strain.prefill_busy)),
        decode_use=min(1, strain.decode_use),
    )
