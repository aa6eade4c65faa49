"""What is wanted and what is known. Plain data: `ledger` changes it, `reconcile` reads it."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import IntEnum

from pdserve.router.command import ROUTER
from pdserve.supervisor.messages import Abort, Gone, Path
from pdserve.supervisor.states import DeploymentState, State
from pdserve.topology.model import Health, Role, Timeouts

CONFIRMED = 3  # failed probes in a row that make a fault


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
    longest_ready: float = 0
    kv_layout: dict[str, str] = field(default_factory=dict)
    fault: Fault | None = None
    last_words: Gone | None = None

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
    units: dict[str, Unit]
    proofs: dict[Path, Proof]
    paths: dict[str, list[Path]]  # by the units on them
    state: DeploymentState = DeploymentState.STARTING
    cause: str = ""
    fetched: bool = False
    fetch_error: str | None = None
    served: bool = False  # it has been ready once, so faults are now mended rather than fatal
    aborted: Abort | None = None
    finished: bool = False
    route: frozenset[str] = frozenset()  # what the router has been asked to list
    journal: list[Transition] = field(default_factory=list)

    @classmethod
    def of(cls, workers: Iterable[tuple[str, Role]]) -> "Observed":
        units = {id_: Unit(id_, role) for id_, role in workers} | {ROUTER: Unit(ROUTER, None)}
        ids = {role: [u.id for u in units.values() if u.role is role] for role in Role}
        every: list[Path] = [*itertools.product(ids[Role.PREFILL], ids[Role.DECODE])]
        every += [(id_,) for id_ in (*ids[Role.DIRECT], ROUTER)]
        paths: dict[str, list[Path]] = {id_: [] for id_ in units}
        for path in every:
            for id_ in path:
                paths[id_].append(path)
        return cls(units, {path: Proof() for path in every}, paths)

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
        peers = [peer.state for peer, _ in self.peers(unit)]
        return State.FAILED in (unit.state, self.router.state) or set(peers) == {State.FAILED}
