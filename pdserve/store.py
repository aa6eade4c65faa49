"""A deployment's folder under $PDSERVE_HOME: its lock, status, events and logs."""

import contextlib
import difflib
import fcntl
import json
import os
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from pdserve.errors import AlreadyRunningError, NotRunningError, StartError, UsageError
from pdserve.host import files
from pdserve.process import tree

_NAME = re.compile(r"\w[\w.-]{0,63}", re.ASCII)
_EVENTS_BYTES = 8 << 20

Record = list[dict[str, Any]]


def home() -> Path:
    if given := os.environ.get("PDSERVE_HOME"):
        return Path(given).expanduser().absolute()
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "pdserve"


def name_for(file: Path) -> str:
    return re.sub(r"[^\w.-]+", "-", file.stem, flags=re.ASCII).strip(".-")[:64] or "default"


def find_process(id_: str, known: Sequence[str]) -> str:
    """A worker may be named without its model, if only one model has such a worker."""
    if id_ in known:
        return id_
    if len(alike := [each for each in known if each.endswith(f"/{id_}")]) == 1:
        return alike[0]
    nearest = difflib.get_close_matches(id_.lower(), known, n=1)
    hint = f"Did you mean {nearest[0]}? " if nearest else ""
    raise UsageError(f"no worker is named {id_}\n  {hint}There are: {', '.join(known)}.")


class Store:
    def __init__(self, name: str) -> None:
        if not _NAME.fullmatch(name):
            raise UsageError(
                f"{name!r} cannot name a deployment\n  Use up to 64 of A-Z a-z 0-9 _ . -"
            )
        self.name = name
        self.folder = home() / name
        self.logs = self.folder / "logs"
        self.status_file = self.folder / "status.json"
        self.events_file = self.folder / "events.jsonl"
        self.token_file = self.folder / "admin-token"
        self.history_file = self.folder / "history.json"
        self._assignments = self.folder / "assignments.json"
        self.lock_file = self.folder / "lock"
        self._processes = self.folder / "processes.json"

    @classmethod
    def find(cls, name: str | None) -> "Store":
        """The named deployment, else the only one running, else the most recent."""
        folders = (lock.parent.name for lock in home().glob("*/lock"))
        stores = [cls(folder) for folder in folders if _NAME.fullmatch(folder)]
        # A start that was refused outright has left nothing but its lock.
        stores = [store for store in stores if store.status_file.exists() or store.is_running()]
        if name is not None:
            if name in (store.name for store in stores):
                return cls(name)
            known = ", ".join(sorted(store.name for store in stores)) or "none"
            raise UsageError(f"no deployment is named {name}\n  Known deployments: {known}.")
        running = [store for store in stores if store.is_running()]
        if len(running) > 1:
            names = ", ".join(sorted(store.name for store in running))
            raise UsageError(f"several deployments are running: {names}\n  Pick one with --name.")
        if not stores:
            raise NotRunningError(f"no deployment in {home()}\n  Start one with `pdserve up FILE`.")
        return running[0] if running else max(stores, key=lambda s: s.status_file.stat().st_mtime)

    def log(self, id_: str) -> Path:
        return self.logs / f"{id_.replace('%', '%25').replace('/', '%2F')}.log"

    def log_files(self) -> dict[str, Path]:
        """By the id of the process."""
        return {unquote(path.stem): path for path in sorted(self.logs.glob("*.log"))}

    def start_log(self, id_: str) -> None:
        """Marks where one life's output ends and the next begins."""
        with contextlib.suppress(OSError):
            self.log(id_).touch(0o600)
            with self.log(id_).open("a") as log:
                print(f"--- {time.strftime('%Y-%m-%d %H:%M:%S')} pdserve starts {id_}", file=log)

    def is_of_last_run(self, log: Path) -> bool:
        with contextlib.suppress(OSError):
            return log.stat().st_mtime >= self.lock_file.stat().st_mtime
        return False

    def is_running(self) -> bool:
        try:
            with self.lock_file.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except OSError:
            pass
        return False

    def make_folders(self) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.folder.chmod(0o700)
        self.logs.mkdir(mode=0o700, exist_ok=True)

    def lock(self) -> int:
        """Be the deployment's one owner, for as long as the descriptor is open anywhere."""
        try:
            self.make_folders()
            lock = os.open(self.lock_file, os.O_RDWR | os.O_CREAT, 0o600)
        except OSError as error:
            raise StartError(
                f"cannot keep state in {self.folder}: {error.strerror}\n"
                "  Set PDSERVE_HOME to a folder that you can write to."
            ) from None
        with contextlib.ExitStack() as on_error:
            on_error.callback(os.close, lock)
            self._take(lock)
            os.utime(lock)
            on_error.pop_all()
        return lock

    @contextlib.contextmanager
    def own(self) -> Iterator[None]:
        lock = self.lock()
        try:
            yield
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # a forked copy of the descriptor would keep it
            os.close(lock)

    def _take(self, lock: int) -> None:
        for _ in range(25):  # `is_running` holds it for an instant
            with contextlib.suppress(BlockingIOError):
                return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            time.sleep(0.01)
        raise AlreadyRunningError(
            f"the deployment {self.name} is already running\n"
            f"  Stop it with `pdserve down --name {self.name}`, or give this one another --name."
        )

    def save(self, status: str, processes: Iterable[tree.Identity]) -> None:
        record = {"format": 1, "boot_id": tree.boot_id(), "processes": sorted(processes)}
        files.write_atomically(self._processes, json.dumps(record))
        files.write_atomically(self.status_file, status)

    def save_assignments(self, proved: Record, pending: Record | None) -> None:
        """`pending` are the assignments with the changes under way, if there are any."""
        if proved or pending is not None:
            text = json.dumps({"format": 1, "assignments": proved, "pending": pending}, indent=2)
            files.write_atomically(self._assignments, text)
        else:
            self._assignments.unlink(missing_ok=True)

    def assignments(self) -> tuple[Record, Record | None]:
        """Raises `ValueError` if they cannot be read."""
        try:
            stored = json.loads(self._assignments.read_bytes())
            if stored["format"] != 1:
                raise ValueError(f"they have format {stored['format']}, from a newer pdserve")
            return list(stored["assignments"]), stored.get("pending")
        except (FileNotFoundError, NotADirectoryError):
            return [], None
        except (OSError, LookupError, TypeError, json.JSONDecodeError, UnicodeError):
            raise ValueError(f"{self._assignments} is damaged") from None

    def leftovers(self) -> list[tree.Identity]:
        """Processes that an earlier supervisor recorded. A damaged record names none."""
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            record = json.loads(self._processes.read_bytes())
            if record["format"] == 1 and record["boot_id"] == tree.boot_id():
                return [tree.Identity(int(pid), int(at)) for pid, at in record["processes"]]
        return []

    def append_events(self, lines: Iterable[str]) -> None:
        if self.events_file.exists() and self.events_file.stat().st_size > _EVENTS_BYTES:
            self.events_file.replace(f"{self.events_file}.1")
        fd = os.open(self.events_file, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
        with os.fdopen(fd, "ab") as file:
            size = os.fstat(fd).st_size
            torn = size and os.pread(fd, 1, size - 1) != b"\n"  # by a full disk or a power cut
            file.write(b"\n" * torn + "".join(f"{line}\n" for line in lines).encode())
