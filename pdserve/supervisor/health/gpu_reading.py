"""Reads how much of each card is in use, for `reclaim`."""

import asyncio
import time
from collections.abc import Callable

from pdserve.allocation.host_facts import HostFacts, survey
from pdserve.control.messages import Measured
from pdserve.errors import UsageError
from pdserve.process import tree
from pdserve.process.handle import root_pid

_PATIENCE = 15.0


async def measure(host: HostFacts, delay: float, post: Callable[[Measured], None]) -> None:
    """A driver that does not answer gives an empty reading, which holds up no start."""
    await asyncio.sleep(delay)
    began = time.monotonic()
    try:
        async with asyncio.timeout(_PATIENCE):
            used = await asyncio.to_thread(_read, host)
    except (TimeoutError, UsageError):
        used = {}
    post(Measured(used, began))


def _read(host: HostFacts) -> dict[int, int]:
    """In a container the driver gives the host's pids. Those have no name, and may be ours."""
    ours = {process.pid for process in tree.members(root_pid())}
    ids = {gpu.uuid: gpu.id for gpu in host.inventory.gpus if gpu.uuid}
    return {
        ids[gpu.uuid]: gpu.used_bytes
        - sum(h.memory_bytes or 0 for h in gpu.holders if h.name and h.pid not in ours)
        for gpu in survey(host.file).gpus
        if gpu.uuid in ids
    }
