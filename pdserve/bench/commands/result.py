"""What every command's result has, and its two main files."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pdserve._version import __version__
from pdserve.bench.curves import Curves
from pdserve.bench.load import Method
from pdserve.bench.report import files, page

Document = dict[str, Any]


def heading(kind: str, model: str, simulated: bool, method: Method) -> Document:
    return {
        "format": 1,
        "kind": kind,
        "pdserve": __version__,
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "model": model,
        "simulated": simulated,
        "slo_ms": dict(method.slo),
    }


def condensed(warnings: Sequence[str]) -> list[str]:
    """One of each kind: every round or trial has its own, with other figures."""
    return list({re.sub(r"[\d.,%]+", "", said)[:40]: said for said in warnings}.values())


def publish(document: Document, drawn: Mapping[str, Curves], folder: Path) -> None:
    document["report"] = str(folder / "report.html")
    with files.replacing(folder / "result.json") as file:
        print(json.dumps(document, indent=2), file=file)
    with files.replacing(folder / "report.html") as file:
        file.write(page.render(document, drawn))
