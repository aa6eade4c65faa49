"""What preflight and diagnosis report."""

from dataclasses import dataclass
from enum import StrEnum


class Severity(StrEnum):
    ERROR = "error"
    WARNING = "warning"
    INFO = "info"


@dataclass(frozen=True, kw_only=True)
class Finding:
    code: str  # stable: scripts and waivers name it
    severity: Severity
    cause: str
    evidence: str
    fix: str

    def __str__(self) -> str:
        lines = [*self.evidence.splitlines(), f"Fix: {self.fix}"]
        return "\n  ".join([f"{self.severity} [{self.code}]: {self.cause}", *lines])
