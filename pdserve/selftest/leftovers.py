"""Whether a stopped deployment has given back its processes and its GPU memory."""

import os
import time
from collections.abc import Callable, Collection

from pdserve.errors import PdserveError
from pdserve.host import discovery
from pdserve.host.inventory import Inventory
from pdserve.process import tree

_PATIENCE = 30.0  # the driver frees memory some time after a process has gone
_NOISE = 128 << 20  # less than one CUDA context


def _settled(left: Callable[[], list[str]], patience: float) -> list[str]:
    deadline = time.monotonic() + patience
    while (found := left()) and time.monotonic() < deadline:
        time.sleep(0.2)
    return found


class Census:
    """The descendants that this process gains, noted early: an orphan is no longer one."""

    def __init__(self) -> None:
        self._earlier = set(tree.titles(os.getpid()))
        self._seen: dict[tree.Identity, str] = {}

    def take(self) -> None:
        now = tree.titles(os.getpid())
        self._seen |= {process: now[process] for process in now.keys() - self._earlier}

    def check(self, patience: float = _PATIENCE) -> str:
        def left() -> list[str]:
            return [f"{p.pid} ({self._seen[p]:.60})" for p in filter(tree.is_alive, self._seen)]

        self.take()
        if found := _settled(left, patience):
            raise PdserveError(f"still running: {', '.join(found)}")
        return f"all {len(self._seen)} have ended"


def gpu_memory(
    before: Inventory,
    used: Collection[int],
    survey: Callable[[], Inventory] = discovery.discover,
    patience: float = _PATIENCE,
) -> str:
    cards = [gpu for gpu in before.gpus if gpu.id in used]

    def left() -> list[str]:
        now, found = {gpu.uuid: gpu for gpu in survey().gpus}, []
        for was in cards:
            if was.uuid not in now:
                found.append(f"GPU {was.id} no longer answers")
            elif (gained := now[was.uuid].used_bytes - was.used_bytes) > _NOISE:
                holders = ", ".join(str(holder.pid) for holder in now[was.uuid].holders) or "none"
                found.append(f"GPU {was.id} holds {gained >> 20} MiB more (pids: {holders})")
        return found

    if found := _settled(left, patience):
        raise PdserveError("; ".join(found))
    return f"as before on GPU {', '.join(str(gpu.id) for gpu in cards)}, says NVML"
