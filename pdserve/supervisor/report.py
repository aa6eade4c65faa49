"""Words the observed state for people and scripts."""

import os
from collections.abc import Mapping
from typing import Any

from pdserve.router.command import ROUTER
from pdserve.supervisor.lifecycle import last_cause
from pdserve.supervisor.plan import Plan
from pdserve.supervisor.state import Observed, Unit
from pdserve.supervisor.states import State
from pdserve.supervisor.status import Download, PairStatus, ProcessStatus, Status, WorkerStatus
from pdserve.supervisor.store import Store


def status(
    observed: Observed,
    plan: Plan,
    store: Store,
    phases: Mapping[str, str],
    download: Download | None,
) -> Status:
    def common(unit: Unit) -> dict[str, Any]:
        phase = phases.get(unit.id) if unit.state is State.STARTING else None
        return {
            "id": unit.id,
            "state": unit.state,
            "pid": unit.pid,
            "url": plan.url(unit.id),
            "restarts": max(0, unit.life - 1),
            "detail": phase or unit.cause,
        }

    topology = plan.topology
    return Status(
        name=store.name,
        state=observed.state,
        pid=None if observed.finished else os.getpid(),
        router_url=plan.url(ROUTER),
        metrics_url=plan.metrics_url,
        model=topology.model_name,
        engine=topology.engine,
        device=topology.device,
        router=ProcessStatus(**common(observed.router)),
        workers=[
            WorkerStatus(
                **common(unit),
                model=topology.model_name,
                role=str(unit.role),
                gpu_ids=list(plan.workers[unit.id].gpu_ids),
                bootstrap_port=plan.ports[unit.id].bootstrap,
                in_router=unit.routed,
            )
            for unit in observed.workers
        ],
        pairs=[
            PairStatus(
                prefill=path[0],
                decode=path[1],
                ok=proof.ok,
                transport=plan.transport,
                error=proof.error or None,
            )
            for path, proof in observed.proofs.items()
            if len(path) == 2
        ],
        download=download,
        error=start_error(observed, store),
    )


def start_error(observed: Observed, store: Store) -> str | None:
    """Who failed first, its own error, and the end of its log."""
    if observed.aborted is None:
        return None
    if observed.aborted.culprit is None:
        return f"{observed.aborted.error}\n  logs: {store.logs}"
    unit = observed.units[observed.aborted.culprit]
    excerpt = unit.last_words.excerpt if unit.last_words else ()
    lines = [f"{unit.id} {last_cause(unit)}", *(f"  | {line}" for line in excerpt)]
    return "\n".join([*lines, f"  logs: {store.logs}"])
