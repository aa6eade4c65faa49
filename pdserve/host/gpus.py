"""Which GPUs this process may use."""

import os
import re
from collections.abc import Mapping

# CUDA reads an index as strtoul does, so `1gpu` is 1.
_INDEX = re.compile(r"\+?0*([0-9]{1,9})")


def inherited_mask(env: Mapping[str, str]) -> list[str] | None:
    """The entries of `CUDA_VISIBLE_DEVICES`, as CUDA reads it.

    The list ends at the first invalid entry. One that is repeated hides every GPU.
    """
    if "CUDA_VISIBLE_DEVICES" not in env:
        return None
    entries = []
    for entry in map(str.strip, env["CUDA_VISIBLE_DEVICES"].split(",")):
        if entry.startswith(("GPU-", "MIG-")):
            entries.append(entry)
        elif index := _INDEX.match(entry):
            entries.append(index[1])
        else:
            break
    return entries if len(set(entries)) == len(entries) else []


def visible() -> list[str]:
    """How CUDA names each GPU id, taking a mask on trust. Empty on a host with no driver."""
    mask = inherited_mask(os.environ)
    return [str(index) for index in range(_installed())] if mask is None else mask


def _installed() -> int:
    from pdserve.host import nvml

    return len(nvml.uuids() or ())
