"""The items of `gateway.keys`. No error quotes a value, as a secret may be typed anywhere."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

FILE = "file:"
OWN, DEFAULT = "pdserve", "default"  # the names of our own clients, and of `router.api_key`
MAX_KEYS = 1000

_BOUNDS = {
    "priority": (-1000, 1000),
    "requests_per_minute": (1, 10**9),
    "tokens_per_minute": (1, 10**12),
}


@dataclass(frozen=True)
class TeamKey:
    name: str
    key: str  # its source: `$VARIABLE` or `file:PATH`
    priority: int = 0
    models: tuple[str, ...] = ()  # none means all
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None

    def written(self) -> dict[str, Any]:
        given = vars(self) | {"models": list(self.models)}
        return {name: value for name, value in given.items() if value}


FIELDS = tuple(each.name for each in fields(TeamKey))


def parse(value: Any) -> tuple[TeamKey, ...]:
    if not isinstance(value, list | tuple) or len(value) > MAX_KEYS:
        raise ValueError(f"expected a list of up to {MAX_KEYS} like {{name: a, key: $A_KEY}}")
    found: list[TeamKey] = []
    for number, item in enumerate(value, 1):
        try:
            found.append(_team(item, found))
        except ValueError as error:
            raise ValueError(f"item {number}: {error}") from None
    return tuple(found)


def source(value: Any) -> str:
    """A bare word is not taken for a variable, as a key in capitals would pass for one."""
    if isinstance(value, Mapping) and len(value) == 1:
        ((kind, where),) = value.items()
        value = isinstance(where, str) and f"{kind}:{where}"
    written, name = value.strip() if isinstance(value, str) else "", r"([A-Za-z_]\w{0,127})"
    if match := re.fullmatch(rf"\${name}|\$\{{{name}\}}|env: ?{name}", written, re.A):
        return f"${match[match.lastindex or 0]}"
    if match := re.fullmatch(rf"{FILE} ?([^\0\n]{{1,4096}})", written):
        return FILE + match[1]
    raise ValueError(
        "`key` must name a variable or a file, as $A_KEY and file:a.key do. "
        "The key itself does not belong here"
    )


def _team(item: Any, earlier: list[TeamKey]) -> TeamKey:
    if not isinstance(item, Mapping):
        raise ValueError("expected a mapping, such as {name: a, key: $A_KEY}")
    given = {str(k).strip().lower().replace("-", "_"): v for k, v in item.items() if v is not None}
    if given.keys() - set(FIELDS):
        raise ValueError(f"it has an unknown field. The fields are {', '.join(FIELDS)}")
    name = given.get("name")
    if not (isinstance(name, str) and re.fullmatch(r"\w[\w.@-]{0,63}", name)):
        raise ValueError("`name` must be text of up to 64 letters, digits and _.@-")
    if name in (OWN, DEFAULT, *(each.name for each in earlier)):
        raise ValueError(f"its `name` is taken, by an earlier item or as `{OWN}` or `{DEFAULT}`")
    numbers: dict[str, Any] = {k: _whole(k, v) for k, v in given.items() if k in _BOUNDS}
    models = _models(given["models"]) if "models" in given else ()
    return TeamKey(name, source(given.get("key")), models=models, **numbers)


def _whole(field: str, value: Any) -> int:
    low, high = _BOUNDS[field]
    if re.fullmatch(r"-?\d(_?\d){0,15}", str(value)) and low <= int(value) <= high:
        return int(value)
    raise ValueError(f"`{field}` must be a whole number from {low} to {high}")


def _models(value: Any) -> tuple[str, ...]:
    names = value.split(",") if isinstance(value, str) else value
    listed = isinstance(names, list | tuple) and names
    if not (listed and all(isinstance(name, str) and name.strip() for name in names)):
        raise ValueError("`models` must list served names. Leave it out to allow all")
    return tuple(name.strip() for name in names)
