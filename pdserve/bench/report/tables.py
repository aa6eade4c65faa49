"""A result's figures as rows of text, for the terminal and the page alike."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from pdserve.bench import verdict

Document = Mapping[str, Any]
NAMES = {"ttft": "TTFT", "tpot": "TPOT", "itl": "ITL", "e2e": "End to end"}


class Table(NamedTuple):
    title: str
    rows: list[list[str]]  # the first is the header
    left: tuple[int, ...] = (0,)  # the columns of words


def figure(value: float | None) -> str:
    """Three digits, and no exponent."""
    if value is None:
        return "-"
    digits = next((n for n, least in enumerate((99.95, 9.995, 0.9995)) if abs(value) >= least), 3)
    return f"{value:,.{digits if value else 0}f}"


def headlines(summary: Document) -> list[tuple[str, str]]:
    found = [
        ("output tokens/s", figure(summary["output_tokens_per_s"])),
        ("requests/s", figure(summary["requests_per_s"])),
    ]
    if summary["slo_ms"]:
        found.append(("goodput/s", figure(summary["goodput_per_s"])))
        found.append(("within the SLO", f"{summary['slo_attainment'] or 0:.1%}"))
    if summary["gpus"]:
        found.append(("goodput/s per GPU", figure(summary["goodput_per_gpu"])))
    return found


def of(document: Document) -> list[Table]:
    make = {"load": _load, "compare": _compare, "tune": _tune}[document["kind"]]
    return [table for table in make(document) if len(table.rows) > 1]


def _load(summary: Document) -> list[Table]:
    points, slo = ["mean", "p50", "p90", "p95", "p99", "max"], summary["slo_ms"]
    latency = [["ms", *points] + ["SLO"] * bool(slo)]
    for key, name in NAMES.items():
        figures = [summary[f"{key}_ms"][point] for point in points] + [slo.get(key)] * bool(slo)
        latency.append([name, *map(figure, figures)])
    errors = [["error", "requests", "example"]]
    errors += [[k, f"{n:,}", summary["error_examples"][k]] for k, n in summary["errors"].items()]
    gpus = [["GPU", "busy %", "most GiB", "watts"]]
    for card in summary["gpu_use"]:
        memory = card["most_memory_bytes"] and card["most_memory_bytes"] / 2**30
        figures = [card["busy_percent"], memory, card["watts"]]
        gpus.append([f"{card['id']} {card['name']}", *map(figure, figures)])
    return [Table("Latency", latency), Table("Errors", errors, (0, 2)), Table("GPU use", gpus)]


def _compare(document: Document) -> list[Table]:
    layouts = [each for each in document["layouts"] if each["estimates"]]
    with_slo = bool(document["slo_ms"])
    measures = [each for each in verdict.MEASURES if with_slo or each is not verdict.GOODPUT]
    means = [["mean ± 95%", *(each["name"] for each in layouts)]]
    means += [["layout", *(each["layout"] for each in layouts)]] if layouts else []
    for measure in measures if layouts else ():
        cells = [each["estimates"].get(measure.key) for each in layouts]
        texts = [
            f"{figure(c['mean'])} ± {figure(c['high'] - c['mean'])}" if c else "-" for c in cells
        ]
        means.append([measure.title + ", ms" * ("_ms" in measure.key), *texts])
    tables = [Table("Results", means)]
    titles = {measure.key: measure.title for measure in measures}
    for a, b in dict.fromkeys((gap["a"], gap["b"]) for gap in document["differences"]):
        rows = [[f"{a} against {b}", "difference (95% interval)", "better"]]
        rows += [
            [titles[gap["metric"]], verdict.worded(gap), gap["better"] or "no difference"]
            for gap in document["differences"]
            if gap["b"] == b and gap["metric"] in titles
        ]
        tables.append(Table("Differences", rows, (0, 2)))
    return [*tables, _broken(document, "name")]


def _tune(document: Document) -> list[Table]:
    rows = [["layout", "GPUs", "goodput/GPU", "requests/s", "failed at", "trials", "result"]]
    for each in document["layouts"]:
        failed = each["failed_at_per_gpu"] and each["failed_at_per_gpu"] * each["gpus"]
        figures = map(figure, (each["goodput_per_gpu"], each["rate_per_s"], failed))
        rows.append(
            [each["layout"], str(each["gpus"]), *figures, str(each["trials"]), each["state"]]
        )
    return [Table("Layouts", rows, (0, 6)), _broken(document, "layout")]


def _broken(document: Document, key: str) -> Table:
    rows = [
        [each[key], each["error"].split("\n")[0]] for each in document["layouts"] if each["error"]
    ]
    return Table("Failures", [["would not run", "why"], *rows], (0, 1))
