"""Holds plain data against the schema, and words what does not match."""

import difflib
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from pdserve.topology import spellings
from pdserve.topology.model import Role
from pdserve.topology.rules import Violation
from pdserve.topology.schema import SECTIONS, ModelSection, TopologyFile
from pdserve.topology.yaml_file import KeyPath

S = TypeVar("S", bound=ModelSection)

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


def parse(kind: type[S], data: dict[str, Any]) -> tuple[S, list[Violation], list[KeyPath]]:
    """Bad values are set aside, and listed last, so that the rules can still look at the rest."""
    try:
        return kind.model_validate(data), [], []
    except ValidationError as error:
        errors = error.errors()
    rest = {key: dict(item) if isinstance(item, dict) else item for key, item in data.items()}
    violations, refused = [], []
    for details in errors:
        path = details["loc"][: 2 if details["loc"][0] in SECTIONS else 1]
        (rest if len(path) == 1 else rest[str(path[0])]).pop(str(path[-1]), None)
        if details["type"] == "extra_forbidden":
            meant = _meant(path)
            violations.append(_unknown_key(kind, path, meant))
            refused += [meant] if meant else []
        else:
            violations.append(Violation(path, *_explain(path, details)))
            refused.append(path)
    if "model" not in data and refused.count(("model",)) > 1:  # misspelt, and reported as that
        violations = [violation for violation in violations if violation.path != ("model",)]
    return kind.model_validate({"model": "unknown"} | rest), violations, refused


def _known_keys(path: KeyPath, kind: type[ModelSection] = TopologyFile) -> list[str]:
    return list((SECTIONS[str(path[0])] if len(path) > 1 else kind).model_fields)


def _meant(path: KeyPath) -> KeyPath | None:
    key, known = str(path[-1])[:100], _known_keys(path)
    if _SYNONYMS.get(key) in known:
        return (*path[:-1], _SYNONYMS[key])
    if len(path) > 1 and key in TopologyFile.model_fields:
        return (key,)
    homes = [name for name, section in SECTIONS.items() if key in section.model_fields]
    if len(homes) == 1 or key == "port":
        return (homes[0], key)
    nearest = difflib.get_close_matches(key, known, n=1)
    return (*path[:-1], nearest[0]) if nearest else None


def _unknown_key(kind: type[ModelSection], path: KeyPath, meant: KeyPath | None) -> Violation:
    if ":" in str(path[-1]):
        fix = "Put a space after the colon."
    elif meant is None:
        fix = f"Keys here: {', '.join(_known_keys(path, kind))}. Engine flags go in `args`."
    elif meant == path:  # a key of the host, in one of its models
        fix = "It belongs at the top level."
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
