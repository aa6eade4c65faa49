"""What is done to a running deployment. Each returns what it found, or raises `PdserveError`."""

import os
import signal
import time

from pdserve.deployment import Deployment
from pdserve.errors import PdserveError
from pdserve.supervisor.states import DeploymentState, State
from pdserve.supervisor.status import Status

_HEALING = 1200.0  # the supervisor gives up on a restart that stalls well before this


class SkipError(Exception):
    """This check cannot be made here."""


def proved(status: Status) -> str:
    if unproved := [f"{p.prefill} to {p.decode}" for p in status.pairs if not p.ok]:
        raise PdserveError(f"not proved: {', '.join(unproved)}")
    if status.state is not DeploymentState.READY:
        raise PdserveError(f"the deployment is {status.state}")
    return f"{len(status.pairs)} KV path{'s' * (len(status.pairs) != 1)} proved"


def transport(deployment: Deployment) -> str:
    status = deployment.status()
    if status.engine == "simulated":
        raise SkipError("the simulated engine has none")
    found = "; ".join(dict.fromkeys(f"{p.transport}: {p.evidence}" for p in status.pairs))
    kinds = {pair.transport for pair in status.pairs}
    if deployment.topology.models[0].force_rdma and kinds != {"rdma"}:
        raise PdserveError(found)
    if "unknown" in kinds:
        raise SkipError(found)
    return found


def heal(deployment: Deployment, role: str) -> str:
    before = deployment.status()
    victim = next(worker for worker in before.workers if worker.role == role)
    if victim.pid is None:
        raise PdserveError(f"{victim.id} was already down: {victim.detail}")
    os.kill(victim.pid, signal.SIGKILL)
    deadline = time.monotonic() + _HEALING
    while True:
        status = deployment.status()
        now = next(worker for worker in status.workers if worker.id == victim.id)
        if now.restarts > victim.restarts and status.state is DeploymentState.READY:
            break
        if failed := [p for p in (*status.workers, status.router) if p.state is State.FAILED]:
            raise PdserveError(f"{failed[0].id} was given up on: {failed[0].detail}")
        if time.monotonic() > deadline:
            raise PdserveError(f"after {_HEALING:g} s, {now.id} is {now.state}: {now.detail}")
        time.sleep(0.2)
    pids = {worker.id: worker.pid for worker in before.workers if worker is not victim}
    others = [w.id for w in status.workers if pids.get(w.id, w.pid) != w.pid]
    who = " and ".join([victim.id, *others])
    return f"{who} restarted; {proved(status)}"


def switch_role(deployment: Deployment) -> str:
    before = deployment.status()
    if deployment.topology.models[0].transfer_backend != "mooncake":
        raise SkipError("SGLang can do it only with Mooncake")
    decodes = {worker.pid: worker.id for worker in before.workers if worker.role == "decode"}
    if len(decodes) < 2:
        raise SkipError("it takes a third worker, and there is no room for one")
    steps = deployment.admin.scale(prefill=2, decode=1, dry_run=True).steps
    if not any("in place" in step for step in steps):
        raise SkipError("SGLang cannot do it with these arguments or variables")
    deployment.admin.scale(prefill=2, decode=1)
    status = deployment.status()
    for worker in status.workers:
        if worker.role == "prefill" and worker.pid in decodes:
            return f"{decodes[worker.pid]} became {worker.id} in place; {proved(status)}"
    causes = [event.cause for event in deployment.admin.events() if event.state == "warning"]
    raise PdserveError(causes[-1] if causes else "the worker was restarted instead")
