"""What `apply`, `scale` and `assign` share: show the difference, make it, and follow it."""

import contextlib
import sys
import threading
from typing import Protocol

from pdserve.admin.client import AdminClient
from pdserve.cli import render
from pdserve.cli.options import print_json
from pdserve.cli.progress import write
from pdserve.errors import PdserveError
from pdserve.status.schema import Change


class Ask(Protocol):
    def __call__(self, *, wait: bool, dry_run: bool) -> Change: ...


def carry_out(admin: AdminClient, ask: Ask, *, dry_run: bool, wait: bool, as_json: bool) -> None:
    change = foreseen = ask(wait=False, dry_run=True)
    print(render.change(change), file=sys.stderr if as_json else sys.stdout, flush=True)
    if not dry_run:
        if wait:
            _print_events(admin)
        try:
            change = ask(wait=wait, dry_run=False)
        except KeyboardInterrupt:
            raise PdserveError("\nthe change goes on\n  `pdserve status` shows it.") from None
        for warning in (each for each in change.warnings if each not in foreseen.warnings):
            print(f"warning: {warning}", file=sys.stderr)
        render.warn_of(change.harm)
    if as_json:
        print_json(change.model_dump(mode="json"))
    elif not dry_run and any(each.differences + each.steps for each in (foreseen, change)):
        print("done" if wait else "accepted; `pdserve status` shows how far it is")


def _print_events(admin: AdminClient) -> None:
    """On standard error, from now until this program ends."""
    listening = threading.Event()

    def follow() -> None:
        with contextlib.suppress(Exception), admin.follow() as events:
            listening.set()
            for event in events:
                if "was rolled back" not in event.cause:  # the error will say so
                    write(2, render.event(event))
        listening.set()

    threading.Thread(target=follow, daemon=True).start()
    listening.wait(10)
