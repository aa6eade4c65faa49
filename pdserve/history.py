"""The stored history of a deployment: each state that was proved, whole enough to go back to."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel

from pdserve.errors import ConflictError, PdserveError, UsageError
from pdserve.host import files
from pdserve.process.spec import MASK, is_secret
from pdserve.status.schema import HistoryEntry, ModelStatus
from pdserve.store import Store
from pdserve.topology.assignments import DeploymentSpec
from pdserve.topology.difference import differences, layout
from pdserve.topology.document import from_document, to_document

FORMAT = 1


class StoredEntry(HistoryEntry):
    """Secret variables are masked on disk. Arguments are not, so only the owner may read it."""

    id: str
    file: dict[str, Any]
    assigned: dict[str, dict[str, Any]]

    def spec(self, now: DeploymentSpec) -> DeploymentSpec:
        """A secret that was masked takes the value that it has `now`."""
        file = _unmasked(self.file, to_document(now.file))
        return DeploymentSpec(from_document(file), _unmasked(self.assigned, now.assigned))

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
    masked = [
        entry.model_copy(update={"file": _masked(entry.file), "assigned": _masked(entry.assigned)})
        for entry in entries
    ]
    stored = _File(format=FORMAT, entries=masked)
    files.write_atomically(store.history_file, stored.model_dump_json(indent=2))


def encode(entries: Sequence[StoredEntry]) -> bytes:
    """With their secrets, so for memory alone."""
    return _File(format=FORMAT, entries=list(entries)).model_dump_json().encode()


def decode(held: bytes) -> list[StoredEntry]:
    return _File.model_validate_json(held).entries


def _masked(keys: Any, under: str = "") -> Any:
    if isinstance(keys, list):
        return [_masked(each) for each in keys]
    if not isinstance(keys, Mapping):
        return keys
    return {
        name: MASK if under == "env" and is_secret(name, str(value)) else _masked(value, name)
        for name, value in keys.items()
    }


def _unmasked(keys: Any, now: Any, under: str = "") -> Any:
    if under == "models" and isinstance(keys, list):
        running = {(each.get("model"), each.get("name")): each for each in now or ()}
        return [
            _unmasked(each, running.get((each.get("model"), each.get("name")))) for each in keys
        ]
    if not isinstance(keys, Mapping):
        return keys
    now = now if isinstance(now, Mapping) else {}
    if under != "env":
        return {name: _unmasked(value, now.get(name), name) for name, value in keys.items()}
    if missing := [name for name, value in keys.items() if value == MASK and name not in now]:
        raise UsageError(
            f"that entry needs {', '.join(missing)}, and secrets are not stored\n"
            "  Set it where it was, with `pdserve apply`, and then roll back."
        )
    return {name: now[name] if value == MASK else value for name, value in keys.items()}


def since(
    last: StoredEntry | None, spec: DeploymentSpec, models: Sequence[ModelStatus]
) -> list[str]:
    """In words. A branch that has moved is a difference too."""
    topology = spec.topology
    try:
        before = last.spec(spec).topology if last else None
    except UsageError:  # its keys are another release's, or it had a secret that has gone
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
