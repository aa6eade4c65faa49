import contextlib
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from pdserve.cli.options import Device, Engine, File, Json, print_json
from pdserve.errors import UsageError

if TYPE_CHECKING:
    from pdserve.supervisor.status import Status
    from pdserve.supervisor.store import Store
    from pdserve.topology.model import SingleNodeTopology


def run(
    file: File,
    name: Annotated[
        str | None, typer.Option(metavar="NAME", help="Default: the file's name, less its ending.")
    ] = None,
    detach: Annotated[
        bool, typer.Option("--detach", "-d", help="Return once ready, and keep serving.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the processes, and start nothing.")
    ] = False,
    env: Annotated[
        list[str] | None, typer.Option(metavar="K=V", help="For every worker. May be repeated.")
    ] = None,
    device: Device = None,
    engine: Engine = None,
    as_json: Json = False,
) -> None:
    """Start a deployment, prove that it works, and keep it so."""
    from pdserve.host import gpus
    from pdserve.supervisor.store import Store, name_for
    from pdserve.topology.loader import load

    topology = load(
        file,
        device=device,
        engine=engine,
        env=_variables(env or []),
        count_gpus=lambda: len(gpus.visible()),
    )
    store = Store(name_for(file) if name is None else name)
    if dry_run:
        _dry_run(topology, as_json)
    else:
        _start(topology, store, detach, as_json)


def _variables(words: Sequence[str]) -> dict[str, str]:
    if not all("=" in word for word in words):
        raise UsageError("--env takes NAME=value\n  Exported variables reach the workers anyway.")
    return dict(word.split("=", 1) for word in words)


def _dry_run(topology: "SingleNodeTopology", as_json: bool) -> None:
    from pdserve.cli import render
    from pdserve.supervisor.plan import Plan

    with contextlib.closing(Plan(topology, dry_run=True)) as plan:
        described = plan.describe()
    for warning in described["warnings"]:
        print(f"warning: {warning}", file=sys.stderr)
    if as_json:
        print_json(described)
    else:
        print(render.dry_run(described))


def _start(topology: "SingleNodeTopology", store: "Store", detach: bool, as_json: bool) -> None:
    from pdserve.cli import render
    from pdserve.cli.progress import Progress
    from pdserve.supervisor import detached
    from pdserve.supervisor.runner import Runner, StoppedEarlyError

    def announce(status: "Status") -> None:
        progress.announce(status.model_dump_json(indent=2) if as_json else render.ready(status))

    with contextlib.closing(Progress()) as progress:
        if detach:
            announce(detached.launch(topology, store, progress.hear))
            return
        runner = Runner(topology, store, progress.hear, own_process=True)
        runner.stop_on_signals()
        runner.start()
        with contextlib.suppress(StoppedEarlyError):
            announce(runner.ready.result())
        runner.done.result()
