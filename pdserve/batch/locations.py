"""A file or folder, local or in any store that fsspec knows."""

import contextlib
import os
import posixpath
import re
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Self

import fsspec
from fsspec.implementations.local import LocalFileSystem

from pdserve.errors import PdserveError, UsageError
from pdserve.host.extras import install_command

_PRIVATE = re.compile(r"(?<=://)[^/@]*@|\?.*")  # a password, or a signature


class StoreError(PdserveError):
    """A store failed. Each has exceptions of its own, so they are all turned into this."""


def is_url(text: str) -> bool:
    return "://" in text


def printable(url: str) -> str:
    return _PRIVATE.sub("", url) if is_url(url) else url


@dataclass(frozen=True)
class Location:
    fs: Any
    path: str
    name: str  # for messages

    @classmethod
    def at(cls, url: str) -> Self:
        if not is_url(url):  # fsspec would read a meaning into `::` or `data:`
            return cls(LocalFileSystem(), os.path.realpath(os.path.expanduser(url)), url)  # noqa: PTH111
        try:
            fs, path = fsspec.url_to_fs(url, use_listings_cache=False)
        except Exception as error:
            lacks_s3 = isinstance(error, ImportError) and url.startswith(("s3:", "s3a:"))
            fix = f"Run: {install_command('s3')}" if lacks_s3 else ""
            said = f"cannot use {printable(url)}: {error}\n  {fix}"
            raise UsageError(said.rstrip()) from None
        return cls(fs, path, printable(url))

    @property
    def local(self) -> Path | None:
        return Path(self.path) if isinstance(self.fs, LocalFileSystem) else None

    @property
    def compression(self) -> str | None:
        found: str | None = fsspec.utils.infer_compression(self.path)
        return found

    def __truediv__(self, child: str) -> "Location":
        return self.suffixed(f"/{child}")

    def suffixed(self, suffix: str) -> "Location":
        return Location(self.fs, self.path + suffix, self.name + suffix)

    @contextlib.contextmanager
    def trying(self, verb: str) -> Iterator[None]:
        try:
            yield
        except PdserveError:
            raise
        except Exception as error:
            missing = isinstance(error, FileNotFoundError) and "it does not exist"
            why = getattr(error, "strerror", None) or missing or str(error) or type(error).__name__
            why = str(why).replace(self.path, self.name)
            raise StoreError(f"cannot {verb} {self.name}: {why}") from None

    def kind(self) -> str | None:
        """`file`, `directory` or `other`. None if there is nothing."""
        with self.trying("look at"):
            try:
                if self.local is None:
                    return str(self.fs.info(self.path)["type"])
                mode = self.local.stat().st_mode
            except FileNotFoundError:
                return None
        return "file" if stat.S_ISREG(mode) else "directory" if stat.S_ISDIR(mode) else "other"

    def children(self) -> list[str]:
        with self.trying("list"):
            try:
                paths = self.fs.ls(self.path, detail=False)
            except FileNotFoundError:
                return []
        return [posixpath.basename(path.rstrip("/")) for path in paths]

    def read(self) -> bytes:
        with self.trying("read"):
            return bytes(self.fs.cat_file(self.path))

    @contextlib.contextmanager
    def reading(self) -> Iterator[IO[bytes]]:
        """Decompressed, if the name says so."""
        with (
            self.trying("read"),
            fsspec.core.OpenFile(self.fs, self.path, "rb", self.compression) as file,
        ):
            yield file

    @contextlib.contextmanager
    def writing(self, compression: str | None = None) -> Iterator[IO[bytes]]:
        """Not atomic: write under a name that nobody reads, then `move_to` the real one."""
        with self.trying("write"):
            with fsspec.core.OpenFile(self.fs, self.path, "wb", compression) as file:
                yield file
            self.sync()

    def sync(self) -> None:
        if self.local:
            _sync(self.local)

    def move_to(self, other: "Location") -> None:
        with other.trying("write"):
            if self.local and other.local:
                self.local.replace(other.local)
                _sync(other.local.parent)
            elif self.fs.async_impl:  # an object store, whose `mv` takes `[` and `*` for patterns
                self.fs.cp_file(self.path, other.path)
                self.fs.rm_file(self.path)
            else:
                self.fs.mv(self.path, other.path)

    def write(self, data: bytes) -> None:
        """A reader, or a crash, finds all of it or none."""
        draft = self.suffixed(".part")
        with draft.writing() as file:
            file.write(data)
        draft.move_to(self)

    def remove(self) -> None:
        with self.trying("remove"), contextlib.suppress(FileNotFoundError):
            self.fs.rm_file(self.path)


def _sync(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
