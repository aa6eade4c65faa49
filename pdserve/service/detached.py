"""A supervisor in a process of its own, for `up --detach`.

The launcher sends the topology on standard input, so that no secret is in the long-lived command
line, and reads progress as JSON lines. If the launcher goes before the deployment is ready, the
start is abandoned.
"""

import contextlib
import json
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from typing import Any

from pdserve.admin import wire
from pdserve.errors import PdserveError, StartError
from pdserve.process.spec import python_module
from pdserve.service.runner import Runner, StartOptions
from pdserve.status.schema import Event, Status
from pdserve.store import Store
from pdserve.supervisor.publisher import Listener


def launch(start: StartOptions, store: Store, listener: Listener) -> Status:
    """Returns once the deployment is ready. Call it from the main thread of a short program."""
    process = subprocess.Popen(
        python_module(__name__, store.name),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
    )
    assert process.stdin
    assert process.stdout
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: process.terminate())
    with contextlib.suppress(BrokenPipeError), process.stdin, process.stdout:
        pickle.dump(start, process.stdin)
        process.stdin.flush()
        for message in map(json.loads, process.stdout):
            if "detail" in message:
                process.wait()
                raise wire.error_from_json(message)
            status = Status.model_validate(message["status"])
            if message.get("ready"):
                return status
            listener(status, [Event.model_validate(event) for event in message["events"]])
    process.wait()
    raise StartError("the supervisor ended before the deployment was ready")


def _main() -> int:
    outbox: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()

    def listen(status: Status, events: Sequence[Event]) -> None:
        if not runner.ready.done():
            dumped = [event.model_dump(mode="json") for event in events]
            outbox.put({"status": status.model_dump(mode="json"), "events": dumped})

    def abandon_without_launcher() -> None:
        os.read(0, 1)
        if not runner.ready.done():
            runner.stop()

    def send(message: dict[str, Any]) -> None:
        with contextlib.suppress(OSError), open(1, "w", closefd=False) as pipe:
            print(json.dumps(message), file=pipe)

    runner = Runner(pickle.load(sys.stdin.buffer), Store(sys.argv[1]), listen, own_process=True)
    runner.stop_on_signals()
    runner.ready.add_done_callback(lambda _: outbox.put(None))
    threading.Thread(target=abandon_without_launcher, daemon=True).start()
    runner.start()
    for message in iter(outbox.get, None):
        send(message)
    try:
        status = runner.ready.result()
    except PdserveError as error:
        send(wire.error_to_json(error)[0])
        return 1
    # Let go of the launcher's standard error, or whoever reads it would wait for us to end.
    try:
        log = os.open(runner.store.log("supervisor"), os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
    except OSError:
        log = os.open(os.devnull, os.O_WRONLY)
    os.dup2(log, 2)
    send({"status": status.model_dump(mode="json"), "ready": True})
    os.dup2(log, 1)
    runner.done.result()
    return 0


if __name__ == "__main__":
    sys.exit(_main())
