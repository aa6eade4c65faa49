"""Bytes in memory that init keeps: a write that is cut short leaves the last one readable."""

import os
import struct
import zlib

from pdserve.process.init_link import InitLink

_HEAD = struct.Struct("<QQI")  # number, length, checksum


class DoubleBuffer:
    """It is never on a disk, so a full one cannot stop it, and no secret is left on one."""

    def __init__(self, init: InitLink, name: str) -> None:
        self._fds = []
        for half in (f"{name}-0", f"{name}-1"):
            if (fd := init.fds.get(half)) is None:
                init.keep(half, fd := os.memfd_create(half))
            self._fds.append(fd)
        self._number, self.content = max(map(_read, self._fds))

    def write(self, content: bytes) -> None:
        if content != self.content:
            self._number, self.content = self._number + 1, content
            head = _HEAD.pack(self._number, len(content), zlib.crc32(content))
            os.pwrite(self._fds[self._number % 2], head + content, 0)


def _read(fd: int) -> tuple[int, bytes]:
    number, length, checksum = _HEAD.unpack(os.pread(fd, _HEAD.size, 0).ljust(_HEAD.size, b"\0"))
    content = os.pread(fd, min(length, os.fstat(fd).st_size), _HEAD.size)
    return (number, content) if zlib.crc32(content) == checksum else (0, b"")
