"""What the load processes have reported. It grows with requests, and not with tokens."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pdserve.bench.client.messages import Batch
from pdserve.bench.client.record import FIELDS

Records = NDArray[Any]
_RECORD = np.dtype([(name, f"<{code}") for name, code in FIELDS.items()])
_LEAST_MS, _STEP, _BINS = 0.001, np.log(1.002), 12_000


class Histogram:
    """Milliseconds, to a tenth of a percent. The mean is exact."""

    def __init__(self) -> None:
        self.counts = np.zeros(_BINS, np.int64)
        self.total = 0.0

    def add(self, seconds: ArrayLike) -> None:
        ms = np.asarray(seconds, np.float64) * 1000
        bins = np.rint(np.log(np.maximum(ms, _LEAST_MS) / _LEAST_MS) / _STEP).astype(np.int64)
        self.counts += np.bincount(np.minimum(bins, _BINS - 1), minlength=_BINS)
        self.total += float(ms.sum())

    def __len__(self) -> int:
        return int(self.counts.sum())

    def percentiles(self, points: ArrayLike) -> NDArray[np.float64]:
        ranks = np.maximum(1, np.ceil(np.asarray(points) / 100 * len(self)))
        bins = np.searchsorted(self.counts.cumsum(), ranks)
        return np.where(bins, _LEAST_MS * np.exp(bins * _STEP), 0)


class Tally:
    def __init__(self, processes: int = 1) -> None:
        self.origin = 0.0
        self.gaps, self.lags = Histogram(), Histogram()
        self.messages: dict[int, str] = {}
        self.latest = [Batch() for _ in range(processes)]
        self.finished = self.failed = self.tokens = self.most_in_flight = 0
        self.stopped = self.interrupted = False
        self._packed = bytearray()

    def add(self, process: int, batch: Batch) -> None:
        records = np.frombuffer(batch.records, _RECORD)
        self._packed += batch.records
        self.finished += len(records)
        self.failed += int(np.count_nonzero(records["error"]))
        self.tokens += int(records["output_tokens"].sum())
        self.gaps.add(batch.gaps)
        self.lags.add(batch.lags)
        self.messages = batch.messages | self.messages
        self.latest[process] = batch
        self.most_in_flight = max(self.most_in_flight, self.in_flight)

    @property
    def in_flight(self) -> int:
        return sum(batch.in_flight for batch in self.latest)

    def records(self) -> Records:
        """In the order in which they were due."""
        records = np.frombuffer(self._packed, _RECORD)
        return records[np.argsort(records["start_s"], kind="stable")]


def latencies(records: Records) -> dict[str, NDArray[np.float64]]:
    """TPOT is NaN for a reply of one token."""
    later = records["output_tokens"].astype(np.float64) - 1
    tpot = (records["e2e_ms"] - records["ttft_ms"]) / np.where(later > 0, later, np.nan)
    return {"ttft": records["ttft_ms"], "tpot": tpot, "e2e": records["e2e_ms"]}


def good(records: Records, slo: Mapping[str, float]) -> NDArray[np.bool_]:
    """Which succeeded within every limit."""
    within: NDArray[np.bool_] = records["error"] == 0
    measured = latencies(records)
    for metric, limit in slo.items():
        within &= ~(measured[metric] > limit)
    return within
