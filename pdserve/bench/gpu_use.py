"""How busy the GPUs are during a run, from NVML."""

import contextlib
import statistics
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, Self

from pdserve.host import discovery, nvml
from pdserve.host.inventory import Gpu

_EVERY = 0.5
_MOST_SAMPLES = 4000


class GpuSample(NamedTuple):
    at: float
    percent: float | None
    memory_bytes: float | None
    watts: float | None


class GpuUse:
    """Has nothing to say on a host with no driver. `ids` of None means every visible GPU."""

    def __init__(self, ids: Collection[int] | None) -> None:
        self._ids = ids
        self._cards: list[tuple[Gpu, Callable[[], nvml.Utilization], list[GpuSample]]] = []
        self._due, self._every = 0.0, _EVERY
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> Self:
        if self._ids is None or self._ids:
            ours = (g for g in discovery.discover().gpus if self._ids is None or g.id in self._ids)
            gpus = {gpu.uuid: gpu for gpu in ours if gpu.uuid}
            meters = self._stack.enter_context(nvml.meters(gpus))
            self._cards = [(gpus[uuid], read, []) for uuid, read in meters.items()]
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def sample(self, at: float) -> None:
        if at < self._due:
            return
        for _, read, samples in self._cards:
            samples.append(GpuSample(at, *read()))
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
