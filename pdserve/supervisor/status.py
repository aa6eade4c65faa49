"""What a deployment reports. Field names are a contract with scripts and with stored files."""

from datetime import UTC, datetime
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict

from pdserve.supervisor.states import DeploymentState, State


class _Report(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class ProcessStatus(_Report):
    id: str
    state: State
    pid: int | None
    url: str
    restarts: int
    detail: str  # its phase while it starts, else the cause of its state


class WorkerStatus(ProcessStatus):
    model: str
    role: str
    gpu_ids: list[int]
    bootstrap_port: int | None
    in_router: bool = False  # as the router itself last listed it


class PairStatus(_Report):
    prefill: str
    decode: str
    ok: bool | None  # None until the two have been tried together
    transport: str
    error: str | None


class Download(_Report):
    done: int
    total: int


class Status(_Report):
    format: Literal[1] = 1
    name: str
    state: DeploymentState
    pid: int | None
    router_url: str
    admin_url: str | None = None
    metrics_url: str
    model: str
    engine: str
    device: str
    router: ProcessStatus
    workers: list[WorkerStatus]
    pairs: list[PairStatus]
    download: Download | None = None
    error: str | None = None


class Event(_Report):
    """A change of state, or with the state `warning` or `note`, something worth knowing."""

    format: Literal[1] = 1
    time: datetime
    subject: str
    state: str
    cause: str

    @classmethod
    def now(cls, subject: str, state: str, cause: str) -> Self:
        return cls(time=datetime.now(UTC), subject=subject, state=state, cause=cause)
