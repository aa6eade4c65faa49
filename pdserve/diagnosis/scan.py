"""Finds the root cause in a set of logs. The loudest error is usually a consequence."""

import math
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

from pdserve.diagnosis import catalogue, lines, sources
from pdserve.diagnosis.reader import ScannedLog
from pdserve.diagnosis.verdicts import UNKNOWN, LineVerdict
from pdserve.engine.logs import plain
from pdserve.errors import UsageError
from pdserve.findings import Finding, Severity

_MOST_UNKNOWN = 5
_MOST_PLACES = 4
_ROTATED = re.compile(r"(?<=\.log)\.[0-9]$")


class _Rank(IntEnum):
    CAUSE = 0
    SUSPECT = 1  # an unknown line at the level of an error
    CONSEQUENCE = 2
    WARNING = 3
    INFO = 4
    EARLIER_RUN = 5


@dataclass(frozen=True)
class _Event:
    rank: _Rank
    moment: float
    source: str
    verdict: LineVerdict


def diagnose(paths: Sequence[Path], since: Mapping[Path, int] | None = None) -> list[Finding]:
    """Root cause first. A path is a file, a folder or `-`.

    `since` gives the byte at which to begin a file. One that has become shorter, as after a
    rotation, is read whole. Raises `UsageError` for what cannot be read.
    """
    logs = []
    for path in sources.expand(paths):
        try:
            offset = (since or {}).get(path, 0)
            offset = offset if offset and offset <= path.stat().st_size else 0
            skipped = sources.lines_before(path, offset) if offset else 0
            name = "stdin" if path == sources.STDIN else str(path)
            logs.append(ScannedLog(name, sources.blocks(path, offset), skipped))
        except OSError as error:
            raise UsageError(
                f"cannot read {path}: {error.strerror or error}\n"
                "  Name log files, folders of them, or - for standard input."
            ) from None
    if since is None and logs and all(log.empty for log in logs):
        fix = "Name the log itself. SGLang writes to standard error, so a pipe needs 2>&1."
        return [catalogue.finding("not-checked", f"{plain(logs[0].name)} holds no text", fix=fix)]
    return _findings(logs, every_life=since is not None)


def diagnose_text(text: str, source: str) -> list[Finding]:
    """For a process's last output, or the text of an error."""
    return _findings([ScannedLog(source, [text.encode(errors="replace")])], every_life=False)


def root_error(output: str, *, marked_only: bool = False) -> str | None:
    """The line that says why a process ended.

    If it was ended from outside, only an error that the engine itself marks as fatal counts.
    """
    events = _events([ScannedLog("", [output.encode(errors="replace")])], every_life=False)
    errors = [e for e in events if e.rank <= _Rank.CONSEQUENCE and e.verdict.marked >= marked_only]
    first = min(errors, key=lambda event: (event.rank, event.moment), default=None)
    return first.verdict.quote.partition("\n")[0] if first else None


def _findings(logs: Sequence[ScannedLog], *, every_life: bool) -> list[Finding]:
    groups: dict[object, list[_Event]] = {}
    for event in sorted(_events(logs, every_life), key=lambda event: (event.rank, event.moment)):
        verdict = event.verdict
        words = "".join(filter(str.isalpha, verdict.quote)) if verdict.code == UNKNOWN else ""
        groups.setdefault((verdict.code, words), []).append(event)
    found = [_finding(events) for events in groups.values()]
    surplus = [finding for finding in found if finding.code == UNKNOWN][_MOST_UNKNOWN:]
    return [finding for finding in found if finding not in surplus]


def _events(logs: Sequence[ScannedLog], every_life: bool) -> Iterator[_Event]:
    shared_zone = next((log.zone for log in logs if log.zone is not None), None)
    any_date = next((log.dated for log in logs if log.dated), None)

    def when(log: ScannedLog, stamp: lines.Stamp | None) -> float:
        """A process that failed before it wrote any time failed early."""
        dated = log.dated or any_date
        year = time.gmtime(dated.seconds if dated else None).tm_year
        zone = shared_zone if log.zone is None else log.zone
        return lines.moment(stamp, zone, year) if stamp else -math.inf

    # Once every process has been started again, what went before is another run's.
    starts: dict[str, float] = {}  # the latest of each process, whose log may have been rotated
    for log in logs:
        if began := log.lives[-1].began:
            process = _ROTATED.sub("", log.name)
            starts[process] = max(when(log, began), starts.get(process, -math.inf))
    this_run = None if every_life else min(starts.values(), default=None)
    for log in logs:
        for life in log.lives:
            over = life is not log.lives[-1] or bool(_ROTATED.search(log.name))
            moment = -math.inf
            for sighting in sorted(life.sightings.values(), key=lambda s: s.verdict.line):
                # Some clocks give whole seconds, but a file is in order.
                moment = max(moment, when(log, sighting.stamp))
                stale = over and this_run is not None and moment <= this_run
                survived = sighting.verdict.line < life.progress
                rank = _Rank.EARLIER_RUN if stale else _rank(sighting.verdict, survived)
                yield _Event(rank, moment, plain(log.name), sighting.verdict)


def _rank(verdict: LineVerdict, survived: bool) -> _Rank:
    fault = catalogue.faults()[verdict.code]
    if fault.severity is not Severity.ERROR:
        return _Rank[fault.severity.name]
    if survived and not verdict.marked and (fault.terminal or verdict.code == UNKNOWN):
        return _Rank.WARNING
    if verdict.code != UNKNOWN:
        return _Rank.CONSEQUENCE if fault.consequence else _Rank.CAUSE
    return _Rank.CAUSE if verdict.fatal else _Rank.SUSPECT


def _finding(events: Sequence[_Event]) -> Finding:
    first = events[0]
    evidence = [f"{first.source}:{first.verdict.line}: {first.verdict.quote}"]
    others = list(dict.fromkeys(e.source for e in events if e.rank == first.rank))[1:]
    if others:
        more = f" and {len(others) - _MOST_PLACES} more" if others[_MOST_PLACES:] else ""
        evidence.append(f"also in {', '.join(others[:_MOST_PLACES])}{more}")
    if first.rank is _Rank.EARLIER_RUN:
        evidence.append("This was before the latest start.")
    by_rank = {_Rank.WARNING: Severity.WARNING, _Rank.EARLIER_RUN: Severity.INFO}
    severity = by_rank.get(first.rank)
    return catalogue.finding(first.verdict.code, "\n".join(evidence), severity=severity)
