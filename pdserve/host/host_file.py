"""An inventory as JSON: what `doctor --json` prints, or a short one written by hand."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from pdserve.errors import UsageError
from pdserve.host.inventory import Inventory

MAX_BYTES = 4 << 20

_FIX = (
    "Save `pdserve doctor --json` on that host, or write one such as "
    '{"gpus": [{"name": "H100", "memory": "80GB", "count": 8}]}.'
)


def to_json(inventory: Inventory) -> dict[str, Any]:
    return dict(json.loads(json.dumps(dataclasses.asdict(inventory))))


def read(path: str | Path) -> Inventory:
    """Raises `UsageError`, which names the key at fault."""
    from pdserve.host import host_parser, host_schema  # pydantic, which `doctor` starts without

    try:
        with Path(path).open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
        if len(raw) <= MAX_BYTES:
            return host_parser.parse(raw)
        problem = f"larger than the limit of {MAX_BYTES >> 20} MiB"
    except OSError as error:
        problem = f"cannot read the file: {error.strerror}"
    except host_schema.HostFileError as error:
        problem = str(error)
    raise UsageError(f"{path}: {problem}\n  {_FIX}")
