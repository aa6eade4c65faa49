"""How busy the GPUs are during a run, from NVML."""

import contextlib
import statistics
from collections.abc import Collection
from typing import Any, NamedTuple, Self

import pynvml

from pdserve.host import discovery
from pdserve.host.inventory import Gpu

_EVERY = 0.5
_MOST_SAMPLES = 4000


class Sample(NamedTuple):
    at: float
    percent: float | None
    memory_bytes: float | None
    watts: float | None


class GpuUse:
    """Has nothing to say on a host with no driver. `ids` of None means every visible GPU."""

    def __init__(self, ids: Collection[int] | None) -> None:
        self._ids = ids
        self._cards: list[tuple[Gpu, Any, list[Sample]]] = []
        self._due, self._every = 0.0, _EVERY
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> Self:
        if self._ids is None or self._ids:
            with contextlib.suppress(pynvml.NVMLError):
                pynvml.nvmlInit()
                self._stack.callback(pynvml.nvmlShutdown)
                for gpu in discovery.discover().gpus:
                    if gpu.uuid and (self._ids is None or gpu.id in self._ids):
                        self._cards.append((gpu, pynvml.nvmlDeviceGetHandleByUUID(gpu.uuid), []))
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(pynvml.NVMLError):
            self._stack.close()

    def sample(self, at: float) -> None:
        if at < self._due:
            return
        for _, handle, samples in self._cards:
            # A MIG instance has no utilisation, and some cards have no power meter.
            percent = memory = watts = None
            with contextlib.suppress(pynvml.NVMLError):
                percent = pynvml.nvmlDeviceGetUtilizationRates(handle).gpu
            with contextlib.suppress(pynvml.NVMLError):
                memory = pynvml.nvmlDeviceGetMemoryInfo(handle).used
            with contextlib.suppress(pynvml.NVMLError):
                watts = pynvml.nvmlDeviceGetPowerUsage(handle) / 1000
            samples.append(Sample(at, percent, memory, watts))
        if any(len(samples) > _MOST_SAMPLES for *_, samples in self._cards):
            self._every *= 2
            for *_, samples in self._cards:
                del samples[1::2]
        self._due = at + self._every

    def summary(self) -> list[dict[str, Any]]:
        def mean(values: list[float | None]) -> float | None:
            known = [value for value in values if value is not None]
            return round(statistics.fmean(known), 1) if known else None

        return [
            {
                "id": gpu.id,
                "name": gpu.name,
                "busy_percent": mean([each.percent for each in samples]),
                "most_memory_bytes": max((s.memory_bytes or 0 for s in samples), default=0) or None,
                "watts": mean([each.watts for each in samples]),
            }
            for gpu, _, samples in self._cards
        ]

    def timelines(self) -> dict[str, list[tuple[float, float]]]:
        return {
            f"GPU {gpu.id}": [(s.at, s.percent) for s in samples if s.percent is not None]
            for gpu, _, samples in self._cards
        }
