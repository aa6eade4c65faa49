"""The exception tree."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

_TYPED_KEY = re.compile(r"(api[_-]?key(?: ?[:=] ?| (?=[^\s']+'))) *[^\s'`]+", re.I)


class PdserveError(Exception):
    """Base of every error that pdserve raises."""


class UsageError(PdserveError, ValueError):
    """The caller asked for something that makes no sense. The CLI exits with 2."""


@dataclass(frozen=True)
class Problem:
    """One reason to refuse a topology."""

    key: str
    message: str
    fix: str = ""
    file: str | None = None
    line: int | None = None

    def __post_init__(self) -> None:
        # With a space or a line break missing, YAML takes a key's value for part of something else.
        for name in ("key", "message", "fix"):
            object.__setattr__(self, name, _TYPED_KEY.sub(r"\1***", getattr(self, name)))

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.file and self.line else self.file
        text = ": ".join(part for part in (place, self.key, self.message) if part)
        return f"{text}\n  {self.fix}" if self.fix else text


class TopologyError(UsageError):
    """A topology was refused. `problems` lists every reason."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = tuple(problems)
        super().__init__(self.problems)

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))


class ConflictError(UsageError):
    """A change is well formed, but this deployment cannot take it. Nothing was changed."""


class StartError(PdserveError):
    """A deployment did not become ready. Nothing of it is left running."""


class AlreadyRunningError(StartError):
    """A deployment of that name is running."""


class ChangeError(PdserveError):
    """A change failed, and the deployment went back to what it was."""


class NotRunningError(PdserveError):
    """There is no such running deployment."""
