"""Compiles a kernel as FlashInfer does: once for all workers, under a file lock that they poll."""

import fcntl
import os
import time
from pathlib import Path

import setproctitle


def build(name: str, cache: Path | None, seconds: float) -> None:
    """It blocks, and while it waits for another's compiler it uses no CPU."""
    if cache is None:
        _compile(seconds)
        return
    cache.mkdir(parents=True, exist_ok=True)
    while not (cache / name).exists():
        with (cache / f"{name}.lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                pass
            else:
                if not (cache / name).exists():
                    _compile(seconds)
                    (cache / name).touch()
                return
        time.sleep(0.05)


def _compile(seconds: float) -> None:
    if (compiler := os.fork()) == 0:
        os.closerange(3, 4096)
        setproctitle.setproctitle("nvcc")
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            sum(range(500_000))
            time.sleep(0.03)
        os._exit(0)
    os.waitpid(compiler, 0)
