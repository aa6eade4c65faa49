"""Finds, before any weights load, the faults that can be known beforehand."""

from pdserve.findings import Finding
from pdserve.preflight.subject import ModelLaunch, Subject

__all__ = ["ModelLaunch", "Subject", "check"]


def check(subject: Subject) -> list[Finding]:
    """Errors first. An error is certain; what is only likely is a warning."""
    from pdserve.preflight import checks  # so that a process which only makes a Subject stays light

    return checks.run(subject)
