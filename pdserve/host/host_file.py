"""An inventory as JSON: what `doctor --json` prints, or a short one written by hand."""

import dataclasses
import difflib
import json
import re
import typing
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pdserve.errors import UsageError
from pdserve.host.inventory import Gpu, Inventory, Link

MAX_BYTES = 4 << 20
MAX_GPUS = 256

_FIX = (
    "Save `pdserve doctor --json` on that host, or write one such as "
    '{"gpus": [{"name": "H100", "memory": "80GB", "count": 8}]}.'
)
_SIZE = re.compile(r"([0-9]{1,9}(?:\.[0-9]{1,9})?)\s*([MGT])(?:i?B|i)?", re.I)
_LINKS = {link.lower(): link for link in Link} | {"nvlink": Link.NVLINK}
_KINDS = {int: "a whole number", float: "a number", str: "text", bool: "true or false"}


class _WrongError(Exception):
    def __init__(self, key: str, message: str) -> None:
        super().__init__(f"{key.lstrip('.')}: {message}" if key else message)


def to_json(inventory: Inventory) -> dict[str, Any]:
    return dict(json.loads(json.dumps(dataclasses.asdict(inventory))))


def read(path: str | Path) -> Inventory:
    """Raises `UsageError`, which names the key at fault."""
    try:
        return _inventory(_parse(Path(path)))
    except _WrongError as error:
        raise UsageError(f"{path}: {error}\n  {_FIX}") from None


