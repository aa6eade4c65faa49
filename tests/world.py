"""A model of everything outside the supervisor's pure logic, with its own clock."""

import copy
import itertools

from pdserve.supervisor import ledger, routing
from pdserve.supervisor import messages as m
from pdserve.supervisor.reconcile import reconcile
from pdserve.supervisor.state import Desired, Observed
from pdserve.topology.model import Role

GIB = 1 << 30
WEIGHTS, POOL = 8 * GIB, 24 * GIB


class World:
    def __init__(self, prefill=1, decode=1, direct=0, *, sharers=0, **desired):
        """With `sharers`, that many workers are on each card, and prefills map decodes' pools."""
        counts = zip(Role, (prefill, decode, direct), strict=True)
        self.observed = Observed()
        everyone = [(f"{r}-{i}", r) for r, count in counts for i in range(count)]
        for number, (id_, role) in enumerate(everyone):
            gpus = frozenset([number // sharers] if sharers else ())
            shared = gpus if sharers > 1 else frozenset()
            ledger.record(self.observed, m.Enlist(id_, role, shared_gpus=shared, gpus=gpus), 0)
        self.desired = Desired(**desired)
        self.now = 0.0
        self.pending = [m.Fetched(frozenset(self.observed.units))]  # events on their way
        self.actions = []
        # Who must be on a path for it to fail -> the worker whose restart cures that, if any.
        self.broken = {}
        self.crashing = set()
        self.pids = itertools.count(1)
        self.running = {}  # id -> pid
        self.pools = {}  # pid -> its cards, and the pids that keep its pool
        self.ended_at = {}  # by pid
        self.lag = 0  # until the driver frees what nobody keeps
        self.strangers = {}  # GPU -> bytes, of processes that we cannot see
        self.reading_at = None
        self.cramped = []  # those that were started beside a pool that had been left behind

    def _left_behind(self, gpu):
        return sum(
            POOL
            for pid, (gpus, keepers) in self.pools.items()
            if gpu in gpus
            and pid in self.ended_at
            and any(self.now < self.ended_at.get(each, self.now + 1) + self.lag for each in keepers)
        )

    def _read_cards(self):
        used = {}
        for gpu in range(8):
            alive = sum(gpu in self.pools[pid][0] for pid in self.running.values())
            used[gpu] = alive * (WEIGHTS + POOL) + self._left_behind(gpu)
            used[gpu] += self.strangers.get(gpu, 0)
        self.reading_at = None
        self.pending.append(m.Measured(used, self.now))

    def unit(self, id_):
        return self.observed.units[id_]

    @property
    def restarted(self):
        return [a.id for a in self.actions if isinstance(a, m.Start)][len(self.observed.units) :]

    def break_path(self, *ids, cured_by):
        self.broken[frozenset(ids)] = cured_by

    def crash(self, id_):
        if self.unit(id_).alive:
            self._end(id_, m.Faulted(id_, self.unit(id_).life, "crashed"))

    def _end(self, id_, *first):
        life = self.unit(id_).life
        of_it = [
            e for e in self.pending if isinstance(e, m.OfLife) and (e.id, e.life) == (id_, life)
        ]
        if not any(isinstance(event, m.Gone) for event in of_it):
            self.pending += [*first, m.Gone(id_, life)]
            self.ended_at[self.running.pop(id_)] = self.now

    def patrol(self, number=0):
        ready = [unit for unit in self.observed.workers if unit.state == "ready"]
        prefills, decodes, direct = ([u.id for u in ready if u.role is role] for role in Role)
        paths = routing.patrol_round(prefills, decodes, number)
        for path in (*paths, *((id_,) for id_ in (*direct, "router"))):
            result = self._probe(path)
            if self.observed.proofs[path].settled and result.outcome is not m.Outcome.PASSED:
                self.pending.append(result)

    def _probe(self, path):
        failed = any(ids <= set(path) for ids in self.broken)
        outcome = m.Outcome.FAILED if failed else m.Outcome.PASSED
        return m.Probed(path, self.observed.proofs[path].epoch, self.now, outcome, "bad" * failed)

    def deliver(self, index=0):
        """Events of one process keep their order. Any others may overtake each other."""
        chosen = self.pending[index % len(self.pending)]
        event = next(
            e for e in self.pending if getattr(e, "id", e) == getattr(chosen, "id", chosen)
        )
        self.pending.remove(event)
        ledger.observe(self.observed, event, self.now)
        self.decide()

    def decide(self, check_purity=False):
        if self.reading_at is not None and self.now >= self.reading_at:
            self._read_cards()
        for _ in range(200):
            before = copy.deepcopy(self.observed) if check_purity else self.observed
            actions = reconcile(self.desired, self.observed, self.now)
            if check_purity:
                assert self.observed == before
                assert actions == reconcile(self.desired, before, self.now)
            if not actions:
                return
            for action in actions:
                self._check(action)
                ledger.record(self.observed, action, self.now)
                self._carry_out(action)
        raise AssertionError("reconcile does not come to rest")

    def _check(self, action):
        observed = self.observed
        match action:
            case m.Start(id_):
                assert not self.unit(id_).alive, "two processes would hold one GPU"
                assert not self.unit(id_).routed, "it would get traffic before its proof"
            case m.Route(workers):
                for path, proof in observed.proofs.items():
                    assert proof.ok or not set(path) <= workers or set(path) <= observed.route
            case m.Terminate(id_) if not self.desired.stop:
                assert not self.unit(id_).routed, "it is told to end while it still gets traffic"

    def _carry_out(self, action):
        self.actions.append(action)
        router = self.observed.router
        match action:
            case m.Start(id_):
                life = self.unit(id_).life
                self.broken = {ids: cure for ids, cure in self.broken.items() if cure != id_}
                if any(map(self._left_behind, self.unit(id_).gpus)):
                    self.cramped.append(id_)
                pid = self.running[id_] = next(self.pids)
                self.pools[pid] = self.unit(id_).gpus, {pid}
                self.pending.append(m.Spawned(id_, life, pid))
                if id_ in self.crashing:
                    self.crash(id_)
                    return
                self.pending.append(m.Healthy(id_, life))
                if id_ == "router":
                    self.pending.append(m.Listed(id_, life, self.observed.route))
            case m.Kill(id_) | m.Terminate(id_) if self.unit(id_).alive:
                self._end(id_)
            case m.Measure(0):
                self._read_cards()
            case m.Measure(delay):
                self.reading_at = self.now + delay
            case m.Probe(path):
                if set(path) <= self.running.keys():
                    self.pools[self.running[path[-1]]][1].add(self.running[path[0]])
                self.pending.append(self._probe(path))
            case m.Route(workers) if router.alive:
                self.pending.append(m.Listed("router", router.life, workers))

    def run(self, seconds=120.0, step=0.25):
        """With the patrol's rounds."""
        for tick in range(int(seconds / step)):
            self.now += step
            if tick % 8 == 0:
                self.patrol(tick // 8)
            self.decide()
            while self.pending:
                self.deliver()
        return self
