"""Plain data to a topology, or to every problem that it has."""

import difflib
from collections.abc import Callable, Iterable
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from pdserve.errors import Problem, TopologyError
from pdserve.topology import rules, spellings
from pdserve.topology.layout import lay_out
from pdserve.topology.model import Health, Role, SingleNodeTopology, Timeouts, WorkerSpec
from pdserve.topology.rules import Violation
from pdserve.topology.schema import SECTIONS, TopologyFile
from pdserve.topology.yaml_file import KeyPath

MAX_PROBLEMS = 50

# Names from SGLang's command line and the builder, too unlike ours for difflib to match.
_SYNONYMS = {
    "model_path": "model",
    "served_model_name": "name",
    "model_name": "name",
    "tp_size": "tp",
    "tensor_parallel_size": "tp",
    "replicas": "count",
    "workers": "count",
    "gpu_ids": "gpus",
    "environment": "env",
    "extra_args": "args",
}


def validate(
    data: dict[str, Any], locate: Callable[[Violation], Problem], earlier: Iterable[Problem] = ()
) -> SingleNodeTopology:
    """`locate` words a violation for the caller: by file and line, or by argument name."""
    file, violations, refused = _parse(data)
    workers = lay_out(file)
    violations += [
        violation
        for violation in rules.check(file, workers)
        if not any(
            path[: len(bad)] == bad
            for path in (violation.path, *violation.rests_on)
            for bad in refused
        )
    ]
    problems = sorted({*earlier, *map(locate, violations)}, key=lambda p: (p.line or 0, str(p)))
    if len(problems) > MAX_PROBLEMS:
        more = Problem("", f"and {len(problems) - MAX_PROBLEMS} more problems")
        problems[MAX_PROBLEMS:] = [more]
    if problems:
        raise TopologyError(problems)
    return _freeze(file, workers)


def _parse(data: dict[str, Any]) -> tuple[TopologyFile, list[Violation], list[KeyPath]]:
    """Bad values are set aside, so that the rules can still look at the rest."""
    try:
        return TopologyFile.model_validate(data), [], []
    except ValidationError as error:
        errors = error.errors()
    rest = {key: dict(item) if isinstance(item, dict) else item for key, item in data.items()}
    violations, refused = [], []
    for details in errors:
        path = details["loc"][: 2 if details["loc"][0] in SECTIONS else 1]
        (rest if len(path) == 1 else rest[str(path[0])]).pop(str(path[-1]), None)
        if details["type"] == "extra_forbidden":
            meant = _meant(path)
            violations.append(_unknown_key(path, meant))
            refused += [meant] if meant else []
        else:
            violations.append(Violation(path, *_explain(path, details)))
            refused.append(path)
    if "model" not in data and refused.count(("model",)) > 1:  # misspelt, and reported as that
        violations = [violation for violation in violations if violation.path != ("model",)]
    return TopologyFile.model_validate({"model": "unknown"} | rest), violations, refused


def _known_keys(path: KeyPath) -> list[str]:
    return list((SECTIONS[str(path[0])] if len(path) > 1 else TopologyFile).model_fields)


def _meant(path: KeyPath) -> KeyPath | None:
    key, known = str(path[-1])[:100], _known_keys(path)
    if _SYNONYMS.get(key) in known:
        return (*path[:-1], _SYNONYMS[key])
    if len(path) > 1 and key in TopologyFile.model_fields:
        return (key,)
    homes = [name for name, section in SECTIONS.items() if key in section.model_fields]
    if len(homes) == 1:
        return (homes[0], key)
    nearest = difflib.get_close_matches(key, known, n=1)
    return (*path[:-1], nearest[0]) if nearest else None


def _unknown_key(path: KeyPath, meant: KeyPath | None) -> Violation:
    if ":" in str(path[-1]):
        fix = "Put a space after the colon."
    elif meant is None:
        fix = f"Keys here: {', '.join(_known_keys(path))}. Engine flags go in `args`."
    elif meant[:-1] == path[:-1]:
        fix = f"Did you mean `{meant[-1]}`?"
    else:
        fix = (
            f"It belongs under `{meant[0]}`." if len(meant) > 1 else "It belongs at the top level."
        )
    return Violation(path, "unknown key", fix)


def _explain(path: KeyPath, details: ErrorDetails) -> tuple[str, str]:
    kind, context = details["type"], details.get("ctx", {})
    got = f"got {spellings.describe(details['input'])}"
    if path == ("version",):
        return f"this pdserve reads format version 1, {got}", "Upgrade pdserve."
    match kind:
        case "missing":
            return "is required", "Name a Hugging Face model or a local folder."
        case "value_error":
            return str(context["error"]), ""
        case "literal_error":
            return f"unknown {path[-1]}: expected {context['expected']}, {got}", ""
        case "greater_than_equal":
            bound = "must not be negative" if context["ge"] == 0 else f"must be >= {context['ge']}"
        case "greater_than":
            bound = "must be above 0"
        case "less_than_equal":
            bound = f"must be <= {context['le']}"
        case "too_long":
            return f"longer than the limit of {context['max_length']} items", ""
        case "model_type":
            example = "{count: 2}" if path[0] in list(Role) else "{key: value}"
            return f"expected a mapping, {got}", f"Write `{path[0]}: {example}`."
        case _:
            expected = {"int": "a whole number", "bool": "true or false", "tuple": "a list"}
            return f"expected {expected.get(kind.partition('_')[0], 'a number')}, {got}", ""
    return f"out of range: {bound}, got {details['input']!s:.40}", ""


def _freeze(file: TopologyFile, workers: list[WorkerSpec]) -> SingleNodeTopology:
    by_role: dict[str, Any] = {}
    for role in Role:
        by_role[f"{role}_workers"] = tuple(worker for worker in workers if worker.role is role)
        by_role[f"{role}_extra_server_args"] = file.role(role).args
        by_role[f"{role}_env"] = tuple(file.role(role).env.items())
    implementation = file.router.implementation
    if implementation == "auto":
        mixed = by_role["decode_workers"] and by_role["direct_workers"]
        implementation = "smg" if mixed else "sglang-router"
    can_fork = file.device == "cpu" and file.engine == "sglang"
    return SingleNodeTopology(
        model_path=file.model,
        model_name=file.name or file.model.rstrip("/").rpartition("/")[2] or "model",
        revision=file.revision,
        transfer_backend=file.transfer.backend,
        force_rdma=file.transfer.force_rdma,
        ib_device=file.transfer.ib_device,
        trust_remote_code=file.trust_remote_code,
        extra_server_args=file.args,
        env=tuple(file.env.items()),
        device=file.device,
        engine=file.engine,
        launcher=(file.launcher or "fork") if can_fork else "exec",
        spare=file.spare and file.engine == "sglang",
        total_gpu_budget=file.gpu_budget,
        router_host=file.router.host,
        router_port=file.router.port,
        router_implementation=implementation,
        router_args=file.router.args,
        timeouts=Timeouts(**dict(file.timeouts)),
        health=Health(**dict(file.health)),
        **by_role,
    )
