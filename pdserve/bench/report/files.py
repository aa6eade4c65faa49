"""A result as files in a folder: JSON, CSV and a page."""

import contextlib
import csv
import io
import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

from ruamel.yaml import YAML

from pdserve.bench.client.record import kind
from pdserve.bench.metrics import POINTS, Summary
from pdserve.bench.tally import Records, good, latencies
from pdserve.errors import UsageError
from pdserve.host.files import write_atomically

Row = Mapping[str, Any]


def prepare(folder: Path) -> None:
    """Before the run, so that no result is lost to a mistyped --out."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot make the folder {folder}: {error.strerror}") from None
    if not os.access(folder, os.W_OK | os.X_OK):
        raise UsageError(f"cannot write in {folder}\n  Give another --out.")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[TextIO]:
    """For reports, which are there to be shared, and may be too long to build in memory."""
    temporary = path.with_name(f".{path.name}.new")
    try:
        with temporary.open("w", newline="", encoding="utf-8", errors="replace") as file:
            yield file
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_topology(path: Path, keys: Row, comment: str) -> None:
    """For its owner only, since `env` may hold secrets."""
    text, yaml = io.StringIO(), YAML(typ="safe", pure=True)
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.dump(json.loads(json.dumps(keys)), text)  # which has no shared lists to make anchors of
    write_atomically(path, f"# {comment}\n{text.getvalue()}")


def write_csv(path: Path, rows: Iterable[Row]) -> None:
    with replacing(path) as file:
        writer = csv.writer(file)
        for index, row in enumerate(rows):
            if not index:
                writer.writerow(row)
            writer.writerow(map(_cell, row.values()))


def _cell(value: object) -> object:
    if isinstance(value, float):
        return "" if math.isnan(value) else round(value, 4)
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"  # or a spreadsheet would run it
    return value


def request_rows(records: Records, slo: Mapping[str, float], **lead: object) -> Iterator[Row]:
    counts = ("input_tokens", "output_tokens", "cached_tokens")
    for record, tpot, met in zip(
        records, latencies(records)["tpot"], good(records, slo), strict=True
    ):
        error = int(record["error"])
        yield lead | {
            "request": int(record["number"]),
            "start_s": float(record["start_s"]),
            "ttft_ms": float(record["ttft_ms"]),
            "tpot_ms": math.nan if error else float(tpot),
            "e2e_ms": float(record["e2e_ms"]),
            **{name: int(record[name]) for name in counts},
            "met_slo": int(met),
            "error": kind(error) if error else "",
        }


def summary_row(summary: Summary, **lead: object) -> Row:
    rates = ("output_tokens_per_s", "requests_per_s", "goodput_per_s", "goodput_per_gpu")
    metrics: Sequence[str] = ("ttft", "tpot", "itl", "e2e")
    return {
        **lead,
        **summary["requests"],
        **{name: summary[name] for name in ("duration_s", *rates, "slo_attainment")},
        **{f"{m}_{p}_ms": summary[f"{m}_ms"][p] for m in metrics for p in ("mean", *POINTS)},
    }
