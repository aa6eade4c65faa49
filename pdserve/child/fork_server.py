"""Imports SGLang once and forks CPU workers from it. Never for CUDA, which a fork breaks.

Standard input is a socket. The server sends one byte when it is ready. For each socket that it
is then sent, it forks a keeper that speaks on that socket and forks the worker in turn. So a
worker outlives this server, and SGLang's habit of killing its own tree reaches neither.
"""

import multiprocessing
import os
import signal
import socket
import sys

import setproctitle

from pdserve.child import keeper, preload


def _pin_to_fork() -> None:
    """SGLang forces `spawn`, under which each of a worker's processes imports everything again."""
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda *_args, **_kwargs: None


def _keep_worker(channel: int) -> None:
    try:
        os.setsid()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        setproctitle.setproctitle("pdserve keeper")
        keeper.keep(socket.socket(fileno=channel), lambda launch: preload.serve(launch["argv"]))
    finally:
        os._exit(0)


def main() -> None:
    if os.environ.get("SGLANG_PLATFORM") != "pdserve_cpu":
        sys.exit("error: the fork server is for `device: cpu` only")
    control = socket.socket(fileno=os.dup(0))
    _pin_to_fork()
    preload.import_engine()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps the keepers
    control.send(b"r")
    while channels := socket.recv_fds(control, 1, 1)[1]:
        sys.stdout.flush()
        if os.fork() == 0:
            control.close()
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            _keep_worker(channels[0])
        os.close(channels[0])
    os._exit(0)  # tearing down an interpreter this size takes seconds


if __name__ == "__main__":
    main()
