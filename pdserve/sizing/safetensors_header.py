"""Counts what is in safetensors files, from their headers."""

import math
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, dataclass
from typing import Any

from pdserve.sizing.config import parse_json
from pdserve.sizing.errors import AllowanceSpentError, damaged
from pdserve.sizing.repository import Repository

MAX_HEADER = 100_000_000  # the format's own limit
_FIRST_READ = 16 << 10  # holds most headers whole
_ALL_HEADERS = 14_000_000  # beyond this, counting takes seconds and the files' sizes will do
_MAX_VALUES = 1 << 44

# Masks and tables that older checkpoints saved, and draft layers, none of which SGLang loads.
_NOT_LOADED = re.compile(
    r"\.(attn|attention)\.(masked_)?bias$|\.inv_freq$|(?:^|\.)mtp(?:_layers)?\."
)
_LAYER = re.compile(r"(?:model\.|language_model\.)+layers\.(\d{1,6})\.")
_SCALES = ("scale", "scales", "scale_inv", "scale_2", "zeros", "zero_point", "g_idx", "_shape")
_SCALES_OF_BITSANDBYTES = ("absmax", "quant_map", "__nf4", "__fp4", ".SCB")
_PACKED_BITS = {"U8": 8, "I8": 8, "I32": 32, "U32": 32}


@dataclass
class Count:
    params: int = 0
    size: int = 0
    expert_params: int = 0
    expert_size: int = 0
    float32_size: int = 0
    short_files: int = 0  # that end before their tensors do


def count(
    repository: Repository, files: Sequence[str], *, layers: int | None, bits: int | None
) -> Count | None:
    """None if the headers are too large in all. `bits` is that of a packed weight."""

    def one(file: str) -> Count:
        return _count(repository, file, layers, bits)

    middle = files[len(files) // 2]
    expected = _header_length(repository, middle, repository.read(middle, 0, 8)) * len(files)
    if expected > _ALL_HEADERS:
        return None
    pool = ThreadPoolExecutor(1 if all(map(repository.path, files)) else 16)
    try:
        return Count(*map(sum, zip(*map(astuple, pool.map(one, files)), strict=True)))
    except AllowanceSpentError:
        return None
    finally:
        pool.shutdown(cancel_futures=True)


def _header_length(repository: Repository, file: str, start: bytes) -> int:
    where, length = repository.where(file), int.from_bytes(start[:8], "little")
    if start.startswith(b"version "):
        raise damaged(where, "it is a Git LFS pointer, not the weights (`git lfs pull` gets them)")
    if length > MAX_HEADER:
        raise damaged(where, f"its header claims {length:,} bytes, so it is not safetensors")
    size = repository.size(file)
    if len(start) < 8 or (size is not None and size < 8 + length):
        raise damaged(where, "it is truncated within its header")
    return length


def _count(repository: Repository, file: str, layers: int | None, bits: int | None) -> Count:
    where, data = repository.where(file), repository.read(file, 0, _FIRST_READ)
    end = 8 + _header_length(repository, file, data)
    if len(data) < end:
        data += repository.read(file, len(data), end - len(data))
    if len(data) < end:
        raise damaged(where, "it is truncated within its header")
    header = parse_json(data[8:end], f"the header of {where}")
    header.pop("__metadata__", None)
    total, extent = Count(), 0
    for name, tensor in header.items():
        dtype, values, first, last = _entry(name, tensor, where)
        extent = max(extent, last)
        layer = _LAYER.match(name)
        if _NOT_LOADED.search(name) or (layers and layer and int(layer[1]) >= layers):
            continue
        if name.endswith(_SCALES + _SCALES_OF_BITSANDBYTES):
            values = 0
        elif bits and dtype in _PACKED_BITS:
            values = values * _PACKED_BITS[dtype] // bits
        total.params += values
        total.size += last - first
        total.float32_size += last - first if dtype == "F32" else 0
        if ".experts." in name:
            total.expert_params += values
            total.expert_size += last - first
    size = repository.size(file)
    total.short_files = size is not None and size < end + extent
    return total


def _entry(name: str, tensor: Any, where: str) -> tuple[str, int, int, int]:
    try:
        dtype, sides, (first, last) = tensor["dtype"], tensor["shape"], tensor["data_offsets"]
        numbers = (*sides, first, last)
        if len(numbers) <= 12 and all(type(number) is int and number >= 0 for number in numbers):
            values = math.prod(sides)
            # A value takes between 4 and 128 bits.
            if values <= _MAX_VALUES and values // 2 <= last - first <= values * 16:
                return str(dtype), values, first, last
    except (KeyError, TypeError, ValueError):
        pass
    raise damaged(where, f"its header has an absurd entry for {name!r:.80}")
