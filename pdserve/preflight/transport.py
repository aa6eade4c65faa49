"""Whether the RDMA devices that the KV cache is meant to cross can carry it."""

import json
from collections.abc import Iterator

from pdserve.diagnosis.catalogue import finding
from pdserve.engine import mooncake
from pdserve.findings import Finding, Severity
from pdserve.host.inventory import Gpu, Inventory, Link, RdmaDevice
from pdserve.preflight.subject import ModelLaunch
from pdserve.preflight.workers import CheckedWorker, size
from pdserve.topology.roles import SIDES

_NEAR = (Link.PIX, Link.PXB)
_LITTLE_MEMLOCK = 1 << 30


def check(
    inventory: Inventory, launch: ModelLaunch, team: list[CheckedWorker]
) -> Iterator[Finding]:
    topology = launch.topology
    team = [worker for worker in team if worker.role in SIDES]
    if not team:
        return
    # By itself, Mooncake takes any device that is there, and NIXL whatever path works.
    by_itself = launch.backend == "mooncake" and not all(map(_avoids_rdma, team))
    required = topology.force_rdma or (by_itself and any("MC_FORCE_HCA" in w.env for w in team))
    named = _named(topology.ib_device, [gpu for worker in team for gpu in worker.gpu_ids])
    present = {device.name: device for device in inventory.rdma}
    there = f"the host has {', '.join(present) or 'no RDMA device'}"

    if absent := sorted({name for names in named.values() for name in names} - set(present)):
        yield finding("ib-device-absent", f"`ib_device` names {', '.join(absent)}, but {there}")
        return
    for names in dict.fromkeys(named.values()):
        yield from ports([present[name] for name in names], required=required)
    if not named and not by_itself:
        return
    if not any(device.active for device in inventory.rdma):
        if not named:
            evidence = there + (", with no active port" if present else "")
            yield finding("rdma-unavailable" if required else "tcp-fallback", evidence)
        return
    yield from locked_memory(inventory)
    if topology.device == "cuda":
        yield from gpudirect(inventory, required=required)
        by_dmabuf = not any(_uses_peermem(worker) for worker in team)
        if by_itself and inventory.peermem is False and inventory.dmabuf and not by_dmabuf:
            evidence = "nvidia_peermem is not loaded, and Mooncake is not told to use dma-buf"
            yield finding("no-gpudirect", evidence, severity=Severity.WARNING)
        for gpu in (gpu for worker in team for gpu in worker.gpus):
            yield from _distance(gpu, named.get(gpu.id, ()), present)


def _avoids_rdma(worker: CheckedWorker) -> bool:
    flag = worker.flag("--disaggregation-transfer-backend")
    return flag == "mooncake_tcp" or "MC_FORCE_TCP" in worker.env or mooncake.NVLINK in worker.env


def _uses_peermem(worker: CheckedWorker) -> bool:
    return worker.env.get("WITH_NVIDIA_PEERMEM", "1").lower() in ("1", "on", "true", "yes")


def _named(ib_device: str | None, gpu_ids: list[int]) -> dict[int, tuple[str, ...]]:
    if not ib_device or ib_device == "auto":
        return {}
    by_gpu = json.loads(ib_device) if ib_device.startswith("{") else None
    given = {gpu: ib_device if by_gpu is None else by_gpu.get(str(gpu)) for gpu in gpu_ids}
    return {gpu: tuple(names.split(",")) for gpu, names in given.items() if names}


def ports(devices: list[RdmaDevice], *, required: bool) -> Iterator[Finding]:
    """One usable device among them is enough to run."""

    def has_gid(device: RdmaDevice) -> bool:
        return any(port.state == "ACTIVE" and port.gids for port in device.ports)

    severity = None if required and not any(map(has_gid, devices)) else Severity.WARNING
    for device in devices:
        if not device.active:
            states = ", ".join(f"port {port.number} is {port.state}" for port in device.ports)
            evidence = f"{device.name}: {states or 'it lists no port'}"
            yield finding("rdma-port-down", evidence, severity=severity)
        elif not has_gid(device):
            yield finding("bad-gid", f"{device.name}: every GID is null", severity=severity)


def locked_memory(inventory: Inventory) -> Iterator[Finding]:
    """Only a warning, as CAP_IPC_LOCK lifts the limit."""
    if (limit := inventory.memlock_bytes) is not None and 0 <= limit < _LITTLE_MEMLOCK:
        yield finding("memlock-limit", f"`ulimit -l` is {size(limit)}", severity=Severity.WARNING)


def gpudirect(inventory: Inventory, *, required: bool) -> Iterator[Finding]:
    if inventory.peermem is False and not inventory.dmabuf:
        certain = inventory.dmabuf is False
        dmabuf = "is not available" if certain else "may not be available"
        yield finding(
            "no-gpudirect",
            f"nvidia_peermem is not loaded, and dma-buf {dmabuf}",
            severity=None if required and certain else Severity.WARNING,
        )


def _distance(
    gpu: Gpu, names: tuple[str, ...], present: dict[str, RdmaDevice]
) -> Iterator[Finding]:
    links = [gpu.nics.get(name, Link.UNKNOWN) for name in names]
    near = [n for n, link in gpu.nics.items() if link in _NEAR and present[n].active]
    if links and near and not {*_NEAR, Link.UNKNOWN} & set(links):
        evidence = f"GPU {gpu.id} is given {names[0]} ({links[0]}), but {near[0]} is beside it"
        yield finding("far-nic", evidence, severity=Severity.WARNING)
