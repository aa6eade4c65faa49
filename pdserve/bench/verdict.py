"""Which layout won, if any did. Pure."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

from pdserve.bench.confidence import interval
from pdserve.bench.metrics import Summary, rounded

CONFIDENCE = 0.95
_NEGLIGIBLE = 0.02
_WIDE_PERCENT = 20

Rounds = Mapping[str, Sequence[Summary]]


class Criterion(NamedTuple):
    key: str
    title: str
    higher_is_better: bool = False

    def of(self, summary: Summary) -> float | None:
        name, _, point = self.key.partition(".")
        if name == "output_tokens_per_gpu":
            return float(summary["output_tokens_per_s"] / summary["gpus"])
        return cast(float | None, summary[name][point] if point else summary[name])


GOODPUT = Criterion("goodput_per_gpu", "goodput per GPU", True)
THROUGHPUT = Criterion("output_tokens_per_gpu", "output tokens/s per GPU", True)
LATENCY = Criterion("e2e_ms.mean", "mean end-to-end time")
MEASURES = (
    GOODPUT,
    THROUGHPUT,
    Criterion("ttft_ms.p50", "TTFT p50"),
    Criterion("ttft_ms.p99", "TTFT p99"),
    Criterion("tpot_ms.p50", "TPOT p50"),
    Criterion("itl_ms.p99", "ITL p99"),
    LATENCY,
)


def deciding(rounds: Rounds, *, open_loop: bool) -> Criterion:
    """In an open loop every layout that keeps up has the throughput that was offered."""
    everything = [summary for each in rounds.values() for summary in each]
    if everything[0]["slo_ms"]:
        return GOODPUT
    failures = any(summary["requests"]["failed"] for summary in everything)
    return LATENCY if open_loop and not failures else THROUGHPUT


def estimates(summaries: Sequence[Summary]) -> dict[str, dict[str, float]]:
    found = {}
    for measure in MEASURES:
        values = [value for value in map(measure.of, summaries) if value is not None]
        if len(values) > 1:
            mean, low, high = map(rounded, interval(values, CONFIDENCE))
            found[measure.key] = {"mean": mean, "low": max(0, low), "high": high}
    return found


def difference(rounds: Rounds, a: str, b: str, measure: Criterion) -> dict[str, Any] | None:
    """`a` less `b`, round by round, since each round gave both the same requests."""
    pairs = zip(map(measure.of, rounds[a]), map(measure.of, rounds[b]), strict=False)
    known = [(x, y) for x, y in pairs if x is not None and y is not None]
    if len(known) < 2:
        return None
    # The leader is chosen after the fact, so every pair counts as a test (Bonferroni).
    gap = interval([x - y for x, y in known], 1 - (1 - CONFIDENCE) / math.comb(len(rounds), 2))
    base = statistics.fmean(y for _, y in known)
    real = (gap.low > 0 or gap.high < 0) and abs(gap.mean) > _NEGLIGIBLE * base
    percent = {key: rounded(100 * value / base) for key, value in gap._asdict().items() if base}
    return {
        "a": a,
        "b": b,
        "metric": measure.key,
        **{key: rounded(value) for key, value in gap._asdict().items()},
        "percent": percent or None,
        "better": (a if (gap.mean > 0) == measure.higher_is_better else b) if real else None,
    }


def worded(gap: Mapping[str, Any], interval_is: str = "") -> str:
    if share := gap["percent"]:
        return f"{share['mean']:+.1f}% ({interval_is}{share['low']:+.1f}% to {share['high']:+.1f}%)"
    return f"{gap['mean']:+.3g} ({interval_is}{gap['low']:+.3g} to {gap['high']:+.3g})"


def judge(rounds: Rounds, *, open_loop: bool) -> dict[str, Any]:
    """`rounds` has two or more layouts, each with two or more rounds."""
    measure = deciding(rounds, open_loop=open_loop)
    means = {name: estimates(each)[measure.key]["mean"] for name, each in rounds.items()}
    leader, *others = sorted(means, key=means.__getitem__, reverse=measure.higher_is_better)
    gaps = [gap for b in others for m in MEASURES if (gap := difference(rounds, leader, b, m))]
    decisive = [gap for gap in gaps if gap["metric"] == measure.key]
    tied = [gap for gap in decisive if not gap["better"]]
    gap = (tied or decisive)[0]
    size = worded(gap, f"{CONFIDENCE:.0%} interval ")
    shares = [each["slo_attainment"] for summaries in rounds.values() for each in summaries]
    if not any(shares):
        said = "No difference: no layout had a request succeed within the SLO. Lower the load."
    elif not tied:
        said = f"{leader} beats {gap['b']}. Its {measure.title} is {size}."
    else:
        said = (
            f"No difference between {leader} and {gap['b']}. The gap in {measure.title} is {size}."
        )
        if beaten := [each["b"] for each in decisive if each["better"]]:
            said += f" {leader} does beat {', '.join(beaten)}."
        elif open_loop and measure is GOODPUT and min(shares) >= 0.95:
            said += " Each meets the SLO at this load, so raise it."
        elif gap["percent"] and gap["percent"]["high"] - gap["percent"]["low"] > _WIDE_PERCENT:
            said += " That is wide, so more --rounds or --requests may show one."
    winner = None if tied else leader
    return {"verdict": said, "winner": winner, "metric": measure.key, "differences": gaps}
