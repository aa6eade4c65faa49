"""Plain data to a topology, or to every problem that it has."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from pdserve.errors import Problem, TopologyError
from pdserve.topology import host_rules, rules, spellings
from pdserve.topology.host_rules import Entry
from pdserve.topology.layout import lay_out
from pdserve.topology.model import (
    Health,
    MultiModelTopology,
    Rebalance,
    Role,
    SingleNodeTopology,
    Timeouts,
    Topology,
)
from pdserve.topology.parse import parse
from pdserve.topology.rules import Violation
from pdserve.topology.schema import MAX_MODELS, OWN_KEYS, ModelSection, TopologyFile
from pdserve.topology.yaml_file import KeyPath

MAX_PROBLEMS = 50


class _Verdict:
    """Violations, less those that only follow from a value that was itself refused."""

    def __init__(self) -> None:
        self.violations: list[Violation] = []
        self._refused: list[KeyPath] = []

    def parsed(self, found: Iterable[Violation], refused: Iterable[KeyPath], at: KeyPath) -> None:
        self.violations += [replace(each, path=(*at, *each.path)) for each in found]
        self._refused += [(*at, *path) for path in refused]

    def ruled(self, found: Iterable[Violation], at: KeyPath = ()) -> None:
        for violation in found:
            paths = [(*at, *path) for path in (violation.path, *violation.rests_on)]
            if not any(path[: len(bad)] == bad for path in paths for bad in self._refused):
                self.violations.append(replace(violation, path=paths[0]))


def validate(
    data: dict[str, Any], locate: Callable[[Violation], Problem], earlier: Iterable[Problem] = ()
) -> Topology:
    """`locate` words a violation for the caller: by file and line, or by argument name."""
    verdict, several = _Verdict(), "models" in data
    models: dict[KeyPath, ModelSection]
    if several:
        file, models = _parse_several(data, verdict)
    else:
        file, violations, refused = parse(TopologyFile, data)
        verdict.parsed(violations, refused, ())
        models = {(): file}
    workers = lay_out(file, list(models.values()), prefixed=several)
    entries = [Entry(at, models[at], own) for at, own in zip(models, workers, strict=True)]
    for entry in entries:
        verdict.ruled(rules.check(entry.model, entry.workers), entry.at)
    verdict.ruled(host_rules.check(file, entries))

    found = {*earlier, *map(locate, verdict.violations)}
    problems = sorted(found, key=lambda problem: (problem.line or 0, str(problem)))
    if len(problems) > MAX_PROBLEMS:
        more = Problem("", f"and {len(problems) - MAX_PROBLEMS} more problems")
        problems[MAX_PROBLEMS:] = [more]
    if problems:
        raise TopologyError(problems)
    host = _host(file, entries)
    frozen = tuple(_freeze(entry, host) for entry in entries)
    return MultiModelTopology(models=frozen, **_shared(file), **host) if several else frozen[0]


def _parse_several(
    data: dict[str, Any], verdict: _Verdict
) -> tuple[TopologyFile, dict[KeyPath, ModelSection]]:
    for key in (key for key in OWN_KEYS if key in data):
        fix = "Move it into an item of `models`."
        verdict.violations.append(Violation((key,), "cannot stand beside `models`", fix))
    top = {key: value for key, value in data.items() if key not in (*OWN_KEYS, "models")}
    file, violations, refused = parse(TopologyFile, top | {"model": "unused"})
    verdict.parsed(violations, refused, ())

    items, fix = data["models"], "Write each as `- model: ...`, with its workers."
    if not isinstance(items, list | tuple) or len(items) > MAX_MODELS:
        message = f"expected a list of up to {MAX_MODELS} models, got {spellings.describe(items)}"
        verdict.violations.append(Violation(("models",), message, fix))
        return file, {}
    models: dict[KeyPath, ModelSection] = {}
    for index, item in enumerate(items):
        at = ("models", index)
        if not isinstance(item, dict):
            message = f"expected a mapping, got {spellings.describe(item)}"
            verdict.violations.append(Violation(at, message, fix))
            continue
        own, violations, refused = parse(ModelSection, item)
        verdict.parsed(violations, refused, at)
        models[at] = _with_defaults(own, file)
    return file, models


def _with_defaults(own: ModelSection, shared: ModelSection) -> ModelSection:
    transfer = shared.transfer.model_copy(update=own.transfer.model_dump(exclude_unset=True))
    trusting = own if "trust_remote_code" in own.model_fields_set else shared
    return own.model_copy(
        update={
            "transfer": transfer,
            "args": shared.args + own.args,
            "env": shared.env | own.env,
            "trust_remote_code": trusting.trust_remote_code,
        }
    )


def _host(file: TopologyFile, entries: Sequence[Entry]) -> dict[str, Any]:
    implementation = file.router.implementation
    if implementation == "auto":
        by_name = not entries or entries[0].at or host_rules.needs_smg(entries)
        implementation = "smg" if by_name else "sglang-router"
    can_fork = file.device == "cpu" and file.engine == "sglang"
    return {
        "device": file.device,
        "engine": file.engine,
        "launcher": (file.launcher or "fork") if can_fork else "exec",
        "spare": file.spare and file.engine == "sglang",
        "total_gpu_budget": file.gpu_budget,
        "share_gpus": file.share_gpus,
        "waive": file.waive,
        "port_bases": tuple(file.ports),
        "router_host": file.router.host,
        "router_port": file.router.port,
        "router_implementation": implementation,
        "router_pinned": file.router.implementation != "auto",
        "router_args": file.router.args,
        "api_key_variable": file.router.api_key,
        "allow_unauthenticated": file.router.allow_unauthenticated,
        "admin_port": file.admin.port,
        "timeouts": Timeouts(**dict(file.timeouts)),
        "health": Health(**dict(file.health)),
    }


def _shared(model: ModelSection) -> dict[str, Any]:
    return {
        "transfer_backend": model.transfer.backend,
        "force_rdma": model.transfer.force_rdma,
        "ib_device": model.transfer.ib_device,
        "role_switch": model.transfer.role_switch,
        "trust_remote_code": model.trust_remote_code,
        "extra_server_args": model.args,
        "env": tuple(model.env.items()),
    }


def _freeze(entry: Entry, host: dict[str, Any]) -> SingleNodeTopology:
    model = entry.model
    by_role: dict[str, Any] = {}
    for role in Role:
        by_role[f"{role}_workers"] = tuple(w for w in entry.workers if w.role is role)
        by_role[f"{role}_extra_server_args"] = model.role(role).args
        by_role[f"{role}_env"] = tuple(model.role(role).env.items())
        by_role[f"{role}_ep"] = model.role(role).ep
    return SingleNodeTopology(
        model_path=model.model,
        model_name=model.served_name,
        revision=model.revision,
        rebalance=Rebalance(**dict(model.rebalance)) if model.rebalance else None,
        **by_role,
        **_shared(model),
        **host,
    )
