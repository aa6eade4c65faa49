"""The stored history of a deployment: each state that was proved, whole enough to go back to."""

import json
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from pydantic import BaseModel

from pdserve.errors import ConflictError, PdserveError, UsageError
from pdserve.host import files
from pdserve.status.schema import HistoryEntry, ModelStatus
from pdserve.store import Store
from pdserve.topology.assignments import DeploymentSpec
from pdserve.topology.difference import differences, layout
from pdserve.topology.document import from_document
from pdserve.topology.model import Topology

FORMAT = 1


class StoredEntry(HistoryEntry):
    """Its keys may hold secrets, so only the owner may read the file."""

    id: str
    file: dict[str, Any]
    assigned: dict[str, dict[str, Any]]

    @cached_property
    def spec(self) -> DeploymentSpec:
        return DeploymentSpec(from_document(self.file), self.assigned)

    @property
    def revisions(self) -> dict[str, str]:
        return {model.name: model.revision for model in self.models if model.revision}

    def shown(self) -> HistoryEntry:
        return HistoryEntry(**{name: getattr(self, name) for name in HistoryEntry.model_fields})


class _File(BaseModel):
    format: int
    entries: list[StoredEntry]


def read(store: Store) -> list[StoredEntry]:
    """Oldest first."""
    try:
        stored = json.loads(store.history_file.read_bytes())
        if (found := stored["format"]) == FORMAT:
            return _File.model_validate(stored).entries
        why = f"has format {found!r:.20}, from a newer pdserve"
    except (FileNotFoundError, NotADirectoryError):
        return []
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        why = "is damaged"
    raise PdserveError(f"{store.history_file} {why}\n  The next `pdserve up` sets it aside.")


def write(store: Store, entries: Sequence[StoredEntry]) -> None:
    stored = _File(format=FORMAT, entries=list(entries))
    files.write_atomically(store.history_file, stored.model_dump_json(indent=2))


def since(last: StoredEntry | None, topology: Topology, models: Sequence[ModelStatus]) -> list[str]:
    """In words. A branch that has moved is a difference too."""
    try:
        before = last.spec.topology if last else None
    except UsageError:  # its keys are another release's
        before = None
    if not (last and before):
        return [f"+ {model.model_name}: {layout(model)}" for model in topology.models]
    lines, was = differences(before, topology), last.revisions
    return lines + [
        f"~ {model.name}: commit {was[model.name]:.12} -> {model.revision:.12}"
        for model in models
        if model.revision and was.get(model.name, model.revision) != model.revision
        if not any(line.startswith(f"~ {model.name}: revision ") for line in lines)
    ]


def choose(entries: Sequence[StoredEntry], number: int | None) -> StoredEntry:
    """With no number, the state before the last difference."""
    hint = "\n  `pdserve history` lists the entries."
    if number is None:
        changed = [index for index, entry in enumerate(entries) if index and entry.differences]
        if not changed:
            raise ConflictError(f"there is no earlier state to go back to{hint}")
        return entries[changed[-1] - 1]
    for entry in entries:
        if entry.number == number:
            return entry
    raise UsageError(f"the history has no entry {number}{hint}")
