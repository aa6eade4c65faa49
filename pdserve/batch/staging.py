"""Copies a checkpoint folder from a store to this host, once.

`python -m pdserve.batch.staging URL CACHE` speaks as `pdserve.child.fetch` does, and is a process
for the same reason: a download in a thread cannot be stopped.
"""

import fcntl
import hashlib
import posixpath
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath

from pdserve.batch.locations import Location
from pdserve.errors import PdserveError, UsageError

_AT_ONCE = 4
_VERSION_KEYS = ("size", "ETag", "etag", "generation", "mtime", "LastModified")


def stage(url: str, cache: Path) -> Path:
    """Returns the local folder. A checkpoint that has changed gets a new one."""
    location = Location.at(url)
    root = location.path.rstrip("/")
    with location.trying("list"):
        found = location.fs.find(root, detail=True)
    files = {
        posixpath.relpath(path, root): info
        for path, info in sorted(found.items())
        if not path.endswith("/") and path != root
    }
    if "config.json" not in files:
        raise UsageError(f"{location.name} has no config.json\n  Name a checkpoint's folder.")
    if location.local:
        return location.local
    if outside := [name for name in files if ".." in PurePosixPath(name).parts]:
        raise UsageError(f"{location.name} lists a file outside itself: {outside[0]}")
    versions = [(name, [info.get(key) for key in _VERSION_KEYS]) for name, info in files.items()]
    home = cache / hashlib.sha256(repr((location.name, versions)).encode()).hexdigest()[:16]
    folder = home / (posixpath.basename(root) or "model")  # whose name is the served name
    home.mkdir(mode=0o700, parents=True, exist_ok=True)

    def copy(name: str) -> None:
        target = folder / name
        if not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            draft = Location.at(f"{target}.part")
            with (location / name).trying("fetch"):
                location.fs.get_file(f"{root}/{name}", draft.path)
            draft.sync()
            draft.move_to(Location.at(str(target)))

    with (home / ".lock").open("w") as lock, ThreadPoolExecutor(_AT_ONCE) as pool:
        fcntl.flock(lock, fcntl.LOCK_EX)
        list(pool.map(copy, files))
    return folder


if __name__ == "__main__":
    try:
        print(f"folder {stage(sys.argv[1], Path(sys.argv[2]))}")
    except (PdserveError, OSError) as error:
        print("error:", *str(error).split())
        sys.exit(2 if isinstance(error, UsageError) else 1)
