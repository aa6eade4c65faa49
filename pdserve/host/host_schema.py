"""What a host file may hold: the fields of `Inventory`, in the spellings that people write."""

import dataclasses
import difflib
import functools
import json
import re
import typing
from collections import Counter
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    Strict,
    TypeAdapter,
    ValidationError,
    create_model,
)

from pdserve.host.inventory import Inventory, Link, RdmaPort


class HostFileError(ValueError):
    def __init__(self, key: str, message: str) -> None:
        super().__init__(f"{key.lstrip('.')}: {message}" if key else message)


def shown(value: Any) -> str:
    if isinstance(value, dict | list):
        return "an object" if isinstance(value, dict) else "a list"
    return json.dumps(value)[:60]


def mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise HostFileError("", f"the key {key[:60]!r} is given twice")
    return dict(pairs)


def fields(data: Any, key: str = "") -> dict[str, Any]:
    """Field names in any letter case. A null is a field left out."""
    if not isinstance(data, dict):
        raise HostFileError(key, f"expected an object, not {shown(data)}")
    return mapping([(k.strip().lower(), v) for k, v in data.items() if v is not None])


def _number(value: Any) -> Any:
    """In quotes or not, and `8.0` is whole."""
    if isinstance(value, str) and re.fullmatch(r"-?[0-9]{1,20}(\.[0-9]{1,9})?", value.strip()):
        value = float(value) if "." in value else int(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _truth(value: Any) -> Any:
    words = {"true": True, "false": False}
    return words.get(value.strip().lower(), value) if isinstance(value, str) else value


def _printable(text: str) -> str:
    if not text.strip().isprintable():
        raise ValueError(f"expected text, not {shown(text.strip())}")
    return text.strip()


def _link(text: str) -> Link:
    links = {link.lower(): link for link in Link} | {"nvlink": Link.NVLINK}
    if (name := text.lower().rstrip("0123456789")) not in links:  # nvidia-smi prints NV18
        raise ValueError(f"expected one of {', '.join(Link)}, not {shown(text)}")
    return links[name]


_Text = Annotated[str, Strict(), AfterValidator(_printable)]
_SCALARS: dict[Any, Any] = {
    int: Annotated[int, Strict(), Field(ge=0, lt=1 << 64), BeforeValidator(_number)],
    float: Annotated[float, Strict(), Field(ge=0, lt=1 << 64), BeforeValidator(_number)],
    bool: Annotated[bool, Strict(), BeforeValidator(_truth)],
    str: _Text,
    Link: Annotated[_Text, AfterValidator(_link)],
}
_SPECIAL: dict[tuple[Any, str], Any] = {
    (RdmaPort, "state"): Annotated[_Text, AfterValidator(str.upper)],
    (Inventory, "memlock_bytes"): Annotated[
        int, Strict(), Field(ge=-1, lt=1 << 64), BeforeValidator(_number)
    ],
}
# By pydantic's type of error.
_EXPECTED = {
    "int_type": "a whole number",
    "float_type": "a number",
    "string_type": "text",
    "bool_type": "true or false",
    "tuple_type": "a list",
    "dict_type": "an object",
}


def validate(kind: Any, value: Any, key: str) -> Any:
    """`value` as a `kind`. Raises `HostFileError` for the first thing wrong with it."""
    try:
        return _adapter(kind).validate_python(value)
    except ValidationError as errors:
        error = errors.errors()[0]
    path, given = list(error["loc"]), shown(error["input"])
    if path[-1:] == ["[key]"]:
        del path[-2:]
    if error["type"] == "missing":
        message = f"`{path.pop()}` is missing"
    elif error["type"] in _EXPECTED:
        message = f"expected {_EXPECTED[error['type']]}, not {given}"
    elif error["type"] in ("greater_than_equal", "less_than"):
        message = f"{given} is out of range"
    else:
        message = error["msg"].removeprefix("Value error, ")
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)
    raise HostFileError(key + "".join(steps), message)


@functools.cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(_written(kind))


def _written(kind: Any) -> Any:
    """The annotation that takes a `kind` as people write it."""
    origin, args = typing.get_origin(kind), typing.get_args(kind)
    if type(None) in args:
        return _written(args[0])
    if origin:
        return origin[tuple(arg if arg is ... else _written(arg) for arg in args)]
    return _SCALARS.get(kind) or _model(kind)


def _model(kind: Any) -> Any:
    declared: dict[str, Any] = {
        field.name: (
            _SPECIAL.get((kind, field.name)) or _written(field.type),
            ... if field.default is field.default_factory else None,  # required if both are MISSING
        )
        for field in dataclasses.fields(kind)
    }

    def known(value: Any) -> dict[str, Any]:
        data = fields(value)
        for name in sorted(data.keys() - declared.keys()):
            near = (f"; did you mean `{n}`?" for n in difflib.get_close_matches(name, declared, 1))
            raise ValueError(f"unknown key {name[:60]!r}{''.join(near)}")
        return data

    def build(model: Any) -> Any:
        return kind(**{name: getattr(model, name) for name in model.model_fields_set})

    model = create_model(kind.__name__, **declared)
    return Annotated[model, BeforeValidator(known), AfterValidator(build)]
