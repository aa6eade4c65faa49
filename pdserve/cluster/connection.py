"""What every use of Ray shares: its settings, its token and the driver's connection."""

import contextlib
import importlib.util
import logging
import os
import socket
import warnings
from collections.abc import Iterator
from pathlib import Path

from pdserve.errors import PdserveError, UsageError
from pdserve.host.extras import install_command

# Under `uv run`, Ray would upload the working folder and build an environment for each actor.
SETTINGS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}


def require_ray() -> None:
    if importlib.util.find_spec("ray") is None:
        raise UsageError(f"Ray is not installed\n  On every host, run: {install_command('ray')}")


def token_file() -> Path:
    return Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or Path.home() / ".ray" / "auth_token")


def has_token() -> bool:
    with contextlib.suppress(OSError):
        return bool(os.environ.get("RAY_AUTH_TOKEN") or token_file().read_bytes().strip())
    return False


@contextlib.contextmanager
def connected(address: str) -> Iterator[None]:
    require_ray()
    _knock(os.environ.get("RAY_ADDRESS", address) if address == "auto" else address)
    for name, value in (SETTINGS | ({"RAY_AUTH_MODE": "token"} if has_token() else {})).items():
        os.environ.setdefault(name, value)
    import ray  # which reads those as it is imported

    # Ray prints a page of a dead node's log there. It is in Ray's own logs too.
    with Path(os.devnull).open("w") as nowhere, contextlib.redirect_stdout(nowhere):
        try:
            with warnings.catch_warnings(action="ignore"):
                ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except Exception as error:
            raise PdserveError(f"cannot join the Ray cluster at {address}: {error}") from None
        try:
            yield
        finally:
            ray.shutdown()


def _knock(address: str) -> None:
    """Ray itself tries a dead address for many minutes."""
    if address == "auto":
        return
    host, _, port = address.rpartition(":")
    if "/" in host or not (host and port.isdecimal() and int(port[:6]) < 65536):
        raise UsageError(
            f"{address} is not the address of a Ray cluster's head\n"
            "  Give HOST:PORT or `auto`, and run this on one of the cluster's hosts."
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=20).close()
    except (OSError, UnicodeError) as error:
        raise PdserveError(f"cannot reach the Ray cluster at {address}: {error}") from None
