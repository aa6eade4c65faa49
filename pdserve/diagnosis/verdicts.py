"""Judges one line, or one traceback."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from pdserve.diagnosis import catalogue
from pdserve.diagnosis.lines import Line

UNKNOWN = "unknown-error"
TRACEBACK = "Traceback (most recent call last)"
# Every line that `_FATAL` or `_ERROR` matches has one of these, digits aside.
MARKS = (
    *(TRACEBACK, "rror", "ERROR", "FATAL", "CRITICAL", "xception", "panicked at", "E :.", "F :."),
    *("terminate called", "Killed", "core dumped"),
)
_EXCEPTION = re.compile(r"[A-Za-z_][\w.]{0,200}(: .*|:)?")
_NAMED = r"[\w.]{0,200}(Error|Exception)"
_FATAL = re.compile(
    rf"^F\d{{4,8}} \d\d:|^([\w.: -]{{1,80}}: )?error: |^(\[[^]]{{0,80}}\] )?{_NAMED}: |panicked at"
    r"|Fatal Python error|terminate called|\b(FATAL|CRITICAL)\b|(^|\d )Killed\b|core dumped"
)
_ERROR = re.compile(r"^\[?E\d{4,8} \d\d:|^.{0,120}\bERROR\b")
_MARKED = re.compile(r"hit an exception|Initialization failed|Exception in thread")
_CHAINED = ("During handling of the above", "The above exception was the direct")
_LONGEST_TRACEBACK = 2000
_LONGEST_QUOTE = 400


@dataclass(frozen=True)
class LineVerdict:
    code: str
    line: int
    quote: str
    fatal: bool = False  # it looks like the end of a process
    marked: bool = False  # and the engine says that it is


@functools.cache
def _signs() -> list[tuple[catalogue.Sign, str]]:
    ranked = sorted(catalogue.faults().values(), key=lambda fault: fault.consequence)
    return [(sign, fault.code) for fault in ranked for sign in fault.signs]


def _is_harmless(*texts: str) -> bool:
    whole = "\n".join(texts)
    return any(sign.is_in(whole) for sign in catalogue.harmless() if sign.pieces[0] in whole)


def quotes_a_user(text: str) -> bool:
    return ": obj=" in text[:200]


def _known(lines: Sequence[tuple[int, str]]) -> LineVerdict | None:
    whole = "\n".join(text for _, text in lines)
    for sign, code in [each for each in _signs() if each[0].pieces[0] in whole]:
        for number, text in lines:
            if sign.is_in(text):
                return LineVerdict(code, number, _quote(text, text.find(sign.pieces[-1])))
    return None


def _quote(text: str, about: int = 0) -> str:
    start = about - 100 if about > _LONGEST_QUOTE - 100 else 0
    end = start + _LONGEST_QUOTE
    return "..." * bool(start) + text[start:end].strip() + "..." * (len(text) > end)


def judge(number: int, text: str) -> LineVerdict | None:
    verdict = _known([(number, text)])
    if not verdict and ((fatal := _FATAL.search(text[:1000])) or _ERROR.match(text)):
        verdict = LineVerdict(UNKNOWN, number, _quote(text), fatal=bool(fatal))
    return verdict if verdict and not _is_harmless(text) else None


@dataclass
class Traceback:
    """Gathers a chain of exceptions, past the lines that other threads write between its own."""

    start: int
    before: str
    heading: str
    _said: list[tuple[int, str]] = field(default_factory=list)
    _raised: tuple[int, str] | None = None
    _statement: str = ""
    _in_frames: bool = True
    _linked: bool = False

    def takes(self, number: int, line: Line) -> bool:
        """False once the line is no part of it."""
        text = line.text.removeprefix("  | ").removeprefix("  + ")  # an exception group
        if TRACEBACK in text:
            # Ranks that fail together write over each other; the first exception will do.
            taken, self._linked = self._linked or self._in_frames, False
            self._in_frames |= taken
            return taken
        if line.stamp or not text.strip(" ^~"):
            return not line.stamp
        if text.startswith(_CHAINED):
            self._linked = True
        elif not self._in_frames:
            # A message may go on for some lines.
            if not self._raised or number > self._raised[0] + 3 or judge(number, text):
                return False
        elif text[0] == " ":
            self._statement = text.strip()
        elif _EXCEPTION.fullmatch(text):
            # A bare assertion says nothing without its statement.
            bare = text == "AssertionError" and self._statement.startswith("assert")
            self._raised = (number, f"{text}: {self._statement}" if bare else text)
            self._said = [*self._said[-20:], self._raised]
            self._in_frames = False
        return True

    def is_open(self, number: int) -> bool:
        """Whether it goes on after a line that it did not take."""
        return self._in_frames and number - self.start < _LONGEST_TRACEBACK

    def verdict(self) -> LineVerdict | None:
        marked = bool(_MARKED.search(self.heading) or self.before.startswith("Exception in thread"))
        number, last = self._raised or (self.start, f"{self.heading} (cut short)")
        known = _known([*self._said, (self.start, self.heading)])
        is_cause = known and not catalogue.faults()[known.code].consequence
        # A 404 for a whole model is a fault, though one for an optional file is not.
        excused = _is_harmless(self.heading, "" if is_cause else last) or (
            self.before.endswith("freeze_gc failed") or self.before.startswith("Exception ignored")
        )
        if excused and not marked:
            return None
        if known:
            return LineVerdict(known.code, known.line, known.quote, True, marked)
        first = self._said[0] if self._said else (number, last)
        quote = _quote(last) + (f"\n  raised from {_quote(first[1])}" if first[1] != last else "")
        return LineVerdict(UNKNOWN, number, quote, True, marked)
