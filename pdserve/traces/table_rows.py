"""The rows of a CSV file, whatever its separator, and with any title above its header."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from pdserve.traces import fields
from pdserve.traces.request import BadRowError

_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 20
_FIGURES = re.compile(r"[\d\s.:/+\"TZ-]+([,;\t|][\d\s.:/+\"TZ-]*)+")


@dataclass(frozen=True)
class Header:
    line: int
    separator: str
    columns: list[str]

    @property
    def time_unit(self) -> float:
        """Seconds, as in BurstGPT, unless it is a Mooncake trace saved as a table."""
        return 0.001 if "blocks" in map(fields.field, self.columns) else 1


def find_header(lines: Sequence[str]) -> Header | None:
    """None for a file that is no table."""
    lines = [line[:4096] for line in lines[:_HEADER_WITHIN]]
    for number, line in enumerate(lines, 1):
        for separator in _SEPARATORS:
            columns = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            known = set(map(fields.field, columns)) - {None}
            # Alone, such a word is a header only on the first line. Elsewhere it is a prompt.
            if known & {"input", "text"} and (number == 1 or len(known) > 1):
                return Header(number, separator, columns)
    rest = [line for line in lines if line.strip()]
    if rest and all(map(_FIGURES.fullmatch, rest[1:] or rest)):
        fix = "Name its columns TIMESTAMP, ContextTokens and GeneratedTokens."
        raise BadRowError(1, "a table with no column of input lengths", fix)
    return None


def rows(header: Header, lines: Iterable[str]) -> Iterator[tuple[int, dict[str, str]]]:
    body = itertools.islice(lines, header.line, None)
    reader = csv.reader(body, delimiter=header.separator, skipinitialspace=True)
    width = len(header.columns)
    try:
        for cells in reader:
            line = header.line + reader.line_num
            if not "".join(cells).strip() or cells == header.columns:
                continue
            if "".join(cells[width:]).strip():
                fix = f"Put quotes round a value that has {header.separator!r} in it."
                raise BadRowError(line, f"{len(cells)} values under {width} columns", fix)
            yield line, dict(zip(header.columns, map(str.strip, cells), strict=False))
    except csv.Error as error:
        raise BadRowError(header.line + reader.line_num, str(error)) from None
