"""All that `up` was given."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from pdserve.topology.document import from_document, to_document
from pdserve.topology.model import Topology


@dataclass(frozen=True)
class StartOptions:
    topology: Topology
    reset: bool = False  # forget the stored assignments
    host_file: Path | None = None
    output: Literal["text", "json", "detached"] = "text"

    def to_json(self) -> bytes:
        plain = {"topology": to_document(self.topology), "reset": self.reset, "output": self.output}
        host_file = self.host_file and str(self.host_file)
        return json.dumps({"format": 1, "host_file": host_file, **plain}).encode()

    @classmethod
    def from_json(cls, stored: bytes) -> Self:
        given = json.loads(stored)
        host_file = given["host_file"] and Path(given["host_file"])
        return cls(from_document(given["topology"]), given["reset"], host_file, given["output"])
