"""What a self-test found, as a document to attach to a bug."""

import importlib.metadata
import json
import platform
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal

from pdserve._version import __version__
from pdserve.diagnosis.redaction import redact
from pdserve.engine.logs import plain
from pdserve.host import files, host_file
from pdserve.host.inventory import Inventory
from pdserve.selftest.cases import Case
from pdserve.supervisor.store import Store
from pdserve.topology.document import to_document

Outcome = Literal["passed", "failed", "skipped"]

_PACKAGES = ("sglang", "smg", "torch", "nixl", "mooncake", "flashinfer")
_LOG_LINES = 200


@dataclass(frozen=True)
class Result:
    backend: str
    check: str
    outcome: Outcome
    detail: str
    seconds: float


def deployment_name(case: Case) -> str:
    return f"selftest-{case.name}"


@dataclass
class Report:
    host: Inventory
    cases: list[Case]
    results: list[Result] = field(default_factory=list)
    complete: bool = False

    def count(self, outcome: Outcome) -> int:
        return sum(result.outcome == outcome for result in self.results)

    @property
    def ok(self) -> bool:
        """A run in which everything was skipped has verified nothing."""
        return self.complete and not self.count("failed") and bool(self.count("passed"))

    def summary(self) -> str:
        topology = self.cases[0].topology
        where = "the simulated engine" if topology.engine == "simulated" else topology.device
        counts = ", ".join(f"{self.count(each)} {each}" for each in ("passed", "failed", "skipped"))
        counts += "" if self.complete else ", and not finished"
        return f"{counts}: {topology.models[0].model_path} on {where}"

    def to_json(self) -> str:
        document = {
            "format": 1,
            "time": datetime.now(UTC).isoformat(timespec="seconds"),
            "ok": self.ok,
            "complete": self.complete,
            "summary": self.summary(),
            "versions": _versions(),
            "backends": [self._section(case) for case in self.cases],
            "inventory": host_file.to_json(self.host),
        }
        return json.dumps(_redacted(document), indent=2)

    def _section(self, case: Case) -> dict[str, Any]:
        results = [result for result in self.results if result.backend == case.name]
        failed = any(result.outcome == "failed" for result in results)
        store = Store(deployment_name(case))
        logs = {"events": store.events_file, **store.log_files()} if failed else {}
        return {
            "name": case.name,
            "topology": to_document(case.topology),
            "checks": [{k: v for k, v in asdict(r).items() if k != "backend"} for r in results],
            "logs": {
                id_: plain("\n".join(files.last_lines(path, _LOG_LINES))).splitlines()
                for id_, path in logs.items()
            },
        }


def _versions() -> dict[str, str]:
    found = {"pdserve": __version__, "python": platform.python_version()}
    found["system"] = platform.platform()
    names = {each.name or "" for each in importlib.metadata.distributions()}
    wanted = sorted(name for name in names if name.startswith(_PACKAGES))
    return found | {name: importlib.metadata.version(name) for name in wanted}


def _redacted(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _redacted(each) for key, each in value.items()}
    if isinstance(value, list):
        if all(isinstance(each, str) and "\n" not in each for each in value) and value:
            return redact("\n".join(value)).split("\n")  # a flag's value is the next item
        return list(map(_redacted, value))
    return redact(value) if isinstance(value, str) else value
