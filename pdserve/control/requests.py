"""A request to change a serving deployment."""

from collections.abc import Callable
from dataclasses import dataclass, field

from pdserve.topology.assignments import DeploymentSpec

Edit = Callable[[DeploymentSpec], DeploymentSpec]  # pure, as a rollback applies it again


@dataclass(frozen=True)
class Request:
    id: str  # no two that are open have the same
    edit: Edit = field(compare=False)
    cause: str
    models: tuple[str, ...] | None  # those that it is about; None for all

    def is_about(self, model: str) -> bool:
        return self.models is None or model in self.models

    def overlaps(self, other: "Request") -> bool:
        return other.models is None or any(map(self.is_about, other.models))


@dataclass(frozen=True)
class Rejection:
    """A request that was rolled back."""

    request: Request
    error: str
    culprit: str | None = None  # the worker whose failure undid it
