"""Lays the assignments that an earlier run stored over the file that this one was given."""

import contextlib
from collections.abc import Iterator

from pdserve.errors import StartError, UsageError
from pdserve.supervisor.store import Store
from pdserve.topology.assignments import Wish
from pdserve.topology.difference import differences
from pdserve.topology.model import Topology

_RESET = "`pdserve up --reset` starts from the file alone."


def restore(topology: Topology, store: Store, *, reset: bool) -> tuple[Wish, list[str]]:
    """Also returns what the operator should be told. It changes nothing that is stored."""
    if reset:
        return Wish(topology), []
    try:
        wish, outdated = Wish.restore(topology, store.assignments())
        changed = differences(topology, wish.topology)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        why = error if isinstance(error, ValueError) else "they are damaged"
        raise UsageError(
            f"cannot restore the assignments of {store.name}: {why}\n  {_RESET}"
        ) from None
    notes = [f"the file has changed for {name}, and wins over its assignment" for name in outdated]
    if changed:
        notes.append(f"assignments are restored: {'; '.join(changed)}. {_RESET}")
    return wish, notes


@contextlib.contextmanager
def hinting(wish: Wish) -> Iterator[None]:
    """A start may fail for a model that is in no file."""
    try:
        yield
    except (StartError, UsageError) as error:
        if not wish.assigned:
            raise
        kind = StartError if isinstance(error, StartError) else UsageError
        raise kind(f"{error}\n  Stored assignments are part of this start. {_RESET}") from None
