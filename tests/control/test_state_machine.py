"""Any order of faults, commands, changes and late news. `World` checks each action."""

import contextlib
from collections import Counter
from dataclasses import replace

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from world import BROKEN, World

from pdserve.control import messages as m
from pdserve.control import rebalancing, traffic
from pdserve.control.balance import LoadSample
from pdserve.control.messages import Stop
from pdserve.errors import ConflictError, UsageError
from pdserve.topology.roles import SIDES, Role

index = st.integers(0, 20)
FILES = [
    {},
    {"decode": {"args": ["--max-running-requests", 9]}},
    {"args": ["--page-size", 16]},
    {"decode": {"args": [BROKEN]}},
    {"router": {"args": ["--policy", "round_robin"]}},
    {"router": {"args": [BROKEN]}},
    {"router": {"implementation": "smg"}},
    {"router": {"implementation": "sglang-router"}},
]


class Supervision(RuleBasedStateMachine):
    @initialize(
        shape=st.sampled_from([(1, 1, 0), (2, 2, 0), (1, 2, 1), (3, 1, 0), (0, 0, 2)]),
        ready=st.sampled_from([True, True, True, False]),
        max_restarts=st.sampled_from([1, 100]),
        sharers=st.sampled_from([0, 1, 1, 2]),
        lag=st.sampled_from([0, 2]),
        gateway=st.booleans(),
        retry=st.sampled_from([3, 30, "never"]),
    )
    def start(self, shape, ready, max_restarts, sharers, lag, gateway, retry):
        health = {"max_restarts": max_restarts, "retry": retry}
        self.world = World(*shape, sharers=sharers, gateway=gateway, health=health)
        self.world.lag, self.sharers = lag, sharers
        self.world.run(2 if ready else 0)

    def pick(self, number):
        ids = list(self.world.observed.units)
        return self.world.unit(ids[number % len(ids)])

    @precondition(lambda self: self.world.pending)
    @rule(numbers=st.lists(index, min_size=1, max_size=6))
    def news_arrives(self, numbers):
        for number in numbers:
            if self.world.pending:
                self.world.deliver(number)

    @rule(seconds=st.sampled_from([0.1, 0.6, 5, 40]), number=index)
    def time_passes(self, seconds, number):
        self.world.now += seconds
        self.world.probe_round(number)
        self.world.decide(check_purity=True)

    @rule(number=index)
    def a_process_dies(self, number):
        self.world.crash(self.pick(number).id)

    @rule(number=index, silent=st.booleans())
    def a_worker_falls_silent_or_is_heard(self, number, silent):
        if (unit := self.pick(number)).role and unit.healthy:
            self.world.pending.append(m.Silent(unit.id, unit.life, silent))

    @rule(number=index, other=index, whole=st.booleans())
    def a_path_breaks(self, number, other, whole):
        unit = self.pick(number)
        paths = self.world.observed.paths[unit.id] or [(unit.id,)]
        self.world.break_path(
            *([unit.id] if whole else paths[other % len(paths)]), cured_by=unit.id
        )

    @rule()
    def the_supervisor_is_lost(self):
        """To a deployment at rest, the next one does nothing at all."""
        world = self.world
        world.decide()
        at_rest = world.observed.state == "ready" and not (world.pending or world.reading_at)
        before = len(world.actions)
        world.lose_supervisor()
        assert not at_rest or all(isinstance(each, m.Save) for each in world.actions[before:])

    @rule(number=index)
    def an_operator_restarts(self, number):
        if self.world.observed.served:
            unit = self.pick(number)
            self.world.desired.replace[unit.id] = unit.life
            self.world.decide()

    @rule(how=st.sampled_from([Stop.NO] * 8 + [Stop.DRAIN, Stop.NOW]))
    def an_operator_stops(self, how):
        self.world.desired.stop = max(self.world.desired.stop, how)
        self.world.decide()

    @invariant()
    def the_gateway_serves_on_what_is_routed_and_refuses_only_the_stranded(self):
        state, observed = self.world.state, self.world.observed
        serving = {u.id for u in observed.workers if traffic.worker_state(state, u) == "serving"}
        if observed.state not in ("stopping", "stopped") and not observed.finished:
            assert serving == observed.route
            told, _ = traffic.model_state(state, "m")
            assert (told == "serving") == bool(serving)
            assert told != "down" or all(map(observed.stranded, observed.workers))

    @invariant()
    def only_whole_pairs_of_sound_workers_are_routed(self):
        observed = self.world.observed
        if observed.state not in ("stopping", "stopped") and not observed.finished:
            routed = [observed.units[id_] for id_ in observed.route]
            assert all(unit.usable for unit in routed)
            roles = {unit.role for unit in routed}
            assert ("prefill" in roles) == ("decode" in roles)

    @rule(gpu=st.integers(0, 3), gib=st.sampled_from([0, 30]))
    def a_stranger_comes_or_goes(self, gpu, gib):
        self.world.strangers[gpu] = gib << 30

    @invariant()
    def no_worker_starts_beside_a_pool_that_was_left_behind(self):
        # A stranger who leaves, or a neighbour that dies as it starts, can hide a pool.
        if not self.world.strangers and self.sharers == 1:
            assert not self.world.cramped

    @invariant()
    def ready_means_proved(self):
        observed = self.world.observed
        if observed.state == "ready":
            assert all(proof.ok for proof in observed.proofs.values())
            assert all(unit.routed and unit.alive for unit in observed.workers)

    def teardown(self):
        """Whatever happened, it mends all that can be mended, and it stops leaving nothing."""
        world, observed = self.world, self.world.observed
        world.pending += [m.Silent(u.id, u.life, False) for u in observed.workers if u.healthy]
        world.run(150, step=1)
        if not observed.finished:
            assert all(u.state == "ready" or observed.stranded(u) for u in observed.workers)
            assert observed.state == "ready" or world.desired.health.retry == "never"
        world.desired.stop = max(world.desired.stop, Stop.DRAIN)
        assert world.run(1).observed.finished
        assert not any(unit.alive for unit in observed.units.values())


