"""Each card's memory: who has what, and who has mapped whose. Plain data.

A process is known by its pid, since one that changes sides keeps its memory under another id.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

# Less is a CUDA context or a desktop, and not worth a restart.
_NOISE = 2 << 30


@dataclass
class GpuProcess:
    """A worker's process. One that has ended stays until its cards have their memory back."""

    id: str
    gpus: frozenset[int]
    healthy_by: float = math.inf  # the first reading that is sure to see all its memory
    footprint: dict[int, int] | None = None
    mapped_by: set[int] = field(default_factory=set)  # the prefills that have sent to it
    ended_at: float | None = None  # its own end, or the latest of a process that mapped it
    held: bool = False  # the user has been told that mappings keep its memory


@dataclass
class GpuMemory:
    """Bytes leave out what the driver ascribes to a process that is plainly not ours."""

    processes: dict[int, GpuProcess] = field(default_factory=dict)
    used: dict[int, int] = field(default_factory=dict)  # by GPU, at the latest reading
    floor: dict[int, int] = field(default_factory=dict)  # what is used with none of ours on it
    asked: int = 0  # readings so far
    answered: int = 0
    due: dict[int, int] = field(default_factory=dict)  # by GPU, the first since it changed
    read_at: float = -math.inf  # when the latest reading began
    heard_at: float = -math.inf  # and when it came

    @property
    def reading(self) -> bool:
        return self.asked > self.answered

    @property
    def ended(self) -> dict[int, GpuProcess]:
        return {pid: each for pid, each in self.processes.items() if each.ended_at is not None}

    @property
    def uncleared(self) -> set[int]:
        """The cards on which a process of ours may have left memory behind."""
        return {gpu for each in self.ended.values() for gpu in each.gpus}

    def is_current(self, gpus: frozenset[int]) -> bool:
        return all(self.answered >= self.due.get(gpu, 0) for gpu in gpus)

    def _living(self, gpu: int) -> list[GpuProcess]:
        return [t for t in self.processes.values() if t.ended_at is None and gpu in t.gpus]

    def _beyond_tenants(self, gpu: int) -> int:
        return self.used[gpu] - sum((t.footprint or {}).get(gpu, 0) for t in self._living(gpu))

    def excess(self, gone: GpuProcess) -> dict[int, int]:
        """By GPU, what is still in use of its cards and should not be."""
        found = {}
        for gpu in sorted(gone.gpus & self.used.keys()):
            # A neighbour's activations grow after its footprint has been taken.
            slack = (gone.footprint or {}).get(gpu, 0) // 4 if self._living(gpu) else 0
            if (over := self._beyond_tenants(gpu) - self.floor[gpu]) > max(_NOISE, slack):
                found[gpu] = over
        return found

    def spawned(self, pid: int, id_: str, gpus: frozenset[int]) -> None:
        process = self.processes.setdefault(pid, GpuProcess(id_, gpus))
        process.id, process.ended_at, process.held = id_, None, False

    def healthy(self, pid: int) -> None:
        self.processes[pid].healthy_by = self.asked + 1
        self.due |= dict.fromkeys(self.processes[pid].gpus, self.asked + 1)

    def gone(self, pid: int, now: float) -> None:
        freed = [each for each in self.ended.values() if pid in each.mapped_by]
        for process in (self.processes[pid], *freed):
            process.ended_at = now
            self.due |= dict.fromkeys(process.gpus, self.asked + 1)

    def measured(self, used: Mapping[int, int], began: float, now: float) -> None:
        self.used, self.read_at, self.heard_at = dict(used), began, now
        self.answered = self.asked
        self.floor = self.used | self.floor
        for process in self.processes.values():
            up = process.ended_at is None and process.healthy_by <= self.answered
            if up and process.footprint is None:
                cards = process.gpus & used.keys()
                process.footprint = {
                    gpu: max(0, self._beyond_tenants(gpu) - self.floor[gpu]) for gpu in cards
                }
        for gpu in used:
            if not self._living(gpu):
                self.floor[gpu] = min(self.floor[gpu], used[gpu])

    def write_off(self, pid: int) -> None:
        """What is still missing is somebody else's, and is not looked for again."""
        for gpu, over in self.excess(self.processes.pop(pid)).items():
            if gpu not in self.uncleared:
                self.floor[gpu] += over
