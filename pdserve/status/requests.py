"""What became of a request. Field names are a contract with scripts. None holds any of its text.

They are dataclasses so that the gateway needs no pydantic, and the admin client no msgspec.
"""

from dataclasses import dataclass
from typing import Literal

Outcome = Literal["open", "ok", "refused", "failed", "poison", "abandoned"]


@dataclass(frozen=True, kw_only=True, slots=True)
class AttemptRecord:
    workers: tuple[str, ...]  # with "router" first, if it went that way
    path: str  # not always the request's: a continuation may first ask for token ids
    start: float  # seconds after the request arrived
    first_byte: float | None  # seconds after `start`, as is `prefill`
    prefill: float | None
    duration: float
    ending: str  # "answered", or what cut it short


@dataclass(frozen=True, kw_only=True, slots=True)
class RequestRecord:
    id: str
    time: float  # of its arrival, in Unix seconds
    method: str
    path: str
    model: str | None
    key: str | None = None  # its name
    prompt_tokens: int = 0
    completion_tokens: int = 0
    stream: bool
    outcome: Outcome
    status: int | None
    error: str | None
    held: float  # seconds spent waiting for a path
    queued: float = 0  # and for room on one
    first_byte: float | None  # seconds until the reply began
    duration: float
    attempts: tuple[AttemptRecord, ...]

    @property
    def retries(self) -> int:
        return sum(each.ending not in ("answered", "cancelled") for each in self.attempts[:-1])
