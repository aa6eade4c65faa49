"""Which of a host's GPUs a deployment can use at this moment."""

from dataclasses import dataclass

from pdserve.topology.model import Topology


@dataclass(frozen=True)
class GpuSupply:
    count: int | None = None  # None where a GPU id is only a slot
    busy: frozenset[int] = frozenset()  # in use by another program
    lost: frozenset[int] = frozenset()
    sharers: int = 1  # among how many each card's memory was divided at the start
    reserved: frozenset[int] = frozenset()  # by another deployment, though it may look free

    def allowed(self, topology: Topology) -> frozenset[int]:
        budget = topology.total_gpu_budget
        return frozenset(range(budget if self.count is None else min(budget, self.count)))
