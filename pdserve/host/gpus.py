"""Which GPUs this process may use."""

import itertools
import os
from collections.abc import Mapping


def inherited_mask(env: Mapping[str, str]) -> list[str] | None:
    """The entries of `CUDA_VISIBLE_DEVICES`, up to the first invalid one, as CUDA reads it."""
    if "CUDA_VISIBLE_DEVICES" not in env:
        return None
    entries = (entry.strip() for entry in env["CUDA_VISIBLE_DEVICES"].split(","))
    return list(itertools.takewhile(lambda e: e.isdigit() or e[:4] in ("GPU-", "MIG-"), entries))


def visible() -> list[str]:
    """How CUDA names each GPU id. Empty on a host with no driver."""
    mask = inherited_mask(os.environ)
    return [str(index) for index in range(_installed())] if mask is None else mask


def _installed() -> int:
    import pynvml

    try:
        pynvml.nvmlInit()
        try:
            return int(pynvml.nvmlDeviceGetCount())
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return 0
