"""A run as the few hundred points that its charts need."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pdserve.bench.metrics import rounded
from pdserve.bench.tally import Histogram, Records, latencies

Points = list[tuple[float, float]]
Curves = dict[str, Any]

_PERCENTS = np.concatenate([np.arange(0, 98, 2), np.arange(98, 100.01, 0.25)])
_MOST_DOTS = 600


def _points(xs: ArrayLike, ys: ArrayLike) -> Points:
    pairs = np.column_stack([xs, ys])
    return [(rounded(x), rounded(y)) for x, y in pairs[np.isfinite(pairs).all(axis=1)]]


def in_series(runs: Sequence[Records]) -> Records:
    """Several runs as one, each beginning where the last ended."""
    parts, offset = [], 0.0
    for records in runs:
        parts.append(records.copy())
        parts[-1]["start_s"] += offset
        offset = (parts[-1]["start_s"] + records["e2e_ms"] / 1000).max(initial=offset)
    return np.concatenate(parts)


def of(records: Records, gaps: Histogram) -> Curves:
    ok = records[records["error"] == 0]
    if not len(ok):
        return {}
    measured = latencies(ok)
    shares = {
        name: _points(np.nanpercentile(values, _PERCENTS), _PERCENTS)
        for name, values in measured.items()
        if not np.isnan(values).all()
    }
    if len(gaps):
        shares["itl"] = _points(gaps.percentiles(_PERCENTS), _PERCENTS)

    starts, ends = records["start_s"], records["start_s"] + records["e2e_ms"] / 1000
    edges = np.linspace(0, ends.max(), int(np.clip(len(ok) / 5, 20, 100)) + 1)
    middles = (edges[1:] + edges[:-1]) / 2
    began, ended = np.sort(starts), np.sort(ends)
    in_flight = np.searchsorted(began, middles) - np.searchsorted(ended, middles)
    first = ok["start_s"] + ok["ttft_ms"] / 1000
    lasting = np.maximum((ok["e2e_ms"] - ok["ttft_ms"]) / 1000, 1e-6)
    # Each reply's tokens are spread evenly from its first to its last.
    made = np.array([ok["output_tokens"] @ np.clip((at - first) / lasting, 0, 1) for at in edges])
    dots = slice(None, None, len(ok) // _MOST_DOTS + 1)
    failed = records[records["error"] != 0]
    failed = failed[:: len(failed) // _MOST_DOTS + 1]

    # Up to 20 stretches of the run, by when their requests were due.
    stretches = np.array_split(np.arange(len(ok)), max(1, min(20, len(ok) // 10)))
    spans = np.array([(ok["start_s"][s[0]], (first + lasting)[s].max()) for s in stretches])
    rates = np.diff(np.interp(spans, edges, made)).ravel() / np.diff(spans).ravel()
    return {
        "shares": shares,
        "tokens_per_s": _points(middles, np.diff(made) / np.diff(edges)),
        "in_flight": _points(middles, in_flight),
        "ttft": _points(ok["start_s"][dots], ok["ttft_ms"][dots]),
        "failed": _points(failed["start_s"], failed["e2e_ms"]),
        "stretches": {
            name: _points(rates, [_p95(measured[name][each]) for each in stretches])
            for name in ("ttft", "tpot")
        },
    }


def _p95(values: Any) -> float:
    return np.nan if np.isnan(values).all() else float(np.nanpercentile(values, 95))
