"""Changes to a serving deployment: admits them, steps towards them, and rolls them back.

A request is an edit of the spec. The goal is the last settled spec with every pending edit
applied, so requests that arrive together are carried out together. One whose new worker fails is
dropped, which leaves a goal without it.
"""

import asyncio
import contextlib
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace

from pdserve.engine import command
from pdserve.errors import ChangeError, ConflictError, PdserveError, UsageError
from pdserve.router.command import ROUTER
from pdserve.supervisor import admission, fleet, recipes
from pdserve.supervisor import messages as m
from pdserve.supervisor.fleet import Add, Member, Remove, Step
from pdserve.supervisor.plan import Plan
from pdserve.supervisor.state import Desired, Observed, Transition, Unit
from pdserve.supervisor.states import DeploymentState, State
from pdserve.topology.assignments import DeploymentSpec
from pdserve.topology.model import Topology

Edit = Callable[[DeploymentSpec], DeploymentSpec]

MAX_PENDING = 256


@dataclass(eq=False)
class Request:
    edit: Edit
    cause: str
    models: Collection[str] | None  # those that it is about; None for all
    over: asyncio.Event = field(default_factory=asyncio.Event)
    error: PdserveError | None = None
    culprit: str | None = None  # the worker whose failure undid it

    def is_about(self, model: str) -> bool:
        return self.models is None or model in self.models

    def overlaps(self, other: "Request") -> bool:
        return other.models is None or any(map(self.is_about, other.models))


@dataclass(frozen=True)
class Failure:
    """A worker of a change that was rolled back."""

    id: str
    model: str
    error: str


