import sys
from pathlib import Path
from typing import Annotated

import typer

from pdserve.cli.options import Device, Engine, HostFile, Json, Name, print_json
from pdserve.errors import UsageError


def run(
    paths: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[FILE | PATH...]",
            help="A topology file. With --logs: log files, folders, or - for standard input.",
            readable=False,
            allow_dash=True,
        ),
    ] = None,
    logs: Annotated[
        bool, typer.Option("--logs", help="Explain logs. Default: the deployment's.")
    ] = False,
    bundle: Annotated[
        bool, typer.Option("--bundle", help="Pack a bug report, with secrets removed.")
    ] = False,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="PATH", help="For --bundle.")
    ] = None,
    host_file: HostFile = None,
    waive: Annotated[
        list[str] | None, typer.Option(metavar="CODE", help="Let a finding pass. May be repeated.")
    ] = None,
    name: Name = None,
    device: Device = None,
    engine: Engine = None,
    as_json: Json = False,
) -> None:
    """Check this host, or a topology on it; explain a failure.

    Exits with 1 if the host or FILE has an error, and with 0 if logs could be read.
    """
    from pdserve.cli import doctor_work as work
    from pdserve.findings import Severity

    paths = paths or []
    if paths[1:] and not logs:
        raise UsageError("doctor takes one topology file\n  To read logs, add --logs.")
    misplaced = {
        "--output needs --bundle": output and not bundle,
        "--name needs --logs with no path, or --bundle": name and (paths if logs else not bundle),
        "--device and --engine need a topology file": (device or engine) and (logs or not paths),
        "--host-file and --waive do not go with --logs": logs and (host_file or waive),
    }
    for message in filter(misplaced.get, misplaced):
        raise UsageError(f"{message}\n  See `pdserve doctor --help`.")

    file = paths[0] if paths and not logs else None
    inquiry = work.DoctorOptions(file, host_file, tuple(waive or ()), device, engine)
    if bundle:
        from pdserve.cli import doctor_bundle

        report = doctor_bundle.pack(inquiry, paths if logs else [], name, output)
    else:
        report = work.explain(paths, name) if logs else work.examine(inquiry)
    for note in report.notes:
        print(f"warning: {note}", file=sys.stderr)
    if as_json:
        print_json(report.document())
    else:
        print(report.text())
    if not (logs or bundle) and any(each.severity is Severity.ERROR for each in report.findings):
        raise typer.Exit(1)
