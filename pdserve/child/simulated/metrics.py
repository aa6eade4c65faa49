"""The series of SGLang's /metrics that the dashboards and the alert rules read."""

import bisect
import itertools
import json
from collections.abc import Iterator, Mapping

_BOUNDS = [step * 10**power / 1000 for power in range(6) for step in (1, 1.5, 2, 3, 4, 6, 8)]


class _Histogram:
    def __init__(self, name: str) -> None:
        self._name = name
        self._counts = [0] * (len(_BOUNDS) + 1)
        self._sum = 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect.bisect_left(_BOUNDS, value)] += 1
        self._sum += value

    def lines(self, labels: str) -> Iterator[str]:
        """As in SGLang, there are none until something has been observed."""
        if total := sum(self._counts):
            yield from _heading(self._name, "histogram")
            counts = itertools.accumulate(self._counts)
            for bound, count in zip([*_BOUNDS, "+Inf"], counts, strict=True):
                yield f'{self._name}_bucket{{le="{bound}",{labels}}} {count}'
            yield f"{self._name}_count{{{labels}}} {total}"
            yield f"{self._name}_sum{{{labels}}} {self._sum}"


class Metrics:
    def __init__(self, model: str, tokens: Mapping[str, int]) -> None:
        """`tokens` is the scheduler's running count, by mode."""
        self.requests = 0
        self._labels = f"model_name={json.dumps(model, ensure_ascii=False)}"
        self._tokens = tokens
        self._first = _Histogram("sglang:time_to_first_token_seconds")
        self._later = _Histogram("sglang:inter_token_latency_seconds")
        self._moved = _Histogram("sglang:kv_transfer_total_mb")
        self._moving = _Histogram("sglang:kv_transfer_latency_ms")

    def transferred(self, size: int, seconds: float) -> None:
        self._moved.observe(size / 2**20)
        self._moving.observe(seconds * 1000)

    def observe(self, seconds: float, *, first: bool) -> None:
        (self._first if first else self._later).observe(seconds)

    def lines(self) -> Iterator[str]:
        for histogram in (self._first, self._later, self._moved, self._moving):
            yield from histogram.lines(self._labels)
        yield from _heading("sglang:num_requests_total", "counter")
        yield f"sglang:num_requests_total{{{self._labels}}} {self.requests}"
        yield from _heading("sglang:realtime_tokens_total", "counter")
        for mode, count in self._tokens.items():
            yield f'sglang:realtime_tokens_total{{mode="{mode}",{self._labels}}} {count}'


def _heading(name: str, kind: str) -> tuple[str, str]:
    return f"# HELP {name} Simulated.", f"# TYPE {name} {kind}"
