"""Whether a running deployment can become what is asked of it."""

from pdserve.diagnosis import catalogue
from pdserve.errors import ConflictError
from pdserve.supervisor.site import Site
from pdserve.topology.assignments import DeploymentSpec
from pdserve.topology.model import Topology
from pdserve.topology.rules import some

# By their keys in a file.
_FIXED = {
    "device": "device",
    "engine": "engine",
    "launcher": "launcher",
    "spare": "spare",
    "share_gpus": "share_gpus",
    "ports": "port_bases",
    "admin.port": "admin_port",
    "router.host": "router_host",
    "router.port": "router_port",
    "router.api_key": "api_key_variable",
    "router.allow_unauthenticated": "allow_unauthenticated",
}


def check(before: DeploymentSpec, after: DeploymentSpec, site: Site) -> None:
    """Raises `ConflictError`, or `TopologyError` if `after` is malformed."""
    _same_host(before.file, after.file)
    catalogue.known_codes(after.file.waive)
    _arithmetic(before, after, site)
    topology = after.topology
    room = site.room(topology)
    already = {gpu for worker in before.topology.workers if worker.pinned for gpu in worker.gpu_ids}
    for worker in (worker for worker in topology.workers if worker.pinned):
        if out := sorted(set(worker.gpu_ids) - room.cards - already):
            raise ConflictError(
                f"GPU {some(out)} of {worker.worker_id} is absent, or in use by another program\n"
                f"  Usable GPUs: {some(sorted(room.cards)) or 'none'}."
            )
    kinds = {
        (model.model_name, bool(model.direct_workers), bool(model.prefill_workers))
        for spec in (before, after)
        for model in spec.topology.models
    }
    pinned = topology.router_pinned and topology.router_implementation == "sglang-router"
    if pinned and len(kinds) > 1:
        raise ConflictError(
            "router.implementation: sglang-router serves one model, either split or undivided\n"
            "  Leave the key out, or use smg."
        )


def _same_host(old: Topology, new: Topology) -> None:
    if changed := [key for key, name in _FIXED.items() if getattr(old, name) != getattr(new, name)]:
        raise ConflictError(
            f"{', '.join(changed)} cannot change while it serves\n"
            "  Leave that as it was, or run `pdserve down` and `pdserve up`."
        )


def _arithmetic(before: DeploymentSpec, after: DeploymentSpec, site: Site) -> None:
    """What asks for no more than before is let through, so that one can scale down to fit."""
    file, ranks = after.file, after.ranks()
    room, needed = site.room(file), sum(ranks.values())
    unlimited = file.share_gpus and not site.has_cards
    if unlimited or needed <= max(len(room.cards) * room.slots, sum(before.ranks().values())):
        return
    terms = " + ".join(f"{count} for {name}" for name, count in ranks.items() if count)
    there = f"the budget is {file.total_gpu_budget}"
    if out := sorted(set(range(file.total_gpu_budget)) - room.cards):
        there += f", less GPU {some(out)} (absent, or in use by another program)"
    if room.slots > 1:
        there += f", and each GPU's memory was divided among {room.slots} at the start"
    raise ConflictError(
        f"does not fit: {terms} = {needed} GPUs, but {there}: "
        f"{needed - len(room.cards) * room.slots} too many\n"
        "  Unload or shrink another model, in the same request if you like."
    )
