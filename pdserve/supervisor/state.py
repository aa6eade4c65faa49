"""What is wanted and what is known. Plain data: `ledger` changes it, `reconcile` reads it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import IntEnum

from pdserve.router.command import ROUTER
from pdserve.supervisor.bandwidth import Transfer
from pdserve.supervisor.gpu_memory import Books
from pdserve.supervisor.messages import Abort, Gone, Path
from pdserve.supervisor.states import DeploymentState, State
from pdserve.topology.model import Health, Role, Timeouts

CONFIRMED = 3  # failed probes in a row that make a fault

Kind = tuple[str, bool]  # a model, and whether it is served undivided


class Stop(IntEnum):
    NO = 0
    DRAIN = 1
    NOW = 2


@dataclass
class Desired:
    timeouts: Timeouts = field(default_factory=Timeouts)
    health: Health = field(default_factory=Health)
    stop: Stop = Stop.NO
    replace: dict[str, int] = field(default_factory=dict)  # id -> the life that should end
    pools: frozenset[str] = frozenset()  # those of the wanted workers
    shortfall: str = ""  # what is wanted, but does not even exist


@dataclass(frozen=True)
class Fault:
    cause: str
    at: float
    drain: bool = False
    counted: bool = True  # towards a crash loop


@dataclass
class Unit:
    """A worker, or the router, which has no role."""

    id: str
    role: Role | None
    model: str = ""
    pool: str = ""
    shared_gpus: frozenset[int] = frozenset()
    fetched: bool = False
    served: bool = False  # it has been ready once
    trial: bool = False  # until then, any fault fails the change that asked for it
    leaving: str = ""  # why it is retired, if it is
    heir_of: str | None = None
    inherits: bool = False  # its next start takes over a running process
    gpus: frozenset[int] = frozenset()  # its cards, if they have memory to watch
    most_kv_tokens: int = 0  # in any life
    state: State = State.PENDING
    cause: str = ""
    since: float = 0
    until: float | None = None  # when to kill it, or when its back-off ends
    failures: int = 0
    routed: bool = False
    unrouted_at: float = 0
    # Escalation. Both last until it is ready again.
    blamed: bool = False
    peer_restarted: str | None = None
    # The rest is about the current life.
    life: int = 0
    started_at: float = 0
    alive: bool = False
    pid: int | None = None
    healthy: bool = False
    killed: bool = False
    silent_since: float | None = None
    compiling: bool = False  # that is why it is silent
    kv_tokens: int = 0
    longest_ready: float = 0
    kv_layout: dict[str, str] = field(default_factory=dict)
    fault: Fault | None = None
    last_words: Gone | None = None

    @property
    def kind(self) -> Kind:
        return self.model, self.role is Role.DIRECT

    @property
    def usable(self) -> bool:
        up = self.state in (State.PROVING, State.READY)
        return up and self.fault is None and self.silent_since is None


@dataclass
class Proof:
    """Whether a generation crosses one path. It is forgotten when either end changes."""

    epoch: int = 0
    ok: bool | None = None
    due: float | None = 0  # when to probe next, if at all
    probing: bool = False
    failures: int = 0
    error: str = ""
    passed_at: float | None = None  # when the last probe that passed began
    failed_at: float = 0  # the first failure in a row
    transfer: Transfer | None = None

    @property
    def broken(self) -> bool:
        return self.failures >= CONFIRMED

    @property
    def settled(self) -> bool:
        return bool(self.ok) and self.due is None and not self.probing


@dataclass(frozen=True)
class Transition:
    subject: str
    state: str
    cause: str


@dataclass
class Observed:
    units: dict[str, Unit] = field(default_factory=dict)
    proofs: dict[Path, Proof] = field(default_factory=dict)
    paths: dict[str, list[Path]] = field(default_factory=dict)  # by the units on them
    only: Kind | None = None  # all that the router can serve, if it does not route by name
    state: DeploymentState = DeploymentState.STARTING
    cause: str = ""
    fetch_error: str | None = None
    served: bool = False  # it has been ready once, so faults are now mended rather than fatal
    aborted: Abort | None = None
    finished: bool = False
    route: frozenset[str] = frozenset()  # what the router has been asked to list
    memory: Books = field(default_factory=Books)
    journal: list[Transition] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.add(Unit(ROUTER, None, fetched=True))

    def add(self, unit: Unit) -> None:
        """With a path to each worker of its pool on the other side."""
        mine: list[Path] = [(unit.id,)] if unit.role in (None, Role.DIRECT) else []
        for peer in self.workers:
            if peer.pool == unit.pool and {peer.role, unit.role} == {Role.PREFILL, Role.DECODE}:
                mine.append((unit.id, peer.id) if unit.role is Role.PREFILL else (peer.id, unit.id))
        self.units[unit.id], self.paths[unit.id] = unit, []
        for path in mine:
            self.proofs[path] = Proof()
            for id_ in path:
                self.paths[id_].append(path)

    def remove(self, id_: str) -> None:
        for path in self.paths.pop(id_):
            del self.proofs[path]
            for other in set(path) - {id_}:
                self.paths[other].remove(path)
        del self.units[id_]

    @property
    def router(self) -> Unit:
        return self.units[ROUTER]

    @property
    def workers(self) -> list[Unit]:
        return [unit for unit in self.units.values() if unit.role]

    def peers(self, unit: Unit) -> Iterator[tuple[Unit, Proof]]:
        """The workers at the other end of each of its pairs."""
        for path in self.paths[unit.id]:
            if len(path) == 2:
                yield self.units[path[path[0] == unit.id]], self.proofs[path]

    def routed_proofs(self) -> Iterator[Proof]:
        """Of the paths that the router can send a request along."""
        for path, proof in self.proofs.items():
            if all(self.units[id_].routed for id_ in path):
                yield proof

    def stranded(self, unit: Unit) -> bool:
        """It cannot serve until an operator restarts it, or something that it needs."""
        peers = {peer.state for peer, _ in self.peers(unit) if not peer.leaving}
        alone = unit.role in (Role.PREFILL, Role.DECODE) and peers <= {State.FAILED}
        return alone or State.FAILED in (unit.state, self.router.state)
