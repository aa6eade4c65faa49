"""Lays the assignments that an earlier run stored over the file that this one was given."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from pdserve.errors import StartError, UsageError
from pdserve.store import Store
from pdserve.topology.assignments import DeploymentSpec
from pdserve.topology.difference import differences
from pdserve.topology.model import Topology

_RESET = "`pdserve up --reset` starts from the file alone."


@dataclass(frozen=True)
class Restored:
    spec: DeploymentSpec
    notes: list[str]  # for the operator
    unfinished: DeploymentSpec | None = None  # never proved, so tried only once the rest serves


def restore(topology: Topology, store: Store, *, reset: bool) -> Restored:
    """It changes nothing that is stored."""
    if reset:
        return Restored(DeploymentSpec(topology), [])
    try:
        proved, pending = store.assignments()
        spec, outdated = DeploymentSpec.restore(topology, proved)
        unfinished = None if pending is None else DeploymentSpec.restore(topology, pending)[0]
        changed = differences(topology, spec.topology)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        why = error if isinstance(error, ValueError) else "they are damaged"
        raise UsageError(
            f"cannot restore the assignments of {store.name}: {why}\n  {_RESET}"
        ) from None
    notes = [f"the file has changed for {name}, and wins over its assignment" for name in outdated]
    if changed:
        notes.append(f"assignments are restored: {'; '.join(changed)}. {_RESET}")
    return Restored(spec, notes, unfinished)


@contextlib.contextmanager
def hinting(spec: DeploymentSpec) -> Iterator[None]:
    """A start may fail for a model that is in no file."""
    try:
        yield
    except (StartError, UsageError) as error:
        if not spec.assigned:
            raise
        kind = StartError if isinstance(error, StartError) else UsageError
        raise kind(f"{error}\n  Stored assignments are part of this start. {_RESET}") from None
