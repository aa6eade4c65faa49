"""Reads CSV as people save it: any usual separator, a title above the header, and empty rows."""

import csv
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

HEADER_WITHIN = 20  # lines
_SEPARATORS = ",;\t|"


class CsvError(Exception):
    """Nothing from this line on can be read."""

    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


class CsvHeader(NamedTuple):
    line: int
    separator: str
    columns: list[str]

    def overflows(self, cells: list[str]) -> bool:
        return any(map(str.strip, cells[len(self.columns) :]))


def possible_headers(lines: Sequence[str]) -> Iterator[CsvHeader]:
    """Each early line under each separator. The caller knows its header by the names in it."""
    for number, line in enumerate(lines[:HEADER_WITHIN], 1):
        for separator in _SEPARATORS:
            reader = csv.reader([line], delimiter=separator, skipinitialspace=True)
            yield CsvHeader(number, separator, next(reader, []))


def rows(
    header: CsvHeader, lines: Iterable[str], *, padded: bool = True, strict: bool = False
) -> Iterator[tuple[int, list[str]]]:
    """Each row under the header that is not empty, with the number of the line that it begins on.

    `padded` drops spaces after a separator, and `strict` refuses stray quotes.
    """
    body = itertools.islice(lines, header.line, None)
    reader = csv.reader(body, delimiter=header.separator, skipinitialspace=padded, strict=strict)
    line = header.line + 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        raise CsvError(line, str(error)) from None
