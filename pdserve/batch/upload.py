"""Streams a multipart upload to disk, in flat memory and off the event loop."""

import asyncio
import os
import shutil
from collections.abc import AsyncIterator
from pathlib import Path
from typing import IO

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from pdserve.batch.api_error import ApiError

LARGEST = 1 << 30
_LARGEST_FORM = 16 << 10  # all that is not the file itself
_KEEP_FREE = 256 << 20  # a full disk would cost the deployment its logs and its status
_BLOCK = 1 << 20


class Form:
    def __init__(self, boundary: bytes, file: IO[bytes]) -> None:
        self.fields: dict[str, bytes] = {}
        self.filename: str | None = None
        self.size = 0
        self.whole = False
        self._file = file
        self._header = self._disposition = b""
        self._part = ""
        self._other = 0
        self.parser = MultipartParser(
            boundary,
            {
                "on_header_field": self._on_header,
                "on_header_value": self._on_header,
                "on_header_end": self._on_header_end,
                "on_headers_finished": self._on_part,
                "on_part_data": self._on_data,
                "on_end": lambda: setattr(self, "whole", True),
            },
        )

    def _small(self, data: bytes) -> bytes:
        self._other += len(data) + 1
        if self._other > _LARGEST_FORM:
            raise ApiError(413, f"Fields other than `file` may hold {_LARGEST_FORM} bytes.")
        return data

    def _on_header(self, data: bytes, start: int, end: int) -> None:
        self._header += self._small(data[start:end])

    def _on_header_end(self) -> None:
        header, self._header = self._header, b""
        if header.lower().startswith(name := b"content-disposition"):
            self._disposition = header[len(name) :]

    def _on_part(self) -> None:
        _, options = parse_options_header(self._disposition)
        self._part, self._disposition = options.get(b"name", b"").decode(errors="replace"), b""
        if self._part == "file":
            if self.filename is not None:
                raise ApiError(400, "Send one file at a time.", "file")
            self.filename = options.get(b"filename", b"upload").decode(errors="replace")

    def _on_data(self, data: bytes, start: int, end: int) -> None:
        if self._part == "file":
            self.size += self._file.write(data[start:end])
        else:
            self.fields[self._part] = self.fields.get(self._part, b"") + self._small(
                data[start:end]
            )


async def receive(content_type: str, body: AsyncIterator[bytes], path: Path) -> Form:
    kind, options = parse_options_header(content_type)
    if kind != b"multipart/form-data" or b"boundary" not in options:
        raise ApiError(400, "Send multipart/form-data with the fields `file` and `purpose`.")

    def absorb(data: bytes, last: bool = False) -> None:
        if shutil.disk_usage(path).free < _KEEP_FREE:
            raise ApiError(507, "The disk is nearly full. Delete some files.")
        form.parser.write(data)
        if last:
            file.flush()
            os.fsync(file.fileno())

    with await asyncio.to_thread(path.open, "wb") as file:
        block, received = bytearray(), 0
        try:
            form = Form(options[b"boundary"], file)
            async for data in body:
                block += data
                if (received := received + len(data)) > LARGEST + _LARGEST_FORM:
                    raise too_large()
                if len(block) >= _BLOCK:
                    await asyncio.to_thread(absorb, bytes(block))
                    block.clear()
            await asyncio.to_thread(absorb, bytes(block), last=True)
        except FormParserError as error:
            raise ApiError(400, f"The form is malformed: {error}") from None
    if not form.whole or form.filename is None:
        raise ApiError(400, "The form has no whole `file`.", "file")
    return form


def too_large() -> ApiError:
    return ApiError(413, f"A file may hold {LARGEST:,} bytes. Split it.", "file")
