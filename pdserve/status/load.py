"""How much a worker has to do, and how fast it moves its KV cache."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Load:
    """A scheduler's own report. It renews it at each step, and every second when idle."""

    beat: float | None  # changes whenever the scheduler's loop turns
    work: float  # grows as it computes, except in decode steps of 2 s or more
    running: int
    queued: int  # requests that wait their turn behind others
    sending: int  # requests whose KV is on its way out
    receiving: int = 0  # requests that have room for their KV, and wait for it
    capacity: int = 0  # how many can run at once
    kv_use: float = 0  # 0 to 1
    prefill_seconds: float = 0  # spent so far


@dataclass(frozen=True)
class Transfer:
    """Of one prefill rank."""

    size: int
    seconds: float

    @property
    def gb_per_second(self) -> float:
        return self.size / self.seconds / 1e9
