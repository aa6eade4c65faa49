"""Turns paths into blocks of UTF-8, however the logs were saved."""

import codecs
import contextlib
import io
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, cast

from pdserve import encoding
from pdserve.errors import UsageError

STDIN = Path("-")
MAX_FILES = 2000
BLOCK = 1 << 18
_ARCHIVES = (b"PK\x03\x04", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ\0", b"BZh91AY")
# A deployment's or a model's folder holds more than logs.
_NOT_LOGS = (".json", ".jsonl", ".yaml", ".yml", ".toml", ".md", ".py", ".sh", ".safetensors")


def expand(paths: Sequence[Path]) -> list[Path]:
    """Each file once. A folder stands for the logs under it."""
    found: dict[object, Path] = {}
    for path in paths:
        for file in _under(path) if path != STDIN and path.is_dir() else [path]:
            found.setdefault(os.path.realpath(file), file)
            if len(found) > MAX_FILES:
                raise UsageError(f"more than {MAX_FILES:,} files\n  Name the logs themselves.")
    if paths and not found:
        raise UsageError(f"there are no logs in {paths[0]}\n  Name the files, or another folder.")
    return list(found.values())


def _under(folder: Path) -> list[Path]:
    files: list[Path] = []
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        paths = (Path(parent, name) for name in sorted(names) if not name.startswith("."))
        files += (p for p in paths if p.suffix.lower() not in _NOT_LOGS and p.is_file())
        if len(files) > MAX_FILES:
            break
    return files


def lines_before(path: Path, offset: int) -> int:
    with path.open("rb") as file:
        sizes = (min(BLOCK, offset - at) for at in range(0, offset, BLOCK))
        return sum(file.read(size).count(b"\n") for size in sizes)


def blocks(path: Path, offset: int = 0) -> Iterator[bytes]:
    """Each ends with a line, unless one line is longer than a block."""
    with contextlib.ExitStack() as stack:
        file = sys.stdin.buffer if path == STDIN else stack.enter_context(path.open("rb"))
        if offset:
            file.seek(offset)
        yield from whole_lines(_as_utf8(_unpacked(cast("io.BufferedReader", file), path)))


def whole_lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    rest = b""
    for chunk in chunks:
        rest += chunk
        cut = rest.rfind(b"\n") + 1
        if not cut and len(rest) > BLOCK:
            cut = rest.rfind(b"\r") + 1 or len(rest) - 4096  # the end of a line says the most
        if cut:
            yield rest[:cut]
            rest = rest[cut:]
    if rest:
        yield rest


def _unpacked(file: io.BufferedReader, path: Path) -> Iterator[bytes]:
    head = file.peek(8)
    if head.startswith(_ARCHIVES):
        raise UsageError(f"{path} is an archive\n  Unpack it first. Only .gz is read as it is.")
    if not head.startswith(b"\x1f\x8b"):
        yield from _chunks(file)
        return
    import gzip
    import zlib

    try:
        with gzip.GzipFile(fileobj=file) as packed:
            # read1 gives what there is, so an archive that was cut short is read up to the cut.
            yield from iter(lambda: packed.read1(BLOCK), b"")
    except EOFError:
        return
    except (zlib.error, gzip.BadGzipFile) as error:
        raise UsageError(f"{path} is damaged: {error}\n  Copy it again.") from None


def _chunks(file: IO[bytes]) -> Iterator[bytes]:
    return iter(lambda: file.read(BLOCK), b"")


def _as_utf8(chunks: Iterator[bytes]) -> Iterator[bytes]:
    first = next(chunks, b"")
    if (charset := encoding.detect_in_log(first)).startswith("utf-8"):
        yield first.removeprefix(codecs.BOM_UTF8)
        yield from chunks
        return
    decoder = codecs.getincrementaldecoder(charset)("replace")
    yield decoder.decode(first).encode()
    yield from (decoder.decode(chunk).encode() for chunk in chunks)
