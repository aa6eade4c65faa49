"""Has preflight judge workers before any of them loads weights."""

import asyncio
import contextlib
import json
import pickle
import socket
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from pdserve.findings import Finding, Severity
from pdserve.host.process import Child
from pdserve.host.spec import ProcessSpec, python_module
from pdserve.preflight import Launch, Subject
from pdserve.supervisor.plan import Plan
from pdserve.supervisor.store import Store
from pdserve.topology.model import Role, SingleNodeTopology

_PATIENCE = 600.0  # the first time, it imports SGLang


def subject(plan: Plan, ids: Collection[str]) -> Subject:
    """These workers, beside those of their models that are like what is wanted now."""
    models = {plan.workers[id_].recipe.model: plan.workers[id_].launch.model for id_ in ids}
    pools = {plan.workers[id_].recipe.pool for id_ in ids}

    def launch(model: SingleNodeTopology) -> Launch:
        kin = [w for w in plan.workers.values() if w.recipe.model == model.model_name]
        new = [w.spec for w in kin if w.spec.worker_id in ids]
        roles = {spec.role for spec in new}
        specs = new + [w.spec for w in kin if w.recipe.pool in pools and w.spec.role not in roles]
        placed: dict[str, Any] = {
            f"{role}_workers": tuple(spec for spec in specs if spec.role is role) for role in Role
        }
        processes = {spec.worker_id: plan.process(spec.worker_id) for spec in specs}
        return Launch(replace(model, **placed), plan.backend(model), processes, plan.folder(model))

    others = (worker for id_, worker in plan.workers.items() if id_ not in ids)
    return Subject(
        inventory=plan.site.inventory,
        local=plan.site.is_local,
        models=tuple(map(launch, models.values())),
        own_gpus={gpu for worker in others for gpu in worker.spec.gpu_ids},
        waive=plan.topology.waive,
    )


async def vet(what: Subject, store: Store) -> list[Finding] | None:
    """None if preflight itself failed."""
    spec = ProcessSpec("preflight", "preflight", python_module("pdserve.preflight"))
    ours, theirs = socket.socketpair()
    with ours, theirs:
        child = await Child.spawn(spec, store.log(spec.id), stdin=theirs)
        try:
            theirs.close()
            reader, writer = await asyncio.open_connection(sock=ours, limit=1 << 24)
            with contextlib.closing(writer):
                writer.write(pickle.dumps(what))
                async with asyncio.timeout(_PATIENCE):
                    found = json.loads(await reader.readline())
        except (OSError, ValueError):
            return None
        finally:
            await child.close()
    return [Finding(**each | {"severity": Severity(each["severity"])}) for each in found]