class Changes:
    def __init__(
        self,
        spec: DeploymentSpec,
        plan: Plan,
        desired: Desired,
        observed: Observed,
        store: Callable[[DeploymentSpec, DeploymentSpec], object],
    ) -> None:
        """`store` is given what has been proved, and the goal."""
        self.active = False  # there may be something to do
        self.spec = self._settled = spec
        self.pending: list[Request] = []
        self.failures: list[Failure] = []
        self._dropped: list[Request] = []  # told once the rollback is over
        self._plan, self._desired, self._observed, self._store = plan, desired, observed, store
        self._router_args = spec.topology.router_args
        self._aim(spec)

    def admit(self, edit: Edit) -> DeploymentSpec:
        """The goal as it would be. Raises if it cannot be had."""
        observed = self._observed
        if not observed.served or self._desired.stop:
            raise ConflictError(f"the deployment is {observed.state}\n  Wait until it is ready.")
        if len(self.pending) >= MAX_PENDING:
            raise ConflictError(f"{MAX_PENDING} changes are pending\n  Wait until they are done.")
        spec = edit(self.spec)
        admission.check(self.spec, spec, self._plan.site)
        return spec

    def submit(self, request: Request) -> None:
        spec = self.admit(request.edit)
        self.pending.append(request)
        self.failures = [each for each in self.failures if not request.is_about(each.model)]
        self._note(request.cause)
        self._aim(spec)
        self._save()
        self.active = True

    def _aim(self, spec: DeploymentSpec) -> None:
        topology = spec.topology
        self.spec, self._plan.topology = spec, topology
        self._wanted = recipes.wanted(topology)
        self._desired.timeouts, self._desired.health = topology.timeouts, topology.health
        self._desired.pools = frozenset(want.recipe.pool for want in self._wanted)

    def rehearse(self, topology: Topology) -> fleet.Rehearsal:
        room = self._plan.site.room(topology)
        return fleet.rehearse(recipes.wanted(topology), self._members(), room)

    def outstanding(self) -> tuple[list[recipes.Wanted], set[str]]:
        """Wanted workers that do not exist yet, and the ids of those that are no longer wanted."""
        missing, surplus = fleet.match(self._wanted, self._members(), self._room)
        return missing, {member.id for member in surplus}

    @property
    def _room(self) -> fleet.Room:
        return self._plan.site.room(self.spec.topology)

    def advance(self) -> list[m.Action]:
        """The loop calls this whenever `reconcile` has nothing more to do."""
        if not (self.active and self._observed.served) or self._desired.stop:
            return []
        if actions := self._judge_trials() or self._steer_router():
            return actions
        members = self._members()
        if step := fleet.next_step(self._wanted, members, self._room):
            return self._take(step)
        missing, surplus = fleet.match(self._wanted, members, self._room)
        moving = [member for member in members if member.joining or member.leaving]
        self._desired.shortfall = self._outage(members) if moving else _lack(missing)
        if not moving:
            if stuck := next((unit for unit in self._observed.workers if unit.trial), None):
                return self._fail(stuck, "has no peer to be proved with")
            # With a GPU lost, a goal that asks for no more than the last may still fall short.
            for want in () if self._room.lost else missing:
                if self._drop(want.recipe.model, self._desired.shortfall):
                    return self.advance()
        made = [member.recipe for member in moving + surplus] + [want.recipe for want in missing]
        self._settle({recipe.model for recipe in made} if moving else ())
        return []

    def _members(self) -> list[Member]:
        observed, plan = self._observed, self._plan
        heirs = {unit.heir_of for unit in observed.workers}
        return [
            Member(
                unit.id,
                worker.recipe,
                () if unit.id in heirs else worker.spec.gpu_ids,
                serving=unit.id in observed.route,
                joining=not (unit.served or unit.leaving or observed.stranded(unit)),
                leaving=bool(unit.leaving),
                can_switch=command.can_switch(worker.launch, plan.site.setting),
            )
            for unit in observed.workers
            if (worker := plan.workers[unit.id])
        ]

    def _take(self, step: Step) -> list[m.Action]:
        if isinstance(step, Remove):
            return [m.Retire(step.id, step.cause)]
        made, plan = step.wanted.recipe, self._plan
        trial = any(request.is_about(made.model) for request in self.pending)
        if isinstance(step, Add):
            return [replace(plan.enlistment(plan.add(step.wanted, step.cards)), trial=trial)]
        heir = plan.enlistment(plan.add_heir(step.wanted, step.id))
        return [
            replace(heir, trial=trial, heir_of=step.id),
            m.Retire(step.id, f"becomes {heir.id}"),
        ]

    def _judge_trials(self) -> list[m.Action]:
        for unit in self._observed.workers:
            if unit.trial and unit.state is State.FAILED and not unit.leaving:
                return self._fail(unit, unit.cause)
        return []

    def _fail(self, unit: Unit, cause: str) -> list[m.Action]:
        hint = f"\n  See `pdserve logs {unit.id}`." if unit.life else ""
        if self._drop(unit.model, f"{unit.id}: {cause}{hint}", unit.id):
            self.failures = [*self.failures[-63:], Failure(unit.id, unit.model, cause)]
        return [m.Retire(unit.id, "it failed its trial")]

    def _drop(self, model: str | None, why: str, culprit: str | None = None) -> bool:
        """Gives up the requests about a model, and those that made sense only after them."""
        kept, spec = [], self._settled
        for request in self.pending:
            try:
                if model is None or request.is_about(model):
                    raise ChangeError(f"{request.cause} failed, and was rolled back: {why}")
                edited = request.edit(spec)
                admission.check(spec, edited, self._plan.site)
            except (ChangeError, UsageError) as error:
                request.error, request.culprit = ChangeError(str(error)), culprit
                self._dropped.append(request)
                self._observed.journal.append(Transition("deployment", "warning", str(error)))
            else:
                spec = edited
                kept.append(request)
        if len(kept) == len(self.pending):
            return False
        self.pending = kept
        self._aim(spec)
        self._save()
        return True

    def _steer_router(self) -> list[m.Action]:
        """sglang-router gives way to smg only once a worker that it cannot serve is up."""
        observed, plan, goal = self._observed, self._plan, self.spec.topology
        router, ending = observed.router, self._desired.replace
        renewed = router.life > ending.get(ROUTER, -1)
        new_args = self._router_args != self._settled.topology.router_args
        if renewed and (
            router.state is State.FAILED or (router.state is State.BACKOFF and new_args)
        ):
            self._drop(None, f"the router {router.cause}")
            goal = self.spec.topology
        if observed.only and not plan.only and renewed:
            return [m.Widen()]
        strangers = (unit.usable and unit.kind != plan.only for unit in observed.workers)
        asked = goal.router_pinned and goal.router_implementation == "smg"
        if plan.only and (asked or any(strangers)):
            plan.only, ending[ROUTER] = None, router.life
            self._note("smg takes over from sglang-router, which cannot route by name")
        if goal.router_args != self._router_args:
            self._router_args, ending[ROUTER] = goal.router_args, router.life
        return []

    def _router_serves(self, spec: DeploymentSpec) -> bool:
        """Under load its proof takes long, so that is awaited only for a new model or an outage."""
        observed, router = self._observed, self._observed.router
        if router.life <= self._desired.replace.get(ROUTER, -1):
            return False
        was, now = ({m.model_name for m in w.topology.models} for w in (self._settled, spec))
        in_no_doubt = now <= was and observed.state is DeploymentState.READY
        proved = in_no_doubt or bool(observed.proofs[ROUTER,].ok)
        hopeless = bool(observed.workers) and all(map(observed.stranded, observed.workers))
        return (router.state is State.READY and proved) or hopeless or router.state is State.FAILED

    def _outage(self, members: Collection[Member]) -> str:
        kept = {each.model_name for each in self._settled.topology.models}
        kept &= {want.recipe.model for want in self._wanted}
        down = sorted(name for name in kept if not fleet.can_serve(name, members))
        return f"not served during a change: {', '.join(down)}" if down else ""

    def _settle(self, unsettled: Collection[str]) -> None:
        """Answers each request whose own models have come to rest, unless it rests on another."""

        def waits(request: Request) -> bool:
            return any(map(request.is_about, unsettled))

        before = len(self.pending)
        if not unsettled and self._router_serves(self.spec):
            self._settled, self.active = self.spec, False
            self._tell([*self.pending, *self._dropped])
        for request in list(self.pending) if unsettled else ():
            earlier = self.pending[: self.pending.index(request)]
            if not (waits(request) or any(map(request.overlaps, earlier))):
                with contextlib.suppress(UsageError):
                    spec = request.edit(self._settled)
                    if spec.topology and self._router_serves(spec):
                        self._settled = spec
                        self._tell([request])
        if self._router_serves(self._settled):
            self._tell([request for request in self._dropped if not waits(request)])
        if len(self.pending) < before:
            self._save()
            if not self.pending:
                self._note("every change is done")

    def _save(self) -> None:
        self._store(self._settled, self.spec)

    def abandon(self) -> None:
        for request in self.pending:
            request.error = PdserveError(f"the deployment stopped during {request.cause}")
        self._tell([*self.pending, *self._dropped])

    def _tell(self, requests: Collection[Request]) -> None:
        self.pending = [request for request in self.pending if request not in requests]
        self._dropped = [request for request in self._dropped if request not in requests]
        for request in requests:
            request.over.set()

    def _note(self, text: str) -> None:
        self._observed.journal.append(Transition("deployment", "note", text))


def _lack(missing: Collection[recipes.Wanted]) -> str:
    what = ", ".join(sorted({f"{want.recipe.model} ({want.recipe.role})" for want in missing}))
    return what and f"no GPU is free for {len(missing)} more of {what}"
