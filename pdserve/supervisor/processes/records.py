"""What is known of a running process, in a form that another supervisor can take it over by."""

from dataclasses import dataclass, field
from typing import Literal

from pdserve.engine.transport import Clues
from pdserve.process.handle import Child
from pdserve.process.tree import Identity


@dataclass
class ProcessFacts:
    """They stay with the process when it changes sides."""

    litter: list[str] = field(default_factory=list)  # files that it would leave behind
    weights: str = ""  # that it said it had, once it was up
    vital: dict[Identity, str] = field(default_factory=dict)  # inner processes, with their titles
    clues: Clues = field(default_factory=Clues)


@dataclass(frozen=True)
class Handover:
    """A running process that passes to another worker, or to another supervisor."""

    child: Child
    facts: ProcessFacts
    switch: bool = True  # it has yet to change sides


@dataclass(frozen=True, kw_only=True)
class ChildRecord:
    pid: int
    known: list[Identity]
    id: str = ""
    stage: Literal["running", "switching", "handed over", "finishing"]
    facts: ProcessFacts = field(default_factory=ProcessFacts)
    until: float = 0  # when one that is finishing is killed
