"""How two topologies differ, in words. Values in `env` and `args` are never quoted."""

from collections.abc import Iterator
from typing import Any

from pdserve.topology.document import Keys, host_keys, model_keys
from pdserve.topology.model import Role, SingleNodeTopology, Topology


def shape(model: SingleNodeTopology) -> str:
    sides = ((role, model.workers_of(role)) for role in Role)
    return ", ".join(
        f"{len(workers)} {role}" + (f" x tp {tp}" if (tp := workers[0].tp_size) > 1 else "")
        for role, workers in sides
        if workers
    )


def differences(old: Topology, new: Topology) -> list[str]:
    was, now = ({model.model_name: model for model in each.models} for each in (old, new))
    lines = [f"- {name}: {shape(model)}" for name, model in was.items() if name not in now]
    for name, model in now.items():
        if name in was:
            changed = _changed(model_keys(was[name]), model_keys(model), "")
            lines += [f"~ {name}: {line}" for line in changed]
        else:
            lines.append(f"+ {name}: {shape(model)}")
    return lines + [f"~ {line}" for line in _changed(host_keys(old), host_keys(new), "")]


def _changed(old: Keys, new: Keys, at: str) -> Iterator[str]:
    for key in old | new:
        before, after = old.get(key), new.get(key)
        if before == after:
            continue
        if key == "env":
            before, after = before or {}, after or {}
            names = [name for name in before | after if before.get(name) != after.get(name)]
            yield f"{at}env differs in {', '.join(names)}"
        elif key == "args":
            before, after = _flags(before or []), _flags(after or [])
            names = [name for name in before | after if before.get(name) != after.get(name)]
            yield f"{at}args differ in {', '.join(names) or 'their order'}"
        elif isinstance(before, dict) or isinstance(after, dict):
            absent = (
                {"count": 0, "tp": (before or after or {}).get("tp")} if key in list(Role) else {}
            )
            yield from _changed(absent | (before or {}), absent | (after or {}), f"{at}{key}.")
        else:
            yield f"{at}{key} {_shown(before)} -> {_shown(after)}"


def _flags(words: list[str]) -> dict[str, list[str]]:
    flags: dict[str, list[str]] = {}
    for word in words:
        if word.startswith("--") or not flags:
            values = flags.setdefault(word.partition("=")[0], [])
        values.append(word)
    return flags


def _shown(value: Any) -> str:
    return "default" if value is None else str(value)