TestSupervision = Supervision.TestCase
TestSupervision.settings = settings(max_examples=100, stateful_step_count=40)


class Changing(Supervision):
    """The same faults, among changes that may fail, GPUs that go, and rebalancing."""

    @initialize(
        shape=st.sampled_from([(1, 1, 0), (2, 2, 0), (1, 3, 0), (1, 1, 1)]),
        budget=st.sampled_from([4, 6]),
        sharers=st.sampled_from([0, 1]),
        gateway=st.booleans(),
        max_restarts=st.sampled_from([0, 100]),
    )
    def start(self, shape, budget, sharers, gateway, max_restarts):
        self.sharers = sharers
        keys = {"gpu_budget": budget, "rebalance": {"window": 1, "cooldown": 1}, "sharers": sharers}
        health = {"max_restarts": max_restarts, "retry": 20}
        self.world = World(*shape, gateway=gateway, health=health, **keys).run(2)

    @rule(gpu=st.integers(0, 5))
    def another_deployment_takes_a_free_gpu(self, gpu):
        """Ours are kept for as long as a change is under way."""
        world = self.world
        if not (world.state.changes.active or world.observed.gpus.lost):
            world.reserved |= {gpu} - {g for unit in world.observed.workers for g in unit.gpu_ids}

    @invariant()
    def no_worker_is_on_another_deployments_gpu(self):
        assert all(self.world.reserved.isdisjoint(u.gpu_ids) for u in self.world.observed.workers)

    @rule(prefill=st.integers(1, 3), decode=st.integers(1, 3))
    def an_operator_scales(self, prefill, decode):
        counts = {Role.PREFILL: prefill, Role.DECODE: decode}
        with contextlib.suppress(ConflictError):
            self.world.request(lambda spec: spec.scale("m", counts))

    @rule(keys=st.sampled_from(FILES))
    def an_operator_applies(self, keys):
        with contextlib.suppress(UsageError):
            self.world.apply(**keys)

    @rule(lost=st.sets(st.integers(0, 3), max_size=1))
    def a_gpu_goes_or_returns(self, lost):
        self.world.tell(m.GpusSurveyed(replace(self.world.observed.gpus, lost=frozenset(lost))))
        self.world.decide()

    @rule(queue=st.sampled_from([0, 5]))
    def one_side_starves(self, queue):
        world = self.world
        units = rebalancing.steady_workers(world.state, "m")
        counts = [sum(unit.role is side for unit in units) for side in SIDES]
        for _ in range(3 * all(counts)):
            world.now += 1
            sample = LoadSample(world.now, *counts, queue, 0, 0.1 if queue else 1)
            world.tell(m.LoadSampled("m", rebalancing.lives(units), sample, 1))
        world.decide(check_purity=True)

    @invariant()
    def ready_means_proved(self):
        """Of the workers that no change is bringing in or taking out."""
        observed = self.world.observed
        if observed.state == "ready":
            staying = [unit for unit in observed.workers if not (unit.trial or unit.leaving)]
            assert all(unit.routed and unit.alive for unit in staying)

    @invariant()
    def what_is_stored_was_proved(self):
        for model in self.world.saved.proved.topology.models:
            assert BROKEN not in model.args_for(Role.DECODE) + model.router_args
        assert BROKEN not in repr(self.world.history)

    def teardown(self):
        """Every request is answered, and what runs is what was last agreed."""
        world, observed = self.world, self.world.observed
        world.tell(m.GpusSurveyed(replace(observed.gpus, lost=frozenset(), reserved=frozenset())))
        world.reserved.clear()
        world.pending += [m.Silent(u.id, u.life, False) for u in observed.workers if u.healthy]
        world.run(200, step=1)
        if not observed.finished:
            assert None not in world.answers.values()
            assert (observed.state, world.state.changes.active) == ("ready", False)
            wanted = Counter(each.template for each in world.desired.workers)
            assert Counter(unit.template for unit in observed.workers) == wanted
            assert world.saved == m.Save(world.desired.spec, None)
            assert [each.command for each in world.history].count("up") == 1
            assert not observed.milestones
        super().teardown()


TestChanging = Changing.TestCase
TestChanging.settings = settings(max_examples=60, stateful_step_count=30)
