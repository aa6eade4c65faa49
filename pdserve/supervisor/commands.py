"""What the admin API's commands do inside the supervisor. All run on the loop's own thread."""

import asyncio
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from pdserve.errors import ChangeError, ConflictError, PdserveError, UsageError
from pdserve.router.command import ROUTER
from pdserve.supervisor import fleet, recipes
from pdserve.supervisor.changes import Edit, Request
from pdserve.supervisor.loop import Loop
from pdserve.supervisor.states import DeploymentState, State
from pdserve.supervisor.status import Assignment, Assignments, Change
from pdserve.supervisor.store import find_process
from pdserve.topology.difference import differences
from pdserve.topology.model import Role


async def restart(loop: Loop, ids: Sequence[str]) -> None:
    """One at a time, each serving again before the next goes. No ids means every worker."""
    observed = loop.observed
    ids = [find_process(id_, list(observed.units)) for id_ in ids]
    if not observed.served:
        raise PdserveError("the deployment is still starting\n  Wait until it is ready.")
    # Those that are down come first, so that their peers have someone to hand over to.
    everyone = sorted(observed.workers, key=lambda unit: unit.state is State.READY)
    for id_ in ids or [unit.id for unit in everyone]:
        if (unit := observed.units.get(id_)) and unit.life:
            loop.replace(id_, unit.life)
            while not _is_back(loop, id_, unit.life):
                await asyncio.sleep(0.05)


def _is_back(loop: Loop, id_: str, old_life: int) -> bool:
    observed = loop.observed
    if observed.finished or observed.state is DeploymentState.STOPPING:
        raise PdserveError(f"the deployment was stopped before {id_} came back")
    unit = observed.units.get(id_)
    if unit is None or unit.leaving or unit.life < old_life:
        return True  # a change has retired it meanwhile
    if unit.life == old_life:
        return False
    if unit.state in (State.BACKOFF, State.FAILED):
        raise PdserveError(f"{id_} did not come back: {unit.cause}\n  See `pdserve logs {id_}`.")
    if unit.state is State.PROVING:
        # It is up, but has nobody to be proved with.
        behind = [unit] if unit.role else observed.workers
        return bool(behind) and all(map(observed.stranded, behind))
    return unit.state is State.READY and bool(observed.proofs[ROUTER,].ok)


def only_model(loop: Loop) -> str:
    names = [model.model_name for model in loop.changes.wish.topology.models]
    if len(names) != 1:
        raise UsageError(f"name the model to scale\n  There are: {', '.join(names) or 'none'}.")
    return names[0]


async def change(
    loop: Loop,
    edit: Edit,
    verb: str,
    models: Collection[str] | None,
    *,
    wait: bool,
    dry_run: bool,
) -> Change:
    """Nothing is awaited between admitting a request and entering it, so none sees a stale goal."""
    site, changes = loop.plan.site, loop.changes
    if site.has_cards:
        survey = await asyncio.to_thread(site.survey)
        ours = {gpu for w in loop.plan.workers.values() for gpu in w.spec.gpu_ids}
        site.update(survey, ours | loop.observed.memory.uncleared)
    goal = changes.admit(edit).topology
    lines = differences(changes.wish.topology, goal)
    rehearsal = changes.rehearse(goal)
    steps, down = rehearsal.steps, rehearsal.down
    if rehearsal.missing and not site.setting.lost:
        made = rehearsal.missing[0].recipe
        raise ConflictError(
            f"does not fit: no {made.tp} GPUs would be left for a {made.role} of {made.model}\n"
            "  Shrink another model first, or use `pdserve down` and `pdserve up`."
        )
    warnings = [
        f"{name} will not be served for a while: too few GPUs are free" for name in sorted(down)
    ]
    warnings += [
        f"{name} is out of the router for a moment: its new workers cannot pair with the old"
        for name in sorted(recipes.repooled(changes.wish.topology, goal) - down)
    ]
    if not dry_run:
        summary = "; ".join(line.removeprefix("~ ") for line in lines[:4]) + (
            "; ..." if len(lines) > 4 else ""
        )
        request = Request(edit, f"{verb} ({summary or 'no difference'})", models)
        loop.submit(request)
        await (request.over.wait() if wait else asyncio.sleep(0))
        explaining = loop.diagnoses.get(request.culprit or "")
        if (
            explaining
            and not explaining.cancelled()
            and (found := await asyncio.shield(explaining))
        ):
            raise ChangeError(f"{request.error}\n{found}")
        if request.error:
            raise request.error
    return Change(
        assignments=assignments(loop).assignments,
        differences=lines,
        steps=_words(steps),
        warnings=warnings,
    )


def _words(steps: Sequence[fleet.Step]) -> list[str]:
    def word(step: fleet.Step) -> str:
        if isinstance(step, fleet.Remove):
            return f"drain and stop {step.id}"
        made = step.wanted.recipe
        if isinstance(step, fleet.Switch):
            return f"drain {step.id} and turn it into a {made.role} worker, in place"
        return f"start and prove a {made.role} worker of {made.model}"

    return list(map(word, steps))


def assignments(loop: Loop) -> Assignments:
    return Assignments(assignments=list(_assignments(loop)))


def _assignments(loop: Loop) -> Iterator[Assignment]:
    """A worker that is on its way out is left out, though its GPUs are not idle yet."""
    observed, plan, changes = loop.observed, loop.plan, loop.changes
    missing, surplus = changes.outstanding()
    for worker in loop.status().workers:
        if observed.units[worker.id].leaving or worker.id in surplus:
            continue
        routes = observed.router.state is State.READY and observed.proofs[ROUTER,].ok
        active = worker.state is State.READY and (routes or not changes.pending)
        yield Assignment(
            node_id=worker.id,
            model_name=worker.model,
            status="active" if active else "failed" if worker.state is State.FAILED else "loading",
            gpu_ids=worker.gpu_ids,
            role=worker.role,
            detail=worker.detail,
        )
    ordinals: Counter[tuple[str, Role]] = Counter()
    for made in (want.recipe for want in missing):
        yield Assignment(
            node_id=f"{made.model}/{made.role}-waiting-{ordinals[made.model, made.role]}",
            model_name=made.model,
            status="loading" if changes.active else "failed",
            gpu_ids=[],
            role=made.role,
            detail="waits for a GPU",
        )
        ordinals[made.model, made.role] += 1
    for failure in changes.failures:
        yield Assignment(
            node_id=failure.id,
            model_name=failure.model,
            status="failed",
            gpu_ids=[],
            detail=f"rolled back: {failure.error}",
        )
    held = {gpu for worker in plan.workers.values() for gpu in worker.spec.gpu_ids}
    for gpu in sorted(plan.site.room(plan.topology).cards - held):
        yield Assignment(node_id=f"gpu-{gpu}", model_name=None, status="idle", gpu_ids=[gpu])
