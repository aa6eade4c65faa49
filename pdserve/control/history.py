"""Which proved states are worth an entry in the history, and how to get back to one."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

from pdserve.control.requests import Request
from pdserve.control.state import Milestone, Observed
from pdserve.topology.assignments import DeploymentSpec
from pdserve.topology.document import to_document
from pdserve.topology.model import SingleNodeTopology

KEPT = 100

# By the first word of a request's cause. The rebalancer's moves would crowd these out.
_COMMANDS = {name: name for name in ("apply", "scale", "assign", "rollback")} | {
    "resuming": "resume"
}


def command(requests: Collection[Request]) -> str:
    """Requests that were proved together make one entry."""
    names = (_COMMANDS.get(request.cause.partition(" ")[0]) for request in requests)
    return ", ".join(dict.fromkeys(filter(None, names)))


def differs(one: DeploymentSpec, other: DeploymentSpec) -> bool:
    return to_document(one.topology) != to_document(other.topology)


def note(observed: Observed, command: str, spec: DeploymentSpec, now: float) -> None:
    last = observed.milestones[-1].id if observed.milestones else ""
    id_ = f"{last}+" if last.rstrip("+") == repr(now) else repr(now)
    new = Milestone(id_, command, to_document(spec.file), dict(spec.assigned))
    observed.milestones = [*observed.milestones, new][-KEPT:]


def pinned(
    spec: DeploymentSpec,
    revisions: Mapping[str, str],
    resolve: Callable[[SingleNodeTopology], str | None],
) -> DeploymentSpec:
    """A branch may have moved since. One that has not is left as it is, so nothing restarts."""
    for model in spec.topology.models:
        name = model.model_name
        if name in revisions and resolve(model) != revisions[name]:
            assigned = spec.scale(name, {}).assigned
            patch = assigned[name] | {"revision": revisions[name]}
            spec = replace(spec, assigned={**assigned, name: patch})
    return spec
