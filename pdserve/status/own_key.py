"""How pdserve's own clients get past the gateway, whatever keys come and go."""

import contextlib
import hmac
import os
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pdserve.status.schema import Status


def derive(secret: str) -> str:
    """A key for inference alone: the secret cannot be had from it."""
    return hmac.new(secret.encode(), b"inference", "sha256").hexdigest()


def key_for(status: "Status") -> str | None:
    """Whoever can read the admin token may use the models anyway, through the admin API."""
    if status.gateway and status.admin_token_file:
        with contextlib.suppress(OSError):
            return derive(Path(status.admin_token_file).read_text(encoding="utf-8").strip())
    return os.environ.get(status.api_key_variable or "")
