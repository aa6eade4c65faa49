"""Starts each topology in turn, and gives them all the same rounds of load."""

import contextlib
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pdserve.bench import baseline, deployer, verdict
from pdserve.bench.load import LoadRunner, Method, Run
from pdserve.bench.report.progress import BenchProgress
from pdserve.bench.workload.spec import Workload
from pdserve.errors import PdserveError, UsageError
from pdserve.planner.layout import Layout
from pdserve.topology.document import to_document
from pdserve.topology.model import SingleNodeTopology


@dataclass
class Variant:
    name: str
    keys: dict[str, Any] = field(repr=False)
    layout: Layout
    baseline_of: "Variant | None" = None
    gpu_ids: list[int] = field(default_factory=list)
    runs: list[Run] = field(default_factory=list)
    error: str | None = None


def variants(files: Sequence[Path], topologies: Sequence[SingleNodeTopology]) -> list[Variant]:
    if len({topology.engine for topology in topologies}) > 1:
        raise UsageError("one file is simulated and another is not\n  Give them one --engine.")
    names = [file.stem for file in files]
    if len(set(names)) < len(names):
        names = [
            f"{file} ({n})" if files.count(file) > 1 else str(file)
            for n, file in enumerate(files, 1)
        ]
    found = [
        Variant(name, to_document(topology), Layout.of(topology.workers))
        for name, topology in zip(names, topologies, strict=True)
    ]
    if len(found) > 1:
        return found
    [only] = found
    if not only.layout.split:
        raise UsageError(
            f"{files[0]} is already undivided, so there is no baseline to build\n"
            "  Give a second file, or let `pdserve bench tune` try the splits."
        )
    layout = baseline.undivided(
        only.layout, len({g for w in topologies[0].workers for g in w.gpu_ids})
    )
    name = "rival" if only.name == "undivided" else "undivided"
    return [only, Variant(name, baseline.reshaped(only.keys, layout), layout, only)]


def visits(count: int, rounds: int, passes: int) -> list[tuple[int, list[int]]]:
    """(entrant, its rounds), there and back: A B B A, so that a steady drift favours neither."""
    found: list[tuple[int, list[int]]] = []
    passes = min(passes, rounds)
    for number in range(passes):
        share = range(number * rounds // passes, (number + 1) * rounds // passes)
        for index in range(count)[:: -1 if number % 2 else 1]:
            if not found or found[-1][0] != index:
                found.append((index, []))
            found[-1][1].extend(share)
    return found


def contest(
    entered: Sequence[Variant],
    workload: Workload,
    method: Method,
    progress: BenchProgress,
    *,
    rounds: int,
    passes: int,
) -> bool:
    """Fills in each entrant's runs or error. False if it was interrupted."""
    with contextlib.suppress(KeyboardInterrupt), deployer.Deployer(progress) as host:
        for index, numbers in visits(len(entered), rounds, passes):
            variant = entered[index]
            if variant.error or sum(not each.error for each in entered) < 2:
                continue
            if variant.baseline_of:
                variant.keys = baseline.reshaped(
                    variant.keys, variant.layout, variant.baseline_of.gpu_ids
                )
            try:
                served = host.serve(variant.keys, f"{variant.name}: {variant.layout}")
                variant.gpu_ids = served.gpu_ids
                load = LoadRunner(served, workload, method, progress)
                for number in numbers:
                    seeded = dataclasses.replace(workload, seed=workload.seed + number)
                    run = load.run(seeded, f"{variant.name}, round {number + 1} of {rounds}")
                    if run.tally.interrupted:
                        raise KeyboardInterrupt
                    variant.runs.append(run)
                    if run.tally.failed:
                        deployer.settle(served)
            except PdserveError as error:
                variant.error = str(error)
                progress.say(f"{variant.name} is out: {error}")
        return True
    return False


def outcome(entered: Sequence[Variant], workload: Workload) -> dict[str, Any]:
    rounds = {each.name: [run.summary for run in each.runs] for each in entered}
    judged = {name: summaries for name, summaries in rounds.items() if len(summaries) > 1}
    if len(judged) > 1:
        result = verdict.judge(judged, open_loop=not workload.concurrency)
        splits = {each.name: each.layout.split for each in entered if each.name in judged}
        if result["winner"] and len(set(splits.values())) > 1:
            advice = "Split" if splits[result["winner"]] else "Do not split"
            result["verdict"] = f"{advice}: {result['verdict']}"
    else:
        broken = ", ".join(each.name for each in entered if each.error)
        why = f"{broken} did not run" if broken else "each layout needs two rounds"
        result = {
            "verdict": f"No verdict: {why}.",
            "winner": None,
            "metric": None,
            "differences": [],
        }
    warnings = [said for each in rounds.values() for one in each for said in one["warnings"]]
    for name, summaries in rounds.items():
        if failed := sum(summary["requests"]["failed"] for summary in summaries):
            kinds = sorted({kind for summary in summaries for kind in summary["errors"]})
            warnings.append(f"{failed} requests to {name} failed: {', '.join(kinds)}.")
    if len({len(each.gpu_ids) for each in entered if each.runs}) > 1:
        warnings.append("the layouts differ in size, so the same load is lighter on the larger.")
    layouts = [
        {
            "name": each.name,
            "layout": str(each.layout),
            **each.layout.every_role(),
            "gpus": len(each.gpu_ids) or each.layout.gpus,
            "gpu_ids": each.gpu_ids,
            "error": each.error,
            "estimates": verdict.estimates(rounds[each.name]),
            "rounds": rounds[each.name],
        }
        for each in entered
    ]
    return result | {"confidence": verdict.CONFIDENCE, "layouts": layouts, "warnings": warnings}
