"""One archive for a bug report."""

import collections
import io
import os
import tarfile
import time
from collections.abc import Collection, Mapping
from pathlib import Path

from pdserve.diagnosis import sources
from pdserve.diagnosis.redaction import redact
from pdserve.engine.logs import plain
from pdserve.errors import UsageError

FOLDER = "pdserve-bundle"
_FILE_BYTES = 2 << 20
_ALL_BYTES = 24 << 20


def write(
    output: Path, texts: Mapping[str, str], files: Mapping[str, Path], secrets: Collection[str]
) -> list[str]:
    """Returns the names in it. Of a long file it has the beginning and the end."""
    limit = min(_FILE_BYTES, _ALL_BYTES // max(1, len(files)))
    contents = {**texts, **{name: _excerpt(path, limit) for name, path in files.items()}}
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz", compresslevel=6) as archive:
        for name, text in contents.items():
            data = redact(text, secrets).encode(errors="replace")
            member = tarfile.TarInfo(f"{FOLDER}/{name}")
            member.size, member.mode, member.mtime = len(data), 0o600, int(time.time())
            archive.addfile(member, io.BytesIO(data))
    try:
        fd = os.open(output, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except OSError as error:
        raise UsageError(
            f"cannot create {output}: {error.strerror}\n  Name a new file with --output."
        ) from None
    try:
        with os.fdopen(fd, "wb") as file:
            file.write(packed.getvalue())
    except BaseException:
        output.unlink()
        raise
    return list(contents)


def _excerpt(path: Path, limit: int) -> str:
    head, tail, total = b"", collections.deque[bytes](), 0
    kept = 0
    try:
        for block in sources.blocks(path):
            total += len(block)
            room = max(0, limit // 4 - len(head))
            head += block[:room]
            tail.append(block[room:])
            kept += len(tail[-1])
            while kept - len(tail[0]) >= limit:
                kept -= len(tail.popleft())
    except (OSError, UsageError) as error:
        return f"[not read: {error}]\n"
    end = b"".join(tail)
    if total > limit:
        # Whole lines only, since half a secret would not be recognised.
        head, end = head.rpartition(b"\n")[0], end[len(head) - limit :].partition(b"\n")[2]
        head += b"\n[%d bytes left out]\n" % (total - len(head) - len(end))
    return plain((head + end).decode(errors="replace"))
