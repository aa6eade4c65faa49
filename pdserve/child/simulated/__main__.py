import os
import sys
import threading
import time

import setproctitle

from pdserve.child.simulated import settings
from pdserve.child.simulated.faults import Faults


def _fork_inner_process(faults: Faults) -> None:
    """It does no work. But as in SGLang, the worker lives on without it and answers nothing."""
    parent_alive, held_by_parent = os.pipe()
    if (inner := os.fork()) == 0:
        os.close(held_by_parent)
        setproctitle.setproctitle("sglang::scheduler (simulated)")
        os.read(parent_alive, 1)
        os._exit(0)

    def stall_without_it() -> None:
        os.waitpid(inner, 0)
        faults.inject("stall")

    threading.Thread(target=stall_without_it, daemon=True).start()


def main() -> None:
    chosen = settings.parse(sys.argv[1:])
    faults = Faults()
    _fork_inner_process(faults)
    began = time.monotonic()
    while (left := chosen.sim_start_seconds - (time.monotonic() - began)) > 0:
        print(f"simulated engine: Load weight begin, {left:.1f} s to go")
        time.sleep(min(left, 0.2))
    if chosen.sim_fault:
        faults.inject(chosen.sim_fault)
    if faults.stalled:
        threading.Event().wait()

    import asyncio  # after the fork, which keeps the inner process small

    from pdserve.child.simulated.server import serve

    asyncio.new_event_loop().run_until_complete(serve(chosen, faults))
    os._exit(0)


main()
