"""Starts init, which starts the supervisor: in this process's place, or detached from it."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from typing import NoReturn

from pdserve.admin import wire
from pdserve.errors import StartError
from pdserve.process import init_link
from pdserve.process.spec import python_module
from pdserve.service.options import StartOptions
from pdserve.status.schema import Event, Listener, Status
from pdserve.store import Store

# An upgraded supervisor is started by the init that runs, so this name is part of the format.
_SUPERVISOR = "pdserve.cli.supervise"


def _prepare(
    options: StartOptions, store: Store
) -> tuple[tuple[str, ...], dict[str, str], list[int]]:
    """Init's command, environment and descriptors. The topology may hold secrets, so it is in
    memory, and on no command line.
    """
    fds = {"lock": store.lock(), "options": os.memfd_create("options")}
    os.write(fds["options"], options.to_json())
    given = {"argv": python_module(_SUPERVISOR, store.name), "lock": str(store.lock_file)}
    env = {**os.environ, init_link.VARIABLE: json.dumps(given | {"fds": fds})}
    return python_module("pdserve.child.init", store.name), env, list(fds.values())


def become_init(options: StartOptions, store: Store) -> NoReturn:
    """It keeps this pid, which is the one that a shell, systemd or Slurm knows."""
    argv, env, fds = _prepare(options, store)
    for fd in fds:
        os.set_inheritable(fd, True)
    sys.stdout.flush()
    os.execve(argv[0], argv, env)


def detach(options: StartOptions, store: Store, listener: Listener) -> Status:
    """Returns once the deployment is ready. Call it from the main thread of a short program.

    Progress comes as JSON lines. If this program goes first, the start is abandoned.
    """
    argv, env, fds = _prepare(options, store)
    pipe = subprocess.PIPE
    init = subprocess.Popen(
        argv, env=env, stdin=pipe, stdout=pipe, pass_fds=fds, start_new_session=True
    )
    for fd in fds:
        os.close(fd)
    assert init.stdin
    assert init.stdout
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: init.terminate())
    with init.stdin, init.stdout:
        for line in init.stdout:
            message = {}
            with contextlib.suppress(ValueError):  # half a line, from a supervisor that died
                message = json.loads(line)
            if "detail" in message:
                init.wait()
                raise wire.error_from_json(message)
            if message.get("ready"):
                return Status.model_validate(message["status"])
            if message:
                events = [Event.model_validate(event) for event in message["events"]]
                listener(Status.model_validate(message["status"]), events)
    init.wait()
    raise StartError("the supervisor ended before the deployment was ready")
