"""Takes this host's inventory. It never fails: what cannot be read is None, or a note."""

import os
import re
import resource
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from pdserve.host import masking, nvml, sysfs
from pdserve.host.inventory import Gpu, Holder, Inventory, Link, RdmaDevice


def discover(env: Mapping[str, str] = os.environ, root: Path = sysfs.ROOT) -> Inventory:
    """`env` is what workers will inherit. `root` holds `sys`, `proc` and `dev`."""
    reading = nvml.read()
    notes = list(reading.notes)
    rdma, numa = sysfs.rdma_devices(root), sysfs.numa_nodes(root)
    gpus = _gpus(masking.visible(reading, env, notes), rdma, len(numa), root)
    if len(gpus) > 1 and any(gpu.mig for gpu in gpus):
        notes.append("a process that sees a MIG instance may see no other GPU")
    notes += [f"the driver gives no memory size for GPU {g.id}" for g in gpus if not g.memory_bytes]
    if rdma and not any("uverbs" in file.name for file in sysfs.entries(root / "dev/infiniband")):
        notes.append("RDMA devices are listed, but /dev/infiniband has none to open")
    sizes = (card.whole.memory_bytes for card in reading.cards)
    return Inventory(
        driver=reading.driver,
        driver_error=reading.error,
        cuda=reading.cuda,
        gpus=gpus,
        smallest_gpu_bytes=min(filter(None, sizes), default=None),
        lost=tuple(reading.lost),
        rdma=rdma,
        numa=numa,
        cpus=len(os.sched_getaffinity(0)),
        memory_bytes=_memory(root),
        shm_bytes=_free_bytes(root / "dev/shm"),
        memlock_bytes=resource.getrlimit(resource.RLIMIT_MEMLOCK)[0],
        peermem=_peermem(root),
        dmabuf=_dmabuf(root),
        nvlink_fabric=reading.fabric,
        notes=tuple(notes),
    )


def present_uuids() -> set[str] | None:
    """The GPUs and MIG instances that answer now, whatever the mask. None if unknown."""
    found = nvml.uuids()
    return None if found is None else set(found).union(*found.values())


def _gpus(
    devices: list[masking.Device], rdma: tuple[RdmaDevice, ...], nodes: int, root: Path
) -> tuple[Gpu, ...]:
    slots = [sysfs.slot(gpu.pci_bus_id, root) for _, gpu in devices]
    nics = {nic.name: sysfs.slot(nic.pci_bus_id, root) for nic in rdma}

    def link(one: int, other: int) -> Link:
        (card, gpu), (peer_card, peer) = devices[one], devices[other]
        found = card.links.get(peer_card.whole.uuid, Link.UNKNOWN)
        if found is Link.UNKNOWN or (found is Link.NVLINK and (gpu.mig or peer.mig)):
            return sysfs.distance(slots[one], slots[other], nodes)
        return found

    return tuple(
        replace(
            gpu,
            id=id_,
            numa_node=slots[id_].numa_node,
            holders=tuple(_named(holder, root) for holder in gpu.holders),
            links={other: link(id_, other) for other in range(len(devices)) if other != id_},
            nics={name: sysfs.distance(slots[id_], nic, nodes) for name, nic in nics.items()},
        )
        for id_, (_, gpu) in enumerate(devices)
    )


def _named(holder: Holder, root: Path) -> Holder:
    """By its short name only, as a command line can hold secrets."""
    name = sysfs.text(root / "proc" / str(holder.pid) / "comm")
    return replace(holder, name="".join(filter(str.isprintable, name)) or None)


def _memory(root: Path) -> int | None:
    """The machine's, or a container's limit if that is less."""
    total = sysfs.mem_total(root / "proc/meminfo")
    files = ("memory.max", "memory/memory.limit_in_bytes")
    limits = (sysfs.number(root / "sys/fs/cgroup" / file) for file in files)
    return total and min(total, *(limit or total for limit in limits))


def _free_bytes(folder: Path) -> int | None:
    try:
        stat = os.statvfs(folder)
    except OSError:
        return None
    return stat.f_bavail * stat.f_frsize


def _peermem(root: Path) -> bool | None:
    loaded = {module.name for module in sysfs.entries(root / "sys/module")}
    return bool(loaded & {"nvidia_peermem", "nv_peer_mem"}) if "nvidia" in loaded else None


def _dmabuf(root: Path) -> bool | None:
    """It takes Linux 5.12 and NVIDIA's open kernel module."""
    driver = sysfs.text(root / "proc/driver/nvidia/version")
    kernel = re.match(r"([0-9]+)\.([0-9]+)", sysfs.text(root / "proc/sys/kernel/osrelease"))
    if not driver or not kernel:
        return None
    if "Open Kernel Module" not in driver:
        return False
    # Distributions carry it back to older kernels, so an older number settles nothing.
    return True if (int(kernel[1]), int(kernel[2])) >= (5, 12) else None
