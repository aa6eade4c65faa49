"""What a self-test found, as a document to attach to a bug."""

import importlib.metadata
import json
import os
import platform
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from pdserve._version import __version__
from pdserve.diagnosis.redaction import redact
from pdserve.engine.logs import plain
from pdserve.host import files, host_file
from pdserve.host.inventory import Inventory
from pdserve.process.spec import ProcessSpec
from pdserve.selftest.cases import Case
from pdserve.status.schema import Status
from pdserve.store import Store
from pdserve.topology.document import to_document

Outcome = Literal["passed", "failed", "skipped"]

HOST = "host"  # stands for the backend in a check of the host itself

_PACKAGES = ("sglang", "smg", "torch", "triton", "nixl", "mooncake", "flashinfer", "nvidia", "cuda")
_VARIABLES = ("CUDA_", "NCCL_", "UCX_", "NIXL_", "MC_", "SGLANG_", "FLASHINFER_", "PYTORCH_", "LD_")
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
    statuses: dict[str, Status] = field(default_factory=dict)  # by case, once it was ready
    _logs: dict[str, dict[str, list[str]]] = field(default_factory=dict, init=False)

    def keep_logs(self, case: Case) -> None:
        """As they are at its first failure. The kills that follow would bury the cause."""
        store = Store(deployment_name(case))
        if case.name not in self._logs:
            paths = {"events": store.events_file, **store.log_files()}
            self._logs[case.name] = {id_: _tail(path) for id_, path in paths.items()}

    def count(self, outcome: Outcome) -> int:
        return sum(result.outcome == outcome for result in self.results)

    @property
    def ok(self) -> bool:
        """A run in which no deployment started has verified nothing."""
        ran = any(each.outcome == "passed" and each.backend != HOST for each in self.results)
        return self.complete and not self.count("failed") and ran

    def summary(self) -> str:
        topology = self.cases[0].topology
        where = "the simulated engine" if topology.engine == "simulated" else topology.device
        counts = ", ".join(f"{self.count(each)} {each}" for each in ("passed", "failed", "skipped"))
        counts += "" if self.complete else ", and not finished"
        return f"{counts}: {topology.models[0].model_path} on {where}"

    def to_json(self) -> str:
        variables = sorted(name for name in os.environ if name.startswith(_VARIABLES))
        document = {
            "format": 1,
            "time": datetime.now(UTC).isoformat(timespec="seconds"),
            "ok": self.ok,
            "complete": self.complete,
            "summary": self.summary(),
            "versions": _versions(),
            "environment": [f"{name}={os.environ[name]}" for name in variables],
            "host": self._checks(HOST),
            "backends": [self._section(case) for case in self.cases],
            "inventory": host_file.to_json(self.host),
        }
        # A worker's secrets are those that it inherits and those among its arguments.
        args = self.cases[0].topology.models[0].extra_server_args
        return json.dumps(_redacted(document, ProcessSpec("", "", args).secrets()), indent=2)

    def _checks(self, backend: str) -> list[dict[str, Any]]:
        results = (asdict(result) for result in self.results if result.backend == backend)
        return [{k: v for k, v in each.items() if k != "backend"} for each in results]

    def _section(self, case: Case) -> dict[str, Any]:
        status, checks = self.statuses.get(case.name), self._checks(case.name)
        logs = self._logs.get(case.name, {})
        if status:  # up to now, as they also tell what came after a failure
            logs = logs | {"events": _tail(Store(deployment_name(case)).events_file)}
        return {
            "name": case.name,
            "topology": to_document(case.topology),
            "checks": checks,
            "status": status and status.model_dump(mode="json"),
            "logs": logs,
        }


def _tail(path: Path) -> list[str]:
    return plain("\n".join(files.last_lines(path, _LOG_LINES))).splitlines()


def _versions() -> dict[str, str]:
    found = {"pdserve": __version__, "python": platform.python_version()}
    found["system"] = platform.platform()
    names = {each.name or "" for each in importlib.metadata.distributions()}
    wanted = sorted(name for name in names if name.startswith(_PACKAGES))
    return found | {name: importlib.metadata.version(name) for name in wanted}


def _redacted(value: Any, secrets: list[str]) -> Any:
    if isinstance(value, dict):
        return {key: _redacted(each, secrets) for key, each in value.items()}
    if isinstance(value, list):
        if all(isinstance(each, str) and "\n" not in each for each in value) and value:
            return redact("\n".join(value), secrets).split("\n")  # a flag's value is the next item
        return [_redacted(each, secrets) for each in value]
    return redact(value, secrets) if isinstance(value, str) else value
