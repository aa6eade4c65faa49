"""Reads a deployment's logs as `tail` and `tail -f` would."""

import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from pdserve.host.files import LogReader
from pdserve.store import Store


def lines(
    store: Store, files: Mapping[str, Path], back: int | None, follow: bool
) -> Iterator[tuple[str, str]]:
    """Each line with its file's label. Following ends when the deployment does."""
    readers = {label: LogReader(path, back) for label, path in files.items()}
    while True:
        more_to_come, quiet = follow and store.is_running(), True
        for label, reader in readers.items():
            while block := reader.read():
                quiet = False
                yield from ((label, line) for line in block)
                if more_to_come:
                    break  # a flooded log must not starve the others
        if not more_to_come:
            return
        if quiet:
            time.sleep(0.1)
