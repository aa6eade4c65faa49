"""Events are what the world reports. Actions are what `reconcile` decides."""

from dataclasses import dataclass, field
from enum import Enum, auto

from pdserve.supervisor.bandwidth import Transfer
from pdserve.supervisor.states import DeploymentState, State
from pdserve.topology.model import Role

# What a generation crosses: (prefill, decode), (direct,) or (router,).
Path = tuple[str, ...]


class Outcome(Enum):
    PASSED = auto()
    BUSY = auto()  # no verdict: it was turned away or timed out behind other work
    FAILED = auto()  # an error or wrong text, which may yet be a passing one
    STUCK = auto()  # no answer, with nothing ahead of it


@dataclass(frozen=True)
class Fetched:
    """Preflight is over for these workers, and their model's files are here."""

    ids: frozenset[str]
    error: str | None = None


@dataclass(frozen=True)
class OfLife:
    """About one start of one process. Late news of an earlier start is dropped."""

    id: str
    life: int


@dataclass(frozen=True)
class Spawned(OfLife):
    pid: int


@dataclass(frozen=True)
class Healthy(OfLife):
    kv_layout: dict[str, str] = field(default_factory=dict)
    kv_tokens: int = 0


@dataclass(frozen=True)
class Silent(OfLife):
    """It computes, but its scheduler has stopped turning: a long compile, or a hang."""

    silent: bool
    compiling: bool = False  # a compiler has been seen at work for it in this silence


@dataclass(frozen=True)
class Faulted(OfLife):
    cause: str


@dataclass(frozen=True)
class Gone(OfLife):
    """Nothing of it runs any more."""

    error: str | None = None  # from its output
    excerpt: tuple[str, ...] = ()


@dataclass(frozen=True)
class Listed(OfLife):
    """The workers to which the router sends traffic."""

    workers: frozenset[str]


@dataclass(frozen=True)
class Probed:
    path: Path
    epoch: int
    started: float
    outcome: Outcome
    error: str = ""
    transfer: Transfer | None = None


@dataclass(frozen=True)
class Measured:
    """Bytes in use by GPU, less those of processes that are plainly not ours."""

    used: dict[int, int]
    started: float


Event = Fetched | Spawned | Healthy | Silent | Faulted | Gone | Listed | Probed | Measured


@dataclass(frozen=True)
class Start:
    id: str
    cause: str = ""
    afresh: bool = False  # forget its failures


@dataclass(frozen=True)
class Move:
    id: str
    state: State
    cause: str = ""
    until: float | None = None
    failures: int | None = None


@dataclass(frozen=True)
class Terminate:
    """SIGTERM, on which the engine and the routers finish what they have in flight."""

    id: str
    until: float
    cause: str = ""
    hand_over: bool = False  # a router its port, a worker its whole process


@dataclass(frozen=True)
class Kill:
    id: str
    cause: str = ""


@dataclass(frozen=True)
class Blame:
    """Restart a process that runs, but does not work."""

    id: str
    cause: str
    drain: bool = False  # it still serves others, so let those requests finish
    on_behalf_of: str | None = None  # the peer whose own restart did not help


@dataclass(frozen=True)
class Probe:
    path: Path


@dataclass(frozen=True)
class Route:
    workers: frozenset[str]


@dataclass(frozen=True)
class Abort:
    """The first start has failed."""

    error: str
    culprit: str | None = None


@dataclass(frozen=True)
class Declare:
    state: DeploymentState
    cause: str = ""
    final: bool = False


@dataclass(frozen=True)
class Enlist:
    id: str
    role: Role
    model: str = ""
    pool: str = ""
    shared_gpus: frozenset[int] = frozenset()
    trial: bool = False
    heir_of: str | None = None  # the worker whose process it takes over
    gpus: frozenset[int] = frozenset()  # its cards, if they have memory to watch


@dataclass(frozen=True)
class Retire:
    id: str
    cause: str


@dataclass(frozen=True)
class Forget:
    """A retired worker has gone."""

    id: str


@dataclass(frozen=True)
class Widen:
    """The router is now one that routes by name."""


@dataclass(frozen=True)
class Measure:
    """Read the cards' memory."""

    delay: float = 0


@dataclass(frozen=True)
class Hold:
    """Mappings keep the memory of a process that has ended."""

    pid: int
    cause: str


@dataclass(frozen=True)
class Recycle:
    """Drain and restart a sound worker, to release what it has mapped."""

    id: str
    cause: str


@dataclass(frozen=True)
class WriteOff:
    """Nothing more will come back from a process that has ended."""

    pid: int
    cause: str = ""
    lost: bool = False


Action = (
    Start | Move | Terminate | Kill | Blame | Probe | Route | Abort | Declare
    | Enlist | Retire | Forget | Widen | Measure | Hold | Recycle | WriteOff
)  # fmt: skip
