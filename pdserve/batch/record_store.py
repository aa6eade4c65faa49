"""The Batch API's files and batches on disk: a folder for each, named by its id.

Everything here blocks, so the service calls it in threads.
"""

import contextlib
import json
import re
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from pdserve.host.files import write_atomically

Record = dict[str, Any]  # an object of OpenAI's API

_RECORD = "record.json"


def file_record(id_: str, name: str, size: int, purpose: str) -> Record:
    return {
        "id": id_,
        "object": "file",
        "bytes": size,
        "created_at": int(time.time()),
        "filename": name,
        "purpose": purpose,
        "status": "processed",
    }


class RecordStore:
    """An item exists once its record does. Ids sort by the time that they were made."""

    def __init__(self, folder: Path, prefix: str) -> None:
        self._folder = folder
        self._prefix = prefix
        self._id = re.compile(re.escape(prefix) + "[0-9a-f]{24}")

    @classmethod
    def pair(cls, folder: Path) -> tuple["RecordStore", "RecordStore"]:
        return cls(folder / "files", "file-"), cls(folder / "batches", "batch_")

    def new_id(self) -> str:
        return f"{self._prefix}{time.time_ns():016x}{secrets.token_hex(4)}"

    def folder(self, id_: str) -> Path:
        return self._folder / id_

    def content(self, id_: str) -> Path:
        """A file's bytes, or a batch's own link to its input."""
        return self.folder(id_) / "content.jsonl"

    def make_room(self, id_: str) -> None:
        for folder in (self._folder.parent, self._folder, self.folder(id_)):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    def put(self, record: Record, **private: object) -> None:
        stored = {"format": 1, "record": record, "private": private}
        write_atomically(self.folder(record["id"]) / _RECORD, json.dumps(stored))

    def stored(self, id_: str) -> tuple[Record, Record] | None:
        """Its record, and what was put with it."""
        if self._id.fullmatch(id_):
            with contextlib.suppress(FileNotFoundError, ValueError, LookupError, TypeError):
                stored = json.loads((self.folder(id_) / _RECORD).read_bytes())
                if stored["format"] == 1 and stored["record"]["id"] == id_:
                    return stored["record"], stored["private"]
        return None

    def get(self, id_: str) -> Record | None:
        return found[0] if (found := self.stored(id_)) else None

    def remove(self, id_: str) -> None:
        (self.folder(id_) / _RECORD).unlink(missing_ok=True)
        shutil.rmtree(self.folder(id_), ignore_errors=True)

    def ids(self) -> list[str]:
        return sorted(p.name for p in self._folder.glob("*") if self._id.fullmatch(p.name))

    def records(
        self, after: str | None, newest_first: bool, keep: Callable[[Record], bool]
    ) -> Iterator[Record]:
        for id_ in sorted(self.ids(), reverse=newest_first):
            beyond = not after or (id_ < after if newest_first else id_ > after)
            if beyond and (record := self.get(id_)) and keep(record):
                yield record

    def sweep(self, before: str) -> None:
        """Removes what a crash left without a record, such as half an upload."""
        for id_ in self.ids():
            if id_ < before and not (self.folder(id_) / _RECORD).exists():
                self.remove(id_)
