"""The limit on open files. A split request takes three sockets, and a shell allows 1,024."""

import contextlib
import resource

# A container's hard limit may be a billion, and some programs visit every possible descriptor.
_PLENTY = 1 << 20


def most_open_files() -> int:
    """What this process and its children may have."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    return max(soft, min(hard, _PLENTY))


def raise_open_files() -> None:
    """For this process, and every child that it starts from now on."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_open_files(), hard))
