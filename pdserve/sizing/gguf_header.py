"""Parses a GGUF header as it is read. The `gguf` package needs the whole file on disk."""

import math
import struct
from dataclasses import dataclass, field
from typing import Any

from pdserve.sizing.errors import UnreadableModelError, damaged
from pdserve.sizing.repository import Repository

MAX_HEADER = 64 << 20
_MAX_ENTRIES = 1 << 17
_MAX_KEPT_ARRAY = 4096  # longer ones are the tokenizer's
_FIRST_READ, _LARGEST_READ = 32 << 10, 1 << 20

_STRING, _ARRAY = 8, 9
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
# By ggml's type number: the weights in a block, and its bytes.
_BLOCKS = {
    0: (1, 4),
    1: (1, 2),
    24: (1, 1),
    25: (1, 2),
    26: (1, 4),
    27: (1, 8),
    28: (1, 8),
    30: (1, 2),
    2: (32, 18),
    3: (32, 20),
    6: (32, 22),
    7: (32, 24),
    8: (32, 34),
    9: (32, 40),
    10: (256, 84),
    11: (256, 110),
    12: (256, 144),
    13: (256, 176),
    14: (256, 210),
    15: (256, 292),
    16: (256, 66),
    17: (256, 74),
    18: (256, 98),
    19: (256, 50),
    20: (32, 18),
    21: (256, 110),
    22: (256, 82),
    23: (256, 136),
    29: (256, 56),
    34: (256, 54),
    35: (256, 66),
    39: (32, 17),
    40: (64, 36),
    41: (128, 18),
}


@dataclass(frozen=True)
class Tensor:
    name: str
    values: int
    type: int

    @property
    def size(self) -> int | None:
        weights, size = _BLOCKS.get(self.type, (0, 0))
        return self.values * size // weights if weights else None


@dataclass
class Header:
    keys: dict[str, Any] = field(default_factory=dict)
    tensors: list[Tensor] = field(default_factory=list)
    length: int = 0


class Parser:
    def __init__(self, repository: Repository, file: str) -> None:
        self._repository, self._file = repository, file
        self._data = bytearray()
        self._at = 0
        self._header = Header()
        self._fill(4)
        if self._take(4) != b"GGUF":
            raise self._damaged("it does not begin as a GGUF file does")
        if (version := self._number("I")) not in (2, 3):
            raise self._damaged(
                f"it claims GGUF version {version}; 2 and 3, little-endian, are read"
            )
        self._tensors, self._keys = self._number("Q"), self._number("Q")
        if max(self._tensors, self._keys) > _MAX_ENTRIES:
            raise self._damaged(f"it claims {self._tensors:,} tensors and {self._keys:,} keys")

    def dimensions(self) -> dict[str, Any]:
        """The keys before the tokenizer's, which run to megabytes."""
        while self._keys:
            start, key = self._at, self._string()
            if key.startswith("tokenizer."):
                self._at = start
                break
            self._entry(key)
        return dict(self._header.keys)

    def whole(self) -> Header:
        while self._keys:
            self._entry(self._string())
        for _ in range(self._tensors):
            name, rank = self._string(), self._number("I")
            values = math.prod(self._number("Q") for _ in range(min(rank, 8)))
            if rank > 8 or values > 1 << 44:
                raise self._damaged(f"tensor {name!r:.80} has an absurd shape")
            self._header.tensors.append(Tensor(name, values, self._number("I")))
            self._take(8)  # its offset
        self._header.length = self._at
        return self._header

    def _entry(self, key: str) -> None:
        self._header.keys[key] = self._value(self._number("I"), depth=0)
        self._keys -= 1

    def _value(self, kind: int, depth: int) -> Any:
        if kind in _SCALARS:
            return self._number(_SCALARS[kind])
        if kind == _STRING:
            return self._string()
        if kind != _ARRAY or depth > 4:
            raise self._damaged(
                f"its header has a value of unknown type {kind}, or nests too deeply"
            )
        inner, count = self._number("I"), self._number("Q")
        if count <= _MAX_KEPT_ARRAY:
            return [self._value(inner, depth + 1) for _ in range(count)]
        if inner in _SCALARS:
            self._take(count * struct.calcsize(_SCALARS[inner]))
        elif inner == _STRING:
            self._skip_strings(count)
        else:
            raise self._damaged(f"its header has an array of {count:,} values of type {inner}")
        return None

    def _skip_strings(self, count: int) -> None:
        """Half a million of them in a large tokenizer, so this loop makes no calls of ours."""
        self._fill(self._at + 8 * count)
        length_at, data, at = struct.Struct("<Q").unpack_from, self._data, self._at
        for _ in range(count):
            if at + 8 > len(data):
                self._fill(at + 8)
            at += 8 + length_at(data, at)[0]
        self._at = at

    def _number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._take(struct.calcsize(code)))[0]

    def _string(self) -> str:
        return self._take(self._number("Q")).decode(errors="replace")

    def _take(self, length: int) -> bytearray:
        self._at += length
        self._fill(self._at)
        return self._data[self._at - length : self._at]

    def _fill(self, end: int) -> None:
        have = len(self._data)
        if end <= have:
            return
        if end > MAX_HEADER:
            raise self._damaged(f"its header claims {end:,} bytes or more, which is absurd")
        size = self._repository.sizes.get(self._file)
        if size is None or end <= size:
            ahead = min(max(have, _FIRST_READ), _LARGEST_READ)
            self._data += self._repository.read(self._file, have, max(end - have, ahead))
        if end > len(self._data):
            raise self._damaged("it is truncated within its header")

    def _damaged(self, why: str) -> UnreadableModelError:
        return damaged(self._repository.where(self._file), why)
