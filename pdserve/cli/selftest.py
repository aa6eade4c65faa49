import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pdserve.cli.options import Json
from pdserve.errors import PdserveError, UsageError

if TYPE_CHECKING:
    from pdserve.selftest.cases import Case
    from pdserve.selftest.report import Result


def run(
    model: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="A hub id or a folder. Default: a small one."),
    ] = None,
    device: Annotated[str, typer.Option(metavar="cuda|cpu", help="Where workers run.")] = "cuda",
    backend: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="nixl, mooncake or mooncake-rdma. May be repeated. Default: all."
        ),
    ] = None,
    args: Annotated[
        str | None, typer.Option(metavar="'FLAGS'", help="More SGLang arguments for every worker.")
    ] = None,
    engine: Annotated[
        str, typer.Option(metavar="sglang|simulated", help="Simulated is a rehearsal.")
    ] = "sglang",
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", readable=False, help="Default: selftest.json in $PDSERVE_HOME."
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Verify each transfer backend end to end on this host, and write a report.

    It starts deployments of its own on free GPUs, kills and heals their workers, and holds their
    text against a direct worker's. Exits with 1 if a check fails, or if none could be made.
    """
    from pdserve.host import discovery
    from pdserve.selftest import cases
    from pdserve.selftest.report import Report
    from pdserve.selftest.trial import Trial

    order = cases.Order(model, device.lower(), engine.lower(), backend or cases.BACKENDS, args)
    host = discovery.discover()
    split = [*cases.split(order, host), cases.unequal(order, host)]
    report = Report(host, [*split, cases.reference(order, host)])
    context = cases.context(report.cases[-1])
    out = _destination(out)
    _save(out, report.to_json())  # now, rather than find out in ten minutes that it cannot be

    def show(news: "Result | Case") -> None:
        if isinstance(news, cases.Case):
            print(f"starting {news.name}", file=sys.stderr, flush=True)
        else:
            print(_line(news), file=sys.stderr if as_json else sys.stdout, flush=True)

    try:
        Trial(report, context, show).run()
    finally:
        document = report.to_json()
        print(document if as_json else f"\n{report.summary()}", flush=True)
        _save(out, document)
        print(f"report: {out} (one file to attach to a bug; secrets are masked)", file=sys.stderr)
    if not report.ok:
        raise PdserveError(
            "the self-test failed\n  The report has each log as it was at the failure."
            if report.count("failed")
            else "nothing could be verified here"
        )


def _line(result: "Result") -> str:
    outcome = "FAILED" if result.outcome == "failed" else result.outcome
    took = "" if result.outcome == "skipped" else f"{result.seconds:.0f} s"
    return f"{result.backend:<14} {result.check:<17} {outcome:<7} {took:>6}  {result.detail}"


def _destination(out: Path | None) -> Path:
    from pdserve.store import home

    if out is None:
        home().mkdir(0o700, parents=True, exist_ok=True)
        return home() / "selftest.json"
    if out.exists() and not out.is_file():
        raise UsageError(f"{out} is not a file\n  Name one with --out, or use --json.")
    return out.resolve()


def _save(out: Path, document: str) -> None:
    from pdserve.host.files import write_atomically

    try:
        write_atomically(out, f"{document}\n")
    except OSError as error:
        raise UsageError(f"cannot write {out}: {error.strerror}\n  Name another --out.") from None
