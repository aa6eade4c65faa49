"""Progress on standard error: a live bar on a terminal, and a line now and then elsewhere."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from pdserve.bench.report.text import printable
from pdserve.bench.tally import Tally
from pdserve.bench.workload.sessions import planned_requests, totals
from pdserve.bench.workload.spec import Workload

_LINE_EVERY = 30


class BenchProgress:
    def say(self, text: str) -> None:
        with contextlib.suppress(OSError):  # a lost terminal must not end a search
            print(printable(text), file=sys.stderr, flush=True)

    @contextlib.contextmanager
    def step(self, text: str) -> Iterator[None]:
        began = time.monotonic()
        self.say(text)
        yield
        self.say(f"  ready in {time.monotonic() - began:.1f} s")

    @contextlib.contextmanager
    def showing(self, label: str, workload: Workload) -> Iterator[Callable[[Tally], None]]:
        total = totals(workload).requests if workload.spool else planned_requests(workload)
        said, due = "", time.monotonic() + _LINE_EVERY
        with _bar(printable(label)) as draw:

            def show(tally: Tally) -> None:
                nonlocal said, due
                elapsed = max(time.monotonic() - tally.origin, 1e-3)
                said = f"{tally.finished:,}{f' of {total:,}' if total else ''} requests"
                said += f", {tally.failed:,} failed" * bool(tally.failed)
                said += f" in {elapsed:.1f} s"
                now = f"{said}, {tally.in_flight:,} in flight"
                if draw:
                    draw(
                        tally.finished / total if total else elapsed / (workload.duration or 1), now
                    )
                elif time.monotonic() > due:
                    due += _LINE_EVERY
                    self.say(f"{label}: {now}")

            yield show
        self.say(f"{label}: {said}")


@contextlib.contextmanager
def _bar(label: str) -> Iterator[Callable[[float, str], None] | None]:
    if not sys.stderr.isatty():
        yield None
        return
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(20),
        progress.TextColumn("{task.fields[said]}", markup=False),
    )
    console = Console(stderr=True)
    with progress.Progress(*columns, console=console, transient=True, auto_refresh=False) as bar:
        task = bar.add_task(label, total=1, said="")
        yield lambda share, said: bar.update(task, completed=share, said=said, refresh=True)
