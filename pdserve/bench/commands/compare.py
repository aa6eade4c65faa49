"""`pdserve bench compare`."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from pdserve.bench import arguments, compare, curves, deployer
from pdserve.bench.commands.result import Document, condensed, heading, publish
from pdserve.bench.options import Options
from pdserve.bench.report import files
from pdserve.bench.report.progress import BenchProgress
from pdserve.bench.tally import Histogram
from pdserve.bench.workload.sessions import totals
from pdserve.errors import UsageError


def run(
    options: Options,
    paths: Sequence[Path],
    *,
    rounds: int,
    passes: int,
    device: str | None,
    engine: str | None,
) -> Document:
    workload, method = arguments.check(options)
    if options.salt:
        raise UsageError("--salt would let rounds share a prefix cache\n  Leave it out.")
    topologies = [deployer.read(path, device, engine) for path in paths]
    entered, first = compare.variants(paths, topologies), topologies[0]
    method = dataclasses.replace(method, slo=method.slo or first.slo_ms)
    simulated = first.engine == "simulated"
    source = None if simulated else first.model_path
    with arguments.completed(options, workload, method, source, first.revision) as (
        workload,
        method,
    ):
        if options.dry_run:
            layouts = [f"{each.name}: {each.layout}" for each in entered]
            return dataclasses.asdict(totals(workload)) | {"rounds": rounds, "layouts": layouts}
        if options.out:
            files.prepare(options.out)
        whole = compare.contest(
            entered, workload, method, BenchProgress(), rounds=rounds, passes=passes
        )
    own = {"rounds": rounds, "passes": passes, "device": device, "engine": engine}
    models = ", ".join(dict.fromkeys(topology.model_name for topology in topologies))
    document: Document = heading("compare", models, simulated, method) | {
        "workload": arguments.described(options, workload),
        **compare.outcome(entered, workload),
        "interrupted": not whole,
        "reproduce": arguments.command(["compare", *map(str, paths)], options, own),
    }
    document["warnings"] = condensed(document["warnings"])
    if not whole:
        document["warnings"].append("interrupted: only the rounds that had finished are counted.")
    if options.out:
        _write(document, entered, options.out)
    return document


def _write(document: Document, entered: Sequence[compare.Variant], folder: Path) -> None:
    runs = [
        (run, {"layout": each.name, "round": number})
        for each in entered
        for number, run in enumerate(each.runs, 1)
    ]
    slo = document["slo_ms"]
    rows = (
        row for run, lead in runs for row in files.request_rows(run.tally.records(), slo, **lead)
    )
    files.write_csv(folder / "requests.csv", rows)
    files.write_csv(folder / "summary.csv", (files.summary_row(r.summary, **x) for r, x in runs))
    drawn: dict[str, curves.Curves] = {each.name: {} for each in entered}
    for each in entered:
        if each.baseline_of:
            files.write_topology(
                folder / "undivided.yaml", each.keys, "The baseline that compare built."
            )
        if each.runs:
            gaps = Histogram()
            gaps.counts += sum(run.tally.gaps.counts for run in each.runs)
            records = curves.in_series([run.tally.records() for run in each.runs])
            drawn[each.name] = curves.of(records, gaps)
    publish(document, drawn, folder)
