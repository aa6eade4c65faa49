"""What the admin API's two ends agree on. It imports nothing heavy."""

from typing import Any

from pdserve.errors import (
    ChangeError,
    ConflictError,
    NotRunningError,
    PdserveError,
    StartError,
    UsageError,
)

TOKEN_VARIABLE = "PDSERVE_ADMIN_TOKEN"
SOCKET = "admin.sock"

# The narrower kinds come first.
_KINDS: dict[str, tuple[type[PdserveError], int]] = {
    "conflict": (ConflictError, 409),
    "invalid": (UsageError, 422),
    "rolled_back": (ChangeError, 500),
    "start_failed": (StartError, 500),
    "not_running": (NotRunningError, 503),
    "failed": (PdserveError, 500),
}


def error_to_json(error: PdserveError) -> tuple[dict[str, str], int]:
    """With its HTTP status."""
    kind = next(name for name, (cls, _) in _KINDS.items() if isinstance(error, cls))
    return {"detail": str(error), "kind": kind}, _KINDS[kind][1]


def error_from_json(message: dict[str, Any]) -> PdserveError:
    return _KINDS.get(message.get("kind", ""), _KINDS["failed"])[0](message["detail"])
