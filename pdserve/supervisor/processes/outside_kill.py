"""Tells a kill by an operator from a death that a request may have caused."""

import signal
from pathlib import Path

from pdserve.diagnosis import scan
from pdserve.process.handle import Exit


def oom_kills() -> int | None:
    """Of the whole host since it booted, those within cgroups included."""
    try:
        return int(Path("/proc/vmstat").read_text().partition("\noom_kill ")[2].split()[0])
    except (OSError, IndexError):
        return None


def is_outside_kill(end: Exit, oom_kills_at_start: int | None) -> bool:
    """SGLang ends itself by SIGKILL too, but says why first. The kernel does so only for memory."""
    return (
        end.code == -signal.SIGKILL
        and oom_kills_at_start is not None
        and oom_kills() == oom_kills_at_start
        and "kill_process_tree" not in end.tail
        and scan.root_error(end.tail, marked_only=True) is None
    )
