"""A model's files, wherever they are: a folder here, or a repository on the hub."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from pdserve.sizing.errors import UnreadableModelError, damaged

_MAX_FILES = 20_000


@dataclass(kw_only=True)
class Repository:
    name: str
    sizes: dict[str, int | None]  # by path within the repository
    root: Path | None = None  # where those files that are on this machine lie
    licence: str | None = None
    gated: bool | None = None
    notes: list[str] = field(default_factory=list)

    def where(self, file: str) -> str:
        return f"{self.name.rstrip('/')}/{file}"

    def path(self, file: str) -> Path | None:
        """None unless the file is on this machine."""
        return self.root / file if self.root and os.path.isfile(self.root / file) else None  # noqa: PTH113 - never raises

    def size(self, file: str) -> int | None:
        return self.sizes.get(file)

    def affords(self, size: int) -> bool:
        """Whether so many more bytes may be read."""
        return True

    def read(self, file: str, start: int, length: int) -> bytes:
        """Shorter than `length` only at the end of the file."""
        if not (path := self.path(file)):
            raise damaged(self.where(file), "it is not a regular file")
        try:
            with path.open("rb") as stream:
                stream.seek(start)
                return stream.read(length)
        except OSError as error:
            raise UnreadableModelError(f"cannot read {path}: {error.strerror}") from None

    def read_whole(self, file: str, limit: int) -> bytes:
        too_long = (self.sizes.get(file) or 0) > limit
        if too_long or len(data := self.read(file, 0, limit + 1)) > limit:
            raise damaged(self.where(file), f"it is over {limit >> 20} MiB, which no such file is")
        return data


def folder(root: Path, name: str, *, depth: int = 1) -> Repository:
    """GGUF repositories keep a split quantisation in a folder of its own, so look one down."""
    try:
        return Repository(name=name, root=root, sizes=dict(_listing(root, depth)))
    except OSError as error:
        raise UnreadableModelError(f"cannot read {root}: {error.strerror}") from None


def _listing(root: Path, depth: int) -> Mapping[str, int]:
    sizes: dict[str, int] = {}
    with os.scandir(root) as entries:
        for entry, _ in zip(entries, range(_MAX_FILES), strict=False):
            if entry.name.startswith("."):
                continue
            if entry.is_file():
                sizes[entry.name] = entry.stat().st_size
            elif depth and entry.is_dir() and os.access(entry, os.R_OK | os.X_OK):
                inner = _listing(root / entry.name, depth - 1)
                sizes |= {f"{entry.name}/{file}": size for file, size in inner.items()}
    return sizes