def _parse(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise _WrongError("", f"cannot read the file: {error.strerror}") from None
    if len(raw) > MAX_BYTES:
        raise _WrongError("", f"larger than the limit of {MAX_BYTES >> 20} MiB")
    try:
        # Text copied from a web page has no-break spaces.
        text = raw.decode(json.detect_encoding(raw)).replace("\N{NO-BREAK SPACE}", " ")
        return json.loads(text, object_pairs_hook=_mapping)
    except json.JSONDecodeError as error:
        raise _WrongError(f"line {error.lineno}", f"not valid JSON: {error.msg}") from None
    except UnicodeDecodeError:
        raise _WrongError("", "not UTF-8 or UTF-16 text") from None
    except (RecursionError, ValueError):
        raise _WrongError("", "nested too deeply, or holds too long a number") from None


def _mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise _WrongError("", f"the key {key[:60]!r} is given twice")
    return dict(pairs)


def _fields(data: Any, key: str) -> dict[str, Any]:
    """Field names in any letter case. A null is a field left out."""
    if not isinstance(data, dict):
        raise _WrongError(key, f"expected an object, not {_shown(data)}")
    return _mapping([(k.strip().lower(), v) for k, v in data.items() if v is not None])


def _shown(value: Any) -> str:
    if isinstance(value, dict | list):
        return "an object" if isinstance(value, dict) else "a list"
    return json.dumps(value)[:60]


def _inventory(document: Any) -> Inventory:
    data = _fields(document, "")
    data = _fields(data["inventory"], "inventory") if "inventory" in data else data
    if (version := _value(int, data.get("format", 1), "format")) != Inventory.format:
        raise _WrongError("format", f"is {version}, and this pdserve reads {Inventory.format}")
    if not isinstance(data.get("gpus"), list):
        raise _WrongError("gpus", "expected a list of GPUs")
    gpus = sorted(_gpus(data.pop("gpus")), key=lambda gpu: gpu.id)
    if [gpu.id for gpu in gpus] != list(range(len(gpus))):
        raise _WrongError("gpus", f"ids must run from 0 to {len(gpus) - 1}, each once")
    inventory: Inventory = _value(Inventory, data, "")
    for gpu in gpus:
        for other, link in gpu.links.items():
            if other == gpu.id or not 0 <= other < len(gpus):
                raise _WrongError("gpus", f"GPU {gpu.id} has a link to {other}, no other GPU's id")
            if gpus[other].links.setdefault(gpu.id, link) is not link:
                raise _WrongError("gpus", f"GPUs {gpu.id} and {other} disagree on their link")
        for name in gpu.nics.keys() - {nic.name for nic in inventory.rdma}:
            raise _WrongError("gpus", f"GPU {gpu.id} names {name!r}, which is not under `rdma`")
    return dataclasses.replace(inventory, gpus=tuple(gpus))


def _gpus(entries: list[Any]) -> Iterator[Gpu]:
    """Takes `memory` with a unit and `count`, and supplies ids."""
    total = 0
    for index, entry in enumerate(entries):
        key = f"gpus[{index}]"
        data = _fields(entry, key)
        count = _value(int, data.pop("count", 1), f"{key}.count")
        if not 1 <= count <= MAX_GPUS - total:
            raise _WrongError(key, f"a count is at least 1, and a host has at most {MAX_GPUS} GPUs")
        if ("memory" in data) == ("memory_bytes" in data):
            raise _WrongError(key, "give one of `memory` and `memory_bytes`")
        if "memory" in data:
            data["memory_bytes"] = _size(data.pop("memory"), f"{key}.memory")
        for id_ in range(total, total + count):
            gpu = _value(Gpu, {"id": id_, **data}, key)
            if 0 < gpu.memory_bytes < 1 << 24:
                raise _WrongError(key, f"{gpu.memory_bytes} bytes of memory is too few for a GPU")
            yield dataclasses.replace(gpu, cuda_name=gpu.cuda_name or str(gpu.id))
        total += count


def _size(value: Any, key: str) -> int:
    """An "80GB" card has 80 GiB."""
    if not isinstance(value, str) or not (size := _SIZE.fullmatch(value.strip())):
        raise _WrongError(key, f'expected a size with its unit, as "80GB", not {_shown(value)}')
    return int(float(size[1]) * 1024 ** (2 + "MGT".index(size[2].upper())))


def _value(kind: Any, value: Any, key: str) -> Any:
    """`value` as the annotation `kind`. The depth is that of the types, not of the file."""
    origin, args = typing.get_origin(kind), typing.get_args(kind)
    if type(None) in args:
        return _value(args[0], value, key)
    if origin is tuple and isinstance(value, list):
        return tuple(_value(args[0], item, f"{key}[{i}]") for i, item in enumerate(value))
    if origin is dict and isinstance(value, dict):
        pairs = ((_value(args[0], name, key), item) for name, item in value.items())
        return {name: _value(args[1], item, f"{key}.{name}") for name, item in pairs}
    if origin:
        shape = "a list" if origin is tuple else "an object"
        raise _WrongError(key, f"expected {shape}, not {_shown(value)}")
    if kind is Link:
        name = _scalar(str, value, key).lower().rstrip("0123456789")  # nvidia-smi prints NV18
        if name not in _LINKS:
            raise _WrongError(key, f"expected one of {', '.join(Link)}, not {_shown(value)}")
        return _LINKS[name]
    return _scalar(kind, value, key) if kind in _KINDS else _record(kind, value, key)


def _record(kind: Any, value: Any, key: str) -> Any:
    data, fields = _fields(value, key), {field.name: field for field in dataclasses.fields(kind)}
    for name in sorted(data.keys() - fields.keys()):
        near = "".join(f"; did you mean `{n}`?" for n in difflib.get_close_matches(name, fields, 1))
        raise _WrongError(key, f"unknown key {name[:60]!r}{near}")
    for name, field in fields.items():
        if name not in data and field.default is field.default_factory:  # both MISSING
            raise _WrongError(key, f"`{name}` is missing")
    return kind(**{name: _value(fields[name].type, v, f"{key}.{name}") for name, v in data.items()})


def _scalar(kind: type, value: Any, key: str) -> Any:
    if isinstance(value, str):
        value = value.strip()
        if kind is str and value.isprintable():
            return value.upper() if key.endswith(".state") else value
        if kind is bool:
            value = {"true": True, "false": False}.get(value.lower(), value)
        elif kind is not str and re.fullmatch(r"-?[0-9]{1,20}(\.[0-9]{1,9})?", value):
            value = float(value) if "." in value else int(value)
    if type(value) is kind is bool:
        return value
    if kind in (int, float) and type(value) in (int, float):
        if not (0 <= value < 1 << 64 or (value == -1 and key.endswith("memlock_bytes"))):
            raise _WrongError(key, f"{_shown(value)} is out of range")
        if kind is float or value == int(value):
            return kind(value)
    raise _WrongError(key, f"expected {_KINDS[kind]}, not {_shown(value)}")
