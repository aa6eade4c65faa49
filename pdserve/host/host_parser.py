"""A host file's bytes as an inventory: its short forms, and the rules between its GPUs."""

import dataclasses
import json
from collections.abc import Iterator
from typing import Any

from pdserve import encoding, quantities
from pdserve.host.host_schema import HostFileError, fields, mapping, shown, validate
from pdserve.host.inventory import Gpu, Inventory

MAX_GPUS = 256


def parse(raw: bytes) -> Inventory:
    """Raises `HostFileError`."""
    return _inventory(_document(raw))


def _document(raw: bytes) -> Any:
    try:
        # Text copied from a web page has no-break spaces.
        text = encoding.decode(raw).replace("\N{NO-BREAK SPACE}", " ")
        return json.loads(text, object_pairs_hook=mapping)
    except json.JSONDecodeError as error:
        raise HostFileError(f"line {error.lineno}", f"not valid JSON: {error.msg}") from None
    except UnicodeDecodeError:
        raise HostFileError("", "not UTF-8 or UTF-16 text") from None
    except HostFileError:
        raise
    except (RecursionError, ValueError):
        raise HostFileError("", "nested too deeply, or holds too long a number") from None


def _inventory(document: Any) -> Inventory:
    data = fields(document, "")
    data = fields(data["inventory"], "inventory") if "inventory" in data else data
    if (version := validate(int, data.get("format", 1), "format")) != Inventory.format:
        raise HostFileError("format", f"is {version}, and this pdserve reads {Inventory.format}")
    if not isinstance(data.get("gpus"), list):
        raise HostFileError("gpus", "expected a list of GPUs")
    gpus = sorted(_gpus(data.pop("gpus")), key=lambda gpu: gpu.id)
    if [gpu.id for gpu in gpus] != list(range(len(gpus))):
        raise HostFileError("gpus", f"ids must run from 0 to {len(gpus) - 1}, each once")
    inventory: Inventory = validate(Inventory, data, "")
    for gpu in gpus:
        for other, link in gpu.links.items():
            if other == gpu.id or not 0 <= other < len(gpus):
                raise HostFileError(
                    "gpus", f"GPU {gpu.id} has a link to {other}, no other GPU's id"
                )
            if gpus[other].links.setdefault(gpu.id, link) is not link:
                raise HostFileError("gpus", f"GPUs {gpu.id} and {other} disagree on their link")
        for name in gpu.nics.keys() - {nic.name for nic in inventory.rdma}:
            raise HostFileError("gpus", f"GPU {gpu.id} names {name!r}, which is not under `rdma`")
    return dataclasses.replace(inventory, gpus=tuple(gpus))


def _gpus(entries: list[Any]) -> Iterator[Gpu]:
    """Takes `memory` with a unit and `count`, and supplies ids."""
    total = 0
    for index, entry in enumerate(entries):
        key = f"gpus[{index}]"
        data = fields(entry, key)
        count = validate(int, data.pop("count", 1), f"{key}.count")
        if not 1 <= count <= MAX_GPUS - total:
            raise HostFileError(
                key, f"a count is at least 1, and a host has at most {MAX_GPUS} GPUs"
            )
        if ("memory" in data) == ("memory_bytes" in data):
            raise HostFileError(key, "give one of `memory` and `memory_bytes`")
        if "memory" in data:
            data["memory_bytes"] = _size(data.pop("memory"), f"{key}.memory")
        for id_ in range(total, total + count):
            gpu = validate(Gpu, {"id": id_, **data}, key)
            if 0 < gpu.memory_bytes < 1 << 24:
                raise HostFileError(key, f"{gpu.memory_bytes} bytes of memory is too few for a GPU")
            yield dataclasses.replace(gpu, cuda_name=gpu.cuda_name or str(gpu.id))
        total += count


def _size(value: Any, key: str) -> int:
    size = quantities.parse(value, quantities.MEMORY) if isinstance(value, str) else None
    if size is None:
        raise HostFileError(key, f'expected a size with its unit, as "80GB", not {shown(value)}')
    return int(size)
