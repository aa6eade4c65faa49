"""Asks CUDA how it numbers the GPUs.

It runs as a child, since CUDA reads its variables once and is unsafe to fork afterwards. It makes
no context, so it takes no GPU memory.
"""

import ctypes
import subprocess
import sys
import uuid
from collections.abc import Mapping

_TIMEOUT = 10


def ask(env: Mapping[str, str]) -> list[str] | None:
    """The UUID of each device, without its `GPU-` or `MIG-`. None if CUDA does not say."""
    try:
        done = subprocess.run(
            [sys.executable, "-I", "-S", __file__],
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_TIMEOUT,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.split()


def _main() -> None:
    cuda = ctypes.CDLL("libcuda.so.1")
    count, device, raw = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
    if cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
        sys.exit(1)
    for ordinal in range(count.value):
        if cuda.cuDeviceGet(ctypes.byref(device), ordinal) or cuda.cuDeviceGetUuid_v2(raw, device):
            sys.exit(1)
        print(uuid.UUID(bytes=raw.raw))


if __name__ == "__main__":
    _main()
