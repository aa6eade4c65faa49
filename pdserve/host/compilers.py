"""Finds the compilers that a process tree runs, or waits for.

Workers share their compiled kernels, and build each under `flock`. SGLang's JIT and its DeepGEMM
warm-up block on the lock, which /proc/locks shows. FlashInfer and TVM FFI try it and sleep, which
shows only as a main thread asleep. Triton takes no lock: each process compiles for itself.
"""

import contextlib
import re
from collections.abc import Iterable
from pathlib import Path

import psutil

from pdserve.process import tree

_COMPILER = re.compile(r"nvcc|cicc|cudafe\+\+|ptxas.*|fatbinary|nvlink|cc1|cc1plus|clang.*|ld")
_FLOCK = re.compile(r"^(\d+): +(-> )?FLOCK +\w+ +WRITE (\d+) ", re.M)


class CompilerWatch:
    def __init__(self, pid: int) -> None:
        self.advanced = False  # at the last look, a compiler had begun since the one before
        self._pid = pid
        self._cpu: dict[int, float] = {}

    def look(self) -> bool:
        """Whether a compile that it needs has done any work since the last look."""
        before, self._cpu = self._cpu, {}
        for process in _builders(self._pid):
            with contextlib.suppress(psutil.Error):
                self._cpu[process.pid] = sum(process.cpu_times()[:2])
        self.advanced = bool(self._cpu.keys() - before.keys())
        return any(used != before.get(pid) for pid, used in self._cpu.items())


def _builders(pid: int) -> list[psutil.Process]:
    family = tree.members(pid)
    ours, found = {process.pid for process in family}, _compilers(family)
    locks = _FLOCK.findall(_read("/proc/locks"))
    awaited = {lock for lock, waits, who in locks if waits and int(who) in ours}
    polls = any("nanosleep" in _read(f"/proc/{member}/wchan") for member in ours)
    for lock, waits, who in locks:
        if not waits and int(who) and (polls or lock in awaited):
            holder = tree.members(int(who))
            if all(process.pid != pid for process in holder[1:]):  # as the supervisor's own lock
                # A lock that is surely awaited may be held by one that compiles in-process.
                found += holder if lock in awaited else _compilers(holder)
    return found


def _compilers(processes: Iterable[psutil.Process]) -> list[psutil.Process]:
    return [p for p in processes if _COMPILER.fullmatch(_read(f"/proc/{p.pid}/comm").strip())]


def _read(path: str) -> str:
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""
