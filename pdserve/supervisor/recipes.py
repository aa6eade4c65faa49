"""What makes two workers interchangeable, and what lets two work as a pair."""

import hashlib
from dataclasses import dataclass

from pdserve.engine.command import pairing_variables
from pdserve.topology import reserved
from pdserve.topology.model import Role, SingleNodeTopology, Topology
from pdserve.topology.rules import kv_settings


@dataclass(frozen=True)
class Recipe:
    model: str
    role: Role
    tp: int
    pool: str  # equal for a prefill and a decode whose KV caches mean the same
    settings: str  # equal for workers that differ in nothing but their role


@dataclass(frozen=True)
class Wanted:
    recipe: Recipe
    gpu_ids: tuple[int, ...] | None = None  # if the user chose them


def recipe(model: SingleNodeTopology, role: Role, tp: int) -> Recipe:
    args = model.args_for(role)
    weights = (model.model_name, model.model_path, model.revision)
    transfer = (model.transfer_backend, model.force_rdma, model.ib_device, model.role_switch)
    cache = (kv_settings(args), reserved.value_of(args, "--quantization"), pairing_variables(model))
    launch = (
        args,
        sorted(model.env_for(role).items()),
        model.ep_for(role),
        model.trust_remote_code,
    )
    return Recipe(
        model.model_name,
        role,
        tp,
        _digest(weights, None if role is Role.DIRECT else (transfer[:2], cache)),
        _digest(weights, launch, tp, None if role is Role.DIRECT else transfer),
    )


def wanted(topology: Topology) -> list[Wanted]:
    """Wide workers first, as they are the hardest to seat. Roles take turns, so that the first
    few that start can serve.
    """
    found = [
        (-w.tp_size if w.ordinal else -topology.total_gpu_budget - w.tp_size, w.ordinal, w, model)
        for model in topology.models
        for w in model.workers
    ]
    return [
        Wanted(recipe(model, w.role, w.tp_size), w.gpu_ids if w.pinned else None)
        for _, _, w, model in sorted(found, key=lambda each: each[:2])
    ]


def repooled(old: Topology, new: Topology) -> set[str]:
    """The models whose prefills and decodes must all be exchanged at one moment."""
    was, now = (
        {m.model_name: recipe(m, Role.PREFILL, 1).pool for m in each.models if m.prefill_workers}
        for each in (old, new)
    )
    return {name for name in was.keys() & now.keys() if was[name] != now[name]}


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
