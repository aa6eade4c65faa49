"""What is done to a running deployment. Each returns what it found, or raises `PdserveError`."""

import os
import resource
import signal
import time
from collections.abc import Callable, Mapping

from pdserve.deployment import Deployment
from pdserve.errors import PdserveError
from pdserve.status.schema import Status
from pdserve.status.states import DeploymentState, State

_HEALING = 1200.0  # the supervisor gives up on a restart that stalls well before this
_SOCKETS = 3  # that a split request takes in the router
_REQUESTS = 1300  # at once, which the hard limit of older systems, 4,096, still allows
_FULL_POOL = 0.9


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


def open_files(deployment: Deployment) -> str:
    """As the kernel has it for each running process, whatever we asked for."""
    status = await_ready(deployment)
    least, id_ = min(
        (resource.prlimit(each.pid, resource.RLIMIT_NOFILE)[0], each.id)
        for each in status.processes
        if each.pid
    )
    room = f"{least:,} files, enough for about {least // _SOCKETS:,} requests at once"
    if least < _SOCKETS * _REQUESTS:
        fix = "Raise the hard limit: `ulimit -Hn`, LimitNOFILE or `docker run --ulimit nofile`."
        raise PdserveError(f"{id_} may open only {room}. {fix}")
    return f"each process may open {room}"


def bandwidth(deployment: Deployment) -> str:
    status = await_ready(deployment)
    pairs = {f"{pair.prefill} to {pair.decode}": pair for pair in status.pairs}
    if slow := [f"{name}: {pair.warning}" for name, pair in pairs.items() if pair.warning]:
        raise PdserveError("; ".join(slow))
    if unmeasured := [name for name, pair in pairs.items() if pair.bandwidth_gb_s is None]:
        # A GPU's is tried four times, and no other traffic is there to spoil it.
        kind = PdserveError if (status.engine, status.device) == ("sglang", "cuda") else SkipError
        raise kind(f"no transfer was timed for {', '.join(unmeasured)}")
    return "; ".join(
        f"{name}: {pair.bandwidth_gb_s:.3g} GB/s over {(pair.bandwidth_bytes or 0) / 1e6:.3g} MB"
        for name, pair in pairs.items()
    )


def kv_pools(status: Status) -> dict[str, int]:
    return {worker.id: worker.kv_tokens for worker in status.workers if worker.kv_tokens}


def full_pools(deployment: Deployment, before: Mapping[str, int]) -> str:
    """A dead decode's pool stays allocated while a prefill has it mapped, and SGLang sizes the next
    from what is left.
    """
    if not before:
        raise SkipError("the workers do not give their sizes")
    now = dict.fromkeys(before, 0) | kv_pools(await_ready(deployment))
    found = ", ".join(f"{id_} has {now[id_]:,} of {was:,} tokens" for id_, was in before.items())
    if deployment.topology.share_gpus:
        raise SkipError(f"on a shared GPU a pool depends on the order of starts: {found}")
    if any(now[id_] < _FULL_POOL * was for id_, was in before.items()):
        raise PdserveError(f"a pool has shrunk: {found}")
    return found


def await_ready(deployment: Deployment, also: Callable[[Status], bool] = lambda _: True) -> Status:
    """A worker that was slow for a while has left the router, and returns by itself."""
    deadline = time.monotonic() + _HEALING
    while (status := deployment.status()).state is not DeploymentState.READY or not also(status):
        down = [p for p in status.processes if p.state is not State.READY]
        hopeless = status.pid is None or any(p.state is State.FAILED for p in down)
        if hopeless or time.monotonic() > deadline:
            causes = "; ".join(f"{p.id} is {p.state}: {p.detail}" for p in down)
            raise PdserveError(f"it did not become ready again: {causes or status.state}")
        time.sleep(0.2)
    return status


def heal(deployment: Deployment, role: str) -> str:
    def restarted(status: Status) -> bool:
        return any(w.id == victim.id and w.restarts > victim.restarts for w in status.workers)

    before = await_ready(deployment)
    victim = next(worker for worker in before.workers if worker.role == role)
    assert victim.pid
    os.kill(victim.pid, signal.SIGKILL)
    status = await_ready(deployment, restarted)
    pids = {worker.id: worker.pid for worker in before.workers if worker is not victim}
    others = [w.id for w in status.workers if pids.get(w.id, w.pid) != w.pid]
    who = " and ".join([victim.id, *others])
    return f"{who} restarted; {proved(status)}"


def switch_role(deployment: Deployment) -> str:
    if deployment.topology.models[0].transfer_backend != "mooncake":
        raise SkipError("SGLang can do it only with Mooncake")
    before = await_ready(deployment)
    decodes = {worker.pid: worker.id for worker in before.workers if worker.role == "decode"}
    if len(decodes) < 2:
        raise SkipError("it takes a third worker, and there is no room for one")
    steps = deployment.admin.scale(prefill=2, decode=1, dry_run=True).steps
    if not any("in place" in step for step in steps):
        raise SkipError("SGLang cannot do it with these arguments or variables")
    deployment.admin.scale(prefill=2, decode=1)
    status = await_ready(deployment)
    for worker in status.workers:
        if worker.role == "prefill" and worker.pid in decodes:
            return f"{decodes[worker.pid]} became {worker.id} in place; {proved(status)}"
    causes = [event.cause for event in deployment.admin.events() if event.state == "warning"]
    raise PdserveError(causes[-1] if causes else "the worker was restarted instead")
