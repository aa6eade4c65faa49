"""`pdserve bench`, with `compare` and `tune` under it."""

import functools
import inspect
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from pdserve.bench.options import Options, option
from pdserve.cli.options import Device, Engine, File, print_json
from pdserve.errors import UsageError

app = typer.Typer(name="bench", add_completion=False, rich_markup_mode=None)


def _with_options(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command each field of `Options` as an option, and passes them as `options`."""
    shared = inspect.signature(Options).parameters
    own = inspect.signature(command).parameters

    @functools.wraps(command)
    def run(**values: Any) -> None:
        command(options=Options(**{name: values.pop(name) for name in shared}), **values)

    parameters = [each for each in (*own.values(), *shared.values()) if each.name != "options"]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    return run


@app.callback(invoke_without_command=True)
@_with_options
def _load(
    options: Options,
    context: typer.Context,
    url: Annotated[
        str | None, option("URL", "An OpenAI-compatible server. Default: the running deployment.")
    ] = None,
    name: Annotated[str | None, option("NAME", "Or a deployment, if several run.")] = None,
    model: Annotated[str | None, option("M", "Default: the only one served.")] = None,
    api_key: Annotated[str | None, option("KEY", "Default: $OPENAI_API_KEY, with --url.")] = None,
    gpus: Annotated[int | None, option("N", "Behind --url, for goodput per GPU.", min=1)] = None,
) -> None:
    """Measure a server under load, compare layouts, or search for the best."""
    if verb := context.invoked_subcommand:
        if options != Options() or any((url, name, model, api_key, gpus)):
            raise UsageError(f"options go after `{verb}`\n  Write `pdserve bench {verb} FILE ...`.")
        return
    from pdserve.bench.commands import load

    key = api_key or (os.environ.get("OPENAI_API_KEY") if url else None)
    work = functools.partial(load.run, url=url, name=name, model=model, key=key, gpus=gpus)
    _report(options, work, lambda result: result["requests"]["ok"])


@app.command("compare")
@_with_options
def _compare(
    options: Options,
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", readable=False)],
    rounds: Annotated[int, option("N", "Runs of each. Default: 6.", min=2, max=1000)] = 6,
    passes: Annotated[int, option("N", "Default: 2, which is A B B A.", min=1)] = 2,
    device: Device = None,
    engine: Engine = None,
) -> None:
    """Run one workload on each topology, and say which won.

    Given one split topology, it builds an undivided baseline on the same GPUs.
    """
    from pdserve.bench.commands import compare

    work = functools.partial(
        compare.run, paths=files, rounds=rounds, passes=passes, device=device, engine=engine
    )
    _report(options, work, lambda result: result["metric"])


@app.command("tune")
@_with_options
def _tune(
    options: Options,
    file: File,
    gpus: Annotated[int | None, option("N", "Default: the file's gpu_budget.", min=1)] = None,
    tp: Annotated[str | None, option("1,2,4", "TP sizes. Default: those that fit.")] = None,
    time_budget: Annotated[str | None, option("T", "Stop with the best so far: 45m.")] = None,
    fresh: Annotated[bool, typer.Option("--fresh", help="Do not resume.")] = False,
    device: Device = None,
    engine: Engine = None,
) -> None:
    """Find the layout with the highest sustainable goodput per GPU.

    --duration (default 30s) or --requests is that of one trial, and --rate is the first one tried.
    """
    from pdserve.bench.commands import tune

    limits: dict[str, Any] = {"gpus": gpus, "tp": tp, "time_budget": time_budget, "fresh": fresh}
    work = functools.partial(tune.run, path=file, device=device, engine=engine, **limits)
    _report(options, work, lambda result: result["winner"])


def _report(
    options: Options,
    work: Callable[[Options], dict[str, Any]],
    succeeded: Callable[[dict[str, Any]], object],
) -> None:
    from pdserve.bench.report import text

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a job's time limit, for one
    result = work(options)
    for warning in result.get("warnings", ()):
        print(text.printable(f"warning: {warning}"), file=sys.stderr)
    if options.as_json:
        print_json(result)
    else:
        print(text.dry_run(result) if options.dry_run else text.render(result))
    if not options.dry_run and (result["interrupted"] or not succeeded(result)):
        raise typer.Exit(130 if result["interrupted"] else 1)
