"""Arguments that several verbs take, and the one way to print JSON."""

import json
from pathlib import Path
from typing import Annotated

import typer

File = Annotated[Path, typer.Argument(metavar="FILE", help="A topology file.", readable=False)]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
Name = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", help="Default: the only deployment running, else the most recent."
    ),
]
Follow = Annotated[bool, typer.Option("--follow", "-f", help="Keep printing until it stops.")]
Device = Annotated[str | None, typer.Option(metavar="cuda|cpu", help="Overrides the file.")]
Env = Annotated[
    list[str] | None, typer.Option(metavar="K=V", help="For every worker. May be repeated.")
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Show the steps, and change nothing.")]
NoWait = Annotated[bool, typer.Option("--no-wait", help="Return once the change is accepted.")]
HostFile = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE", readable=False, help="Output of `doctor --json`, in place of this machine."
    ),
]
Engine = Annotated[str | None, typer.Option(metavar="sglang|simulated", help="Overrides the file.")]


def print_json(document: object) -> None:
    print(json.dumps(document, indent=2), flush=True)
