"""Reads JSONL, CSV or text, a row at a time."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO

from pdserve import delimited, encoding
from pdserve.batch import codec
from pdserve.batch.locations import Location
from pdserve.batch.rows import RowError, RowRequest, RowTemplate

LONGEST_LINE = 16 << 20  # characters
FORMATS = ("jsonl", "csv", "text")

_BY_ENDING = {"jsonl": "jsonl", "ndjson": "jsonl", "json": "jsonl", "csv": "csv", "tsv": "csv"}
_LOOKS_LIKE_JSON = re.compile(r'\s*(\[\s*)?\{\s*"')
_BYTE = re.compile(r"\(byte (\d+)\)")  # where msgspec says that an error is
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # the second is what a byte that is not UTF-8 becomes

Rows = Iterator[tuple[int, object]]  # a line number, and a row or a `RowError`


class _UnreadableError(Exception):
    """Nothing after this line can be read."""


@dataclass(frozen=True)
class Source:
    location: Location
    template: RowTemplate = field(default_factory=RowTemplate)
    format: str | None = None  # None: by the name's ending, else by the first line

    def __iter__(self) -> Iterator[tuple[int, RowRequest | RowError]]:
        """Each row that is not empty, with the number of the line that it begins on."""
        with self.location.reading() as file:
            charset = encoding.detect(file.read(4))
        with (
            self.location.reading() as file,
            io.TextIOWrapper(file, charset, "surrogateescape") as text,
        ):
            try:
                for number, (line, row) in enumerate(self._rows(_lines(text)), 1):
                    yield line, self._request(row, number)
            except _UnreadableError as error:
                yield error.args[0], RowError(error.args[1])

    def _request(self, row: object, number: int) -> RowRequest | RowError:
        try:
            return row if isinstance(row, RowError) else self.template.request(row, number)
        except RowError as error:
            return error

    def _rows(self, lines: Iterator[str]) -> Rows:
        head = list(itertools.islice(lines, delimited.HEADER_WITHIN))
        lines = itertools.chain(head, lines)
        endings = self.location.name.lower().split(".")[1:]
        kind = self.format or next((_BY_ENDING[e] for e in endings[-2:] if e in _BY_ENDING), None)
        if kind == "csv":
            return _table(lines, head, self.template.column)
        numbered = ((n, line) for n, line in enumerate(lines, 1) if not line.isspace())
        first = next((line for line in head if not line.isspace()), "")
        if kind == "jsonl" or (kind is None and _LOOKS_LIKE_JSON.match(first)):
            if first.strip() in ("[", "{") or first.lstrip().startswith("[{"):
                fix = "write one object on each line, as `jq -c '.[]'` does"
                raise _UnreadableError(head.index(first) + 1, f"this is JSON, not JSONL; {fix}")
            return ((number, _parsed(line)) for number, line in numbered)
        return ((number, line.removesuffix("\n")) for number, line in numbered)


def _lines(text: IO[str]) -> Iterator[str]:
    for number in itertools.count(1):
        try:
            line = text.readline(LONGEST_LINE + 1)
        except UnicodeError as error:
            raise _UnreadableError(number, f"{error}; save the file as UTF-8") from None
        if not line:
            return
        if len(line) > LONGEST_LINE:
            raise _UnreadableError(number, f"longer than {LONGEST_LINE:,} characters")
        if "\0" in line or (not line.isascii() and _NOT_TEXT.search(line)):
            raise _UnreadableError(number, "not UTF-8 text; save the file as UTF-8")
        yield line.removeprefix("\ufeff") or "\n"  # where files were joined by `cat`


def _parsed(line: str) -> object:
    try:
        return codec.decode(line)
    except ValueError as error:
        return RowError(f"not JSON: {_BYTE.sub(lambda at: _column(line, int(at[1])), str(error))}")


def _column(line: str, offset: int) -> str:
    before = line.encode()[:offset].decode(errors="ignore")
    return f"at column {min(len(before) + 1, len(line))}"


def _key(heading: str) -> str:
    return re.sub(r"[\s_-]+", "_", heading.strip().casefold())


def _header(head: list[str], column: str) -> delimited.CsvHeader:
    """The line that names the prompts' column."""
    for header in delimited.possible_headers(head):
        names = list(map(_key, header.columns))
        if names.count(_key(column)) > 1:
            raise _UnreadableError(header.line, f"two columns are headed `{column}`; rename one")
        if _key(column) in names:
            return header._replace(columns=names)
    fix = "name it with --column, or read each line as a prompt with --format text"
    raise _UnreadableError(1, f"no column is headed `{column}`; {fix}")


def _table(lines: Iterator[str], head: list[str], column: str) -> Rows:
    csv.field_size_limit(LONGEST_LINE)
    above, separator, names = header = _header(head, column)
    id_column = next((name for name in ("custom_id", "id") if name in names), None)
    padded = f"{separator} " in head[above - 1]  # else a prompt's leading space is its own
    try:
        for line, cells in delimited.rows(header, lines, padded=padded, strict=True):
            row = dict(zip(names, cells, strict=False))
            if header.overflows(cells):
                fix = f"put a cell that holds {separator!r} in double quotes"
                yield line, RowError(f"{len(cells)} cells under {len(names)} headings; {fix}")
            elif list(map(_key, cells)) != names:
                custom_id = {"custom_id": row.get(id_column, "").strip()} if id_column else {}
                yield line, {column: row.get(_key(column), ""), **custom_id}
    except delimited.CsvError as error:
        raise _UnreadableError(error.line, f"{error}; check this row's quotes") from None
