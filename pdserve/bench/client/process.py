"""A load process. Nothing but the load runs here, so nothing else can delay a stamp.

Its standard input is a socket to its parent. It stops when that closes, however the parent ended.
"""

import asyncio
import contextlib
import gc
import os
import time
from multiprocessing.connection import Connection
from typing import Any

import uvloop

from pdserve.bench.client.driver import Driver
from pdserve.bench.client.messages import Batch, LoadJob
from pdserve.bench.workload.tokenizer import Tokenizer
from pdserve.process import limits

_TICK = 0.05
_TICKS_A_BATCH = 4


async def _serve(parent: "Connection[Any, Any]", job: LoadJob) -> None:
    loop = asyncio.get_running_loop()
    driver = Driver(job, Tokenizer(job.tokenizer).count if job.tokenizer else None)
    await driver.pool.fill(driver.users)
    await asyncio.to_thread(parent.send, None)
    origin = parent.recv()
    running = asyncio.create_task(driver.run(origin))

    def stop() -> None:
        loop.remove_reader(parent.fileno())
        running.cancel()

    loop.add_reader(parent.fileno(), stop)
    os.set_blocking(parent.fileno(), True)  # uvloop has just unset that
    cpu = time.process_time()
    while True:
        for _ in range(_TICKS_A_BATCH):
            due = time.monotonic() + _TICK
            await asyncio.wait([running], timeout=_TICK)
            driver.batch.lags.append(max(0, time.monotonic() - due))
        batch, driver.batch = driver.batch, Batch()
        batch.in_flight, batch.last = driver.in_flight, running.done()
        batch.resent, batch.cpu_s = driver.pool.resent, time.process_time() - cpu
        if batch.last and not running.cancelled():
            running.result()
        await asyncio.to_thread(parent.send, batch)  # a busy parent must not hold up the loop
        if batch.last:
            return driver.pool.close()


def main() -> None:
    limits.raise_open_files()
    gc.freeze()
    gc.set_threshold(200_000)  # each collection is a pause, and only a closed connection is a cycle
    with contextlib.suppress(EOFError, ConnectionError), Connection(0) as parent:
        uvloop.run(_serve(parent, parent.recv()))


if __name__ == "__main__":
    main()
