"""The supervisor as init's child: `python -m pdserve.cli.supervise NAME`."""

import contextlib
import json
import os
import sys
import threading
import traceback
from collections.abc import Sequence
from typing import NoReturn

from pdserve.admin import wire
from pdserve.cli import render
from pdserve.cli.progress import Progress, write
from pdserve.errors import PdserveError, UsageError
from pdserve.process.init_link import InitLink
from pdserve.service.options import StartOptions
from pdserve.service.runner import Runner, StoppedEarlyError
from pdserve.status.schema import Event, Status
from pdserve.store import Store


def _unless_adopting(init: InitLink, runner: Runner, error: PdserveError) -> None:
    """A supervisor that cannot take over must not end a deployment that serves."""
    if init.was_ready and not runner.has_stopped:
        raise error


def _in_foreground(init: InitLink, options: StartOptions, store: Store) -> int:
    with contextlib.closing(Progress()) as progress:
        runner = Runner(options, store, progress.hear, init=init)
        runner.start()
        try:
            status = runner.ready.result()
        except StoppedEarlyError:
            return 0
        except PdserveError as error:
            _unless_adopting(init, runner, error)
            failure = error
        else:
            if not init.was_ready:
                as_json = options.output == "json"
                text = status.model_dump_json(indent=2) if as_json else render.ready(status)
                progress.announce(text)
                init.say(ready=None)
            runner.done.result()
            return 0
    write(2, str(failure))
    return 2 if isinstance(failure, UsageError) else 1


def _detached(init: InitLink, options: StartOptions, store: Store) -> int:
    def tell(status: Status, events: Sequence[Event]) -> None:
        if not (init.was_ready or runner.ready.done()):
            dumped = [event.model_dump(mode="json") for event in events]
            launcher.announce(
                json.dumps({"status": status.model_dump(mode="json"), "events": dumped})
            )

    def abandon_without_launcher() -> None:
        os.read(0, 1)
        if not (init.was_ready or runner.ready.done()):
            runner.stop()

    runner = Runner(options, store, tell, init=init)
    with contextlib.closing(Progress()) as launcher:
        threading.Thread(target=abandon_without_launcher, daemon=True).start()
        runner.start()
        try:
            status = runner.ready.result()
        except PdserveError as error:
            _unless_adopting(init, runner, error)
            launcher.announce(json.dumps(wire.error_to_json(error)[0]))
            return 0 if init.was_ready else 1
    if not init.was_ready:
        with contextlib.suppress(OSError):
            store.log("supervisor").unlink()
        write(1, json.dumps({"status": status.model_dump(mode="json"), "ready": True}))
        init.detach(store.log("supervisor"))
    runner.done.result()
    return 0


def main() -> NoReturn:
    """Unless it says that it is done, init starts another."""
    init = InitLink.from_environment()
    try:
        fd = init.fds["options"]
        options = StartOptions.from_json(os.pread(fd, os.fstat(fd).st_size, 0))
        run = _detached if options.output == "detached" else _in_foreground
        init.say(done=run(init, options, Store(sys.argv[1])))
    except PdserveError as error:
        write(2, f"pdserve: the supervisor cannot take over: {error}")
        os._exit(1)
    except Exception:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    main()
