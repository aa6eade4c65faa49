"""What `doctor` does with a host, a topology or logs."""

import contextlib
import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pdserve import preflight
from pdserve.diagnosis import catalogue, scan
from pdserve.errors import UsageError
from pdserve.findings import Finding, Severity
from pdserve.host import discovery, host_file
from pdserve.host.inventory import Inventory
from pdserve.preflight import Launch, Subject, summary
from pdserve.supervisor.store import Store

if TYPE_CHECKING:
    from pdserve.topology.model import SingleNodeTopology


@dataclass(frozen=True)
class Request:
    file: Path | None
    host_file: Path | None
    waive: tuple[str, ...]
    device: str | None
    engine: str | None


@dataclass(frozen=True)
class Report:
    findings: list[Finding]
    inventory: Inventory | None = None
    about: str = ""
    bundle: Path | None = None

    def document(self) -> dict[str, Any]:
        document: dict[str, Any] = {"findings": list(map(dataclasses.asdict, self.findings))}
        if self.inventory:
            document["inventory"] = host_file.to_json(self.inventory)
        return document | ({"bundle": str(self.bundle)} if self.bundle else {})

    def text(self) -> str:
        if self.bundle:
            return self.about
        severities = [each.severity for each in self.findings]
        errors, warnings = map(severities.count, (Severity.ERROR, Severity.WARNING))
        tally = f"{_count(errors, 'error')} and {_count(warnings, 'warning')}"
        host = [summary.describe(self.inventory)] if self.inventory else []
        return "\n\n".join([*host, *map(str, self.findings), f"{self.about}: {tally}."])


def _count(number: int, noun: str) -> str:
    return f"{number or 'no'} {noun}{'s' * (number != 1)}"


def examine(request: Request) -> Report:
    waive = catalogue.known_codes(request.waive)
    inventory = host_file.read(request.host_file) if request.host_file else discovery.discover()
    subject = Subject(inventory=inventory, local=not request.host_file)
    if request.file:
        subject = _subject(load(request, inventory), subject)
    subject = dataclasses.replace(subject, waive=waive | set(subject.waive))
    about = str(request.file or request.host_file or "This host")
    return Report(preflight.check(subject), inventory, about)


def load(request: Request, inventory: Inventory) -> "SingleNodeTopology":
    from pdserve.topology import loader

    assert request.file
    if request.file.suffix in (".log", ".gz", ".out", ".err") or request.file.is_dir():
        raise UsageError(f"{request.file} is not a topology file\n  To read logs, add --logs.")
    return loader.load(
        request.file,
        device=request.device,
        engine=request.engine,
        env={},
        count_gpus=lambda: len(inventory.gpus),
    )


def _subject(topology: "SingleNodeTopology", host: Subject) -> Subject:
    from pdserve.engine import install
    from pdserve.supervisor.plan import Plan

    with contextlib.closing(Plan(topology, dry_run=True)) as plan:
        processes = {id_: plan.process(id_) for id_ in plan.workers}
    launch = Launch(topology, install.choose_backend(topology), processes, plan.model_folder)
    ports = [(topology.router_host, topology.router_port, "the router", "router.port")]
    for worker in topology.workers:
        ports.append((worker.host, worker.port, worker.worker_id, f"ports.{worker.role}"))
        if worker.bootstrap_port:
            ports.append((worker.host, worker.bootstrap_port, worker.worker_id, "ports.bootstrap"))
    fixed = tuple(ports) if topology.router_port else ()
    return dataclasses.replace(host, models=(launch,), ports=fixed)


def explain(paths: Sequence[Path], name: str | None) -> Report:
    from pdserve.diagnosis import sources

    files = sources.expand(paths) if paths else logs_of(Store.find(name))
    about = str(files[0]) if len(files) == 1 else _count(len(files), "log")
    return Report(scan.diagnose(files), about="Standard input" if about == "-" else about)


def logs_of(store: Store) -> list[Path]:
    """Without those of workers that only an earlier topology had."""
    found = sorted(path for path in store.logs.rglob("*.log*") if path.is_file())
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        ids = [worker["id"] for worker in json.loads(store.status_file.read_bytes())["workers"]]
        current = {store.log(id_) for id_ in ids}
        roles = ("prefill-", "decode-", "direct-")
        gone = [p for p in found if p not in current and any(role in p.name for role in roles)]
        return [p for p in found if p not in gone or p.with_suffix("") in current]
    return found
