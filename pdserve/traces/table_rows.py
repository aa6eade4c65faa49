"""The rows of a trace that is a table."""

import re
from collections.abc import Iterable, Iterator, Sequence

from pdserve import delimited
from pdserve.delimited import CsvHeader
from pdserve.traces import fields
from pdserve.traces.request import BadRowError

_FIGURES = re.compile(r"[\d\s.:/+\"TZ-]+([,;\t|][\d\s.:/+\"TZ-]*)+")


def time_unit(header: CsvHeader) -> float:
    """Seconds, as in BurstGPT, unless it is a Mooncake trace saved as a table."""
    return 0.001 if "blocks" in map(fields.field, header.columns) else 1


def find_header(lines: Sequence[str]) -> CsvHeader | None:
    """None for a file that is no table."""
    lines = [line[:4096] for line in lines[: delimited.HEADER_WITHIN]]
    for header in delimited.possible_headers(lines):
        known = set(map(fields.field, header.columns)) - {None}
        # Alone, such a word is a header only on the first line. Elsewhere it is a prompt.
        if known & {"input", "text"} and (header.line == 1 or len(known) > 1):
            return header
    rest = [line for line in lines if line.strip()]
    if rest and all(map(_FIGURES.fullmatch, rest[1:] or rest)):
        fix = "Name its columns TIMESTAMP, ContextTokens and GeneratedTokens."
        raise BadRowError(1, "a table with no column of input lengths", fix)
    return None


def rows(header: CsvHeader, lines: Iterable[str]) -> Iterator[tuple[int, dict[str, str]]]:
    width = len(header.columns)
    try:
        for line, cells in delimited.rows(header, lines):
            if header.overflows(cells):
                fix = f"Put quotes round a value that has {header.separator!r} in it."
                raise BadRowError(line, f"{len(cells)} values under {width} columns", fix)
            if cells != header.columns:
                yield line, dict(zip(header.columns, map(str.strip, cells), strict=False))
    except delimited.CsvError as error:
        raise BadRowError(error.line, str(error)) from None
