"""Shows a job's progress on standard error: one live line on a terminal, else a line at times."""

import collections
import contextlib
import datetime
import os
import sys
import time

from pdserve.batch.job import JobProgress

_WINDOW = 60.0  # of the rate
_LOG_EVERY = 10.0


class ProgressBar:
    def __init__(self) -> None:
        self._live = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._seen: collections.deque[tuple[float, int]] = collections.deque()
        self._logged = time.monotonic()

    def say(self, text: str) -> None:
        self._write(f"{text}\n")

    def show(self, progress: JobProgress) -> None:
        now, seen = time.monotonic(), self._seen
        if not seen and progress.ended:
            self.say(f"resuming: {progress.ended:,} of {progress.rows:,} rows are done")
        if len(seen) == 1 and seen[0][1] == progress.ended:
            seen.clear()  # an engine's start is no part of the rate
        seen.append((now, progress.ended))
        while seen[0][0] < now - _WINDOW:
            seen.popleft()
        rate = (progress.ended - seen[0][1]) / ((now - seen[0][0]) or 1)
        if self._live:
            self._write(describe(progress, rate))
        elif now - self._logged >= _LOG_EVERY or progress.ended == progress.rows:
            self._logged = now
            if progress.ended and (len(seen) < 2 or seen[-2][1] < progress.rows):
                self.say(describe(progress, rate))

    def close(self) -> None:
        self._write("")

    def _write(self, text: str) -> None:
        with contextlib.suppress(OSError):  # a lost terminal must not end a job
            print("\r\x1b[K" * self._live + text, end="", file=sys.stderr, flush=True)


def describe(progress: JobProgress, rate: float) -> str:
    rows, ended, failed = progress
    parts = [f"{ended:,}/{rows:,} rows ({ended * 100 // rows}%)"]
    if failed:
        parts.append(f"{failed:,} failed")
    if rate > 0:
        left = datetime.timedelta(seconds=round((rows - ended) / rate))
        parts += [f"{rate:,.{1 if rate >= 1 else 3}f} rows/s", f"{left} left"]
    return ", ".join(parts)
