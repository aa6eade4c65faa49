"""What the kernel says of PCI devices, RDMA ports and NUMA nodes. Any file may be missing."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pdserve.host.inventory import Link, NumaNode, RdmaDevice, RdmaPort

ROOT = Path("/")

_PCI_ADDRESS = re.compile(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
_HOST_BRIDGE = re.compile(r"pci[0-9a-f]{4,8}:[0-9a-f]{2}")
_NULL_GID = re.compile(r"(0000|fe80)(:0000){7}|")
_GID_GAP = 16


def text(path: Path) -> str:
    """Empty if it cannot be read. Drivers fail reads with all sorts of errors."""
    try:
        return path.read_bytes().decode(errors="replace").strip()
    except OSError:
        return ""


def number(path: Path) -> int | None:
    found = re.match(r"[0-9]+", text(path))
    return int(found[0]) if found else None


def mem_total(meminfo: Path) -> int | None:
    found = re.search(r"MemTotal:\s+([0-9]+) kB", text(meminfo))
    return int(found[1]) * 1024 if found else None


def entries(folder: Path) -> list[Path]:
    """With mlx5_2 before mlx5_10."""
    try:
        return sorted(folder.iterdir(), key=lambda path: (len(path.name), path.name))
    except OSError:
        return []


@dataclass(frozen=True)
class Slot:
    """Where a PCI device sits."""

    path: tuple[str, ...] = ()  # its host bridge, the ports below that, and itself
    numa_node: int | None = None


def slot(bus_id: str | None, root: Path = ROOT) -> Slot:
    return _slot(root / "sys/bus/pci/devices" / bus_id) if bus_id else Slot()


def _slot(device: Path) -> Slot:
    parts = Path(os.path.realpath(device)).parts
    bridges = [index for index, part in enumerate(parts) if _HOST_BRIDGE.fullmatch(part)]
    below = filter(_PCI_ADDRESS.fullmatch, parts[bridges[-1] :]) if bridges else ()
    path = (parts[bridges[-1]], *below) if bridges else ()
    return Slot(path, number(device / "numa_node"))  # -1, for none, is no number


def distance(one: Slot, other: Slot, numa_nodes: int) -> Link:
    """The PCIe path between two devices."""
    if not one.path or not other.path:
        return Link.UNKNOWN
    shared = len(set(one.path) & set(other.path))
    if shared > 1:
        # Below one root port. Under one switch, only a port of it and the device itself differ.
        return Link.PIX if max(len(one.path), len(other.path)) - shared <= 2 else Link.PXB
    if shared == 1:
        return Link.PHB
    if one.numa_node is None or other.numa_node is None:
        return Link.NODE if numa_nodes == 1 else Link.UNKNOWN
    return Link.NODE if one.numa_node == other.numa_node else Link.SYS


def numa_nodes(root: Path = ROOT) -> tuple[NumaNode, ...]:
    return tuple(
        NumaNode(
            id=int(node.name[4:]),
            cpus=text(node / "cpulist"),
            memory_bytes=mem_total(node / "meminfo"),
        )
        for node in entries(root / "sys/devices/system/node")
        if re.fullmatch(r"node[0-9]+", node.name)
    )


def rdma_devices(root: Path = ROOT) -> tuple[RdmaDevice, ...]:
    devices = []
    for folder in entries(root / "sys/class/infiniband"):
        where = _slot(folder / "device")
        devices.append(
            RdmaDevice(
                name=folder.name,
                pci_bus_id=where.path[-1] if len(where.path) > 1 else None,
                numa_node=where.numa_node,
                ports=tuple(_port(p) for p in entries(folder / "ports") if p.name.isdigit()),
            )
        )
    return tuple(devices)


def _port(folder: Path) -> RdmaPort:
    state = text(folder / "state").rpartition(" ")[2]  # "4: ACTIVE"
    rate = re.match(r"([0-9]+(\.[0-9]+)?) Gb/sec", text(folder / "rate"))
    return RdmaPort(
        number=int(folder.name),
        state=state or "UNKNOWN",
        link_layer=text(folder / "link_layer") or "Unknown",
        rate_gbps=float(rate[1]) if rate else None,
        gids=tuple(dict.fromkeys(_gids(folder / "gids"))) if state == "ACTIVE" else (),
    )


def _gids(folder: Path) -> Iterator[str]:
    """A table has hundreds of entries. In a container the first can come late."""
    last = None
    for index, entry in enumerate(entries(folder)):
        if last is not None and index - last > _GID_GAP:
            return
        if not _NULL_GID.fullmatch(gid := text(entry)):
            last = index
            yield gid


def rdma_counters(root: Path = ROOT) -> dict[str, int]:
    """Bytes sent so far, by anyone, for each RDMA device that counts them."""
    sent: dict[str, int] = {}
    for device in entries(root / "sys/class/infiniband"):
        for port in entries(device / "ports"):
            words = number(port / "counters/port_xmit_data")  # of four bytes
            count = number(port / "hw_counters/tx_bytes") if words is None else words * 4  # EFA
            if count is not None:
                sent[device.name] = sent.get(device.name, 0) + count
    return sent
