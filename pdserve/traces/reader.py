"""Opens a trace, tells its format, and gives its requests in order of time."""

import contextlib
import gzip
import heapq
import io
import itertools
import os
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

from pdserve import encoding
from pdserve.errors import UsageError
from pdserve.traces import fields, json_rows, table_rows
from pdserve.traces.request import BadRowError, Count, TraceRequest, estimate_tokens

_HEAD = 1 << 16
_SORTED_WITHIN = 10_000

Numbered = Iterator[tuple[int, TraceRequest]]


def read(path: str | os.PathLike[str], count: Count = estimate_tokens) -> Iterator[TraceRequest]:
    """Streams the file. `count` gives the tokens in a text. A bad file raises `UsageError`."""
    try:
        with _opened(Path(path)) as file:
            found = _requests(file, count)
            if (first := next(found, None)) is None:
                raise UsageError(f"{path}: the trace has no requests")
            yield from _in_order(first, found)
    except BadRowError as error:
        raise UsageError(f"{path}:{error}") from None
    except UnicodeError:
        raise UsageError(f"{path}: not UTF-8 text\n  Save it as UTF-8.") from None
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise UsageError(f"cannot read the trace {path}: {reason}") from None


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[TextIO]:
    with path.open("rb") as raw:
        data: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
        with io.TextIOWrapper(data, encoding.detect(data.peek(4))) as file:
            yield file


def _requests(file: TextIO, count: Count) -> Numbered:
    head = file.read(_HEAD)
    if "\0" in head:
        raise UnicodeError
    rows: Iterable[tuple[int, Any]]
    if json_rows.is_json(head):
        rows, time_unit = json_rows.rows(head, file), 0.001
    elif header := table_rows.find_header(head.split("\n")):
        rows, time_unit = table_rows.rows(header, _lines(head, file)), table_rows.time_unit(header)
    else:
        rows, time_unit = enumerate(map(str.strip, _lines(head, file)), 1), 1
    for line, row in rows:
        if not isinstance(row, str | dict):
            raise BadRowError(line, f"expected an object or a prompt, got {type(row).__name__}")
        known = {"text": row} if isinstance(row, str) else fields.named(row)
        try:
            for request in fields.requests(known, count, time_unit):
                yield line, request
        except ValueError as error:
            raise BadRowError(line, str(error)) from None


def _lines(head: str, file: TextIO) -> Iterator[str]:
    limit = json_rows.MAX_ROW
    begun = io.StringIO(head + file.readline(limit))
    lines = itertools.chain(begun, iter(lambda: file.readline(limit), ""))
    for number, line in enumerate(lines, 1):
        if len(line) >= limit:
            raise BadRowError(number, f"a line is over {limit >> 20} MB")
        yield line


def _in_order(first: tuple[int, TraceRequest], rest: Numbered) -> Iterator[TraceRequest]:
    """Logs are written as requests end, so they are often a little out of order."""
    everything = itertools.chain([first], rest)
    if first[1].at is None:
        for line, request in everything:
            if request.at is not None:
                raise BadRowError(line, "a timestamp, though the first request has none")
            yield request
        return
    origin = latest = None
    for at, line, _, request in _nearly_sorted(everything):
        if latest is not None and at < latest:
            fix = f"Sort the file by time. Only rows within {_SORTED_WITHIN:,} are sorted for you."
            raise BadRowError(line, "this request is earlier than those far above it", fix)
        origin, latest = at if origin is None else origin, at
        yield request._replace(at=round(at - origin, 6))


def _nearly_sorted(requests: Numbered) -> Iterator[tuple[float, int, int, TraceRequest]]:
    held: list[tuple[float, int, int, TraceRequest]] = []
    for index, (line, request) in enumerate(requests):
        if request.at is None:
            raise BadRowError(line, "no timestamp, though the first request has one")
        heapq.heappush(held, (request.at, line, index, request))
        if len(held) > _SORTED_WITHIN:
            yield heapq.heappop(held)
    yield from sorted(held)
