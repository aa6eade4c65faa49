"""Runs a job on as many load processes as it needs, and gathers what they saw."""

import contextlib
import dataclasses
import itertools
import math
import os
import resource
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from typing import Any

from pdserve.bench.client.messages import LoadJob
from pdserve.bench.tally import Tally
from pdserve.bench.workload.sessions import sessions
from pdserve.bench.workload.spec import Workload
from pdserve.errors import PdserveError, UsageError
from pdserve.process.spec import python_module

# About half of what one core can take: 1,000 streams at 40 tokens a second.
_STREAMS_A_PROCESS = 1000
_TOKENS_A_PROCESS = 40_000
_SPARE_FILES = 64

Watch = Callable[[Tally], object]  # a true result stops the run


def processes_for(workload: Workload, asked: int | None) -> int:
    streams = min(workload.concurrency or 0, workload.requests or 1 << 32)
    if streams:
        wanted = streams / _STREAMS_A_PROCESS
    else:
        sample = list(itertools.islice(sessions(workload), 2000))
        tokens = sum(turn.output_len + 10 for each in sample for turn in each.turns)
        wanted = tokens / max(sample[-1].at or 0, 0.1) / _TOKENS_A_PROCESS
    count = asked or max(1, min(math.ceil(wanted), len(os.sched_getaffinity(0)) // 2))
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[1] - _SPARE_FILES
    if files > 0 and streams > count * files:
        if asked:
            raise UsageError(
                f"{streams:,} streams need more files than {asked} processes may open\n"
                "  Leave --processes out, or raise `ulimit -Hn`."
            )
        count = math.ceil(streams / files)
    return min(count, streams or count)


def run(job: LoadJob, processes: int, watch: Watch) -> Tally:
    """After Ctrl-C it returns what had finished, marked as interrupted."""
    tally = Tally(processes)
    with contextlib.ExitStack() as stack:
        pipes = [stack.enter_context(_process()) for _ in range(processes)]
        try:
            for shard, pipe in enumerate(pipes):
                pipe.send(dataclasses.replace(job, shard=shard, shards=processes))
            for pipe in pipes:
                pipe.recv()
            tally.origin = time.monotonic() + 0.005  # that clock is the same in every process
            for pipe in pipes:
                pipe.send(tally.origin)
            with _noting_interrupts(tally):
                _gather(dict(zip(pipes, itertools.count())), tally, watch)
        except (EOFError, ConnectionError):
            raise PdserveError("a load process died, so the run has no result") from None
    return tally


def _gather(live: dict[Any, int], tally: Tally, watch: Watch) -> None:
    while live:
        ready: list[Any] = wait(list(live), 0.5)
        for pipe in ready:
            batch = pipe.recv()
            tally.add(live.pop(pipe) if batch.last else live[pipe], batch)
        if (watch(tally) or tally.interrupted) and live and not tally.stopped:
            tally.stopped = True
            for pipe in live:
                with contextlib.suppress(ConnectionError):  # it had just finished
                    pipe.send(None)


@contextlib.contextmanager
def _noting_interrupts(tally: Tally) -> Iterator[None]:
    """An exception could land in the middle of a message. A second signal does raise one."""

    def note(*_: object) -> None:
        if tally.interrupted:
            raise KeyboardInterrupt
        tally.interrupted = True

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, number, signal.signal(number, note))
        yield


@contextlib.contextmanager
def _process() -> Iterator["Connection[Any, Any]"]:
    ours, theirs = socket.socketpair()
    with theirs:
        child = subprocess.Popen(
            python_module("pdserve.bench.client.process"),
            stdin=theirs.fileno(),
            stdout=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C is the parent's to handle
        )
    with child, Connection(ours.detach()) as pipe:
        try:
            yield pipe
        finally:
            child.kill()
