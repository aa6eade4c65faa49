"""A host's hardware as plain values. It is what `doctor --json` prints and `--host-file` reads."""

from dataclasses import dataclass, field
from enum import StrEnum


class Link(StrEnum):
    """The path between two devices, best first, under the names of `nvidia-smi topo -m`."""

    NVLINK = "NV"
    PIX = "PIX"  # one PCIe switch
    PXB = "PXB"  # several PCIe switches
    PHB = "PHB"  # a host bridge
    NODE = "NODE"  # several host bridges of one NUMA node
    SYS = "SYS"  # across sockets
    UNKNOWN = "unknown"


@dataclass(frozen=True, kw_only=True)
class Holder:
    """A process that holds memory on a GPU."""

    pid: int
    name: str | None = None
    memory_bytes: int | None = None

    def __str__(self) -> str:
        return f"pid {self.pid}" + (f" ({self.name})" if self.name else "")


@dataclass(frozen=True, kw_only=True)
class Gpu:
    id: int  # as topologies count: the position among the visible GPUs
    name: str
    memory_bytes: int
    used_bytes: int = 0  # by processes; what the driver sets aside is not counted
    uuid: str | None = None
    cuda_name: str | None = None  # its entry in CUDA_VISIBLE_DEVICES
    pci_bus_id: str | None = None
    numa_node: int | None = None
    mig: bool = False  # then the name, memory and holders are those of one instance
    exclusive: bool = False  # its compute mode admits one process only, or none
    holders: tuple[Holder, ...] = ()
    links: dict[int, Link] = field(default_factory=dict)  # by the other GPU's id
    nics: dict[str, Link] = field(default_factory=dict)  # by RDMA device

    @property
    def busy(self) -> bool:
        """More than a desktop takes. From a tenth, SGLang refuses a TP group as unbalanced."""
        crowded = self.used_bytes > max(1 << 30, self.memory_bytes // 10)
        return crowded or (self.exclusive and bool(self.holders))


@dataclass(frozen=True, kw_only=True)
class RdmaPort:
    number: int = 1
    state: str = "ACTIVE"
    link_layer: str = "InfiniBand"
    rate_gbps: float | None = None
    gids: tuple[str, ...] = ()  # those that are not null


@dataclass(frozen=True, kw_only=True)
class RdmaDevice:
    name: str
    pci_bus_id: str | None = None
    numa_node: int | None = None
    ports: tuple[RdmaPort, ...] = ()

    @property
    def active(self) -> bool:
        return any(port.state == "ACTIVE" for port in self.ports)


@dataclass(frozen=True, kw_only=True)
class NumaNode:
    id: int
    cpus: str = ""  # as the kernel lists them: 0-23,48-71
    memory_bytes: int | None = None


@dataclass(frozen=True, kw_only=True)
class Inventory:
    """None means that it could not be found out."""

    format: int = 1
    driver: str | None = None
    driver_error: str | None = None  # why NVML did not start; None if it is simply not installed
    cuda: str | None = None  # the newest that the driver supports
    gpus: tuple[Gpu, ...] = ()
    smallest_gpu_bytes: int | None = None  # of the host's whole cards, visible or not
    lost: tuple[str, ...] = ()  # GPUs that the driver lists but cannot reach, each with its error
    rdma: tuple[RdmaDevice, ...] = ()
    numa: tuple[NumaNode, ...] = ()
    cpus: int | None = None
    memory_bytes: int | None = None
    shm_bytes: int | None = None  # free in /dev/shm
    memlock_bytes: int | None = None  # -1 for unlimited
    peermem: bool | None = None  # nvidia_peermem, or the older nv_peer_mem, is loaded
    dmabuf: bool | None = None  # the kernel and the driver allow GPUDirect by dma-buf
    nvlink_fabric: bool | None = None  # multi-node NVLink is up
    notes: tuple[str, ...] = ()  # what could not be read, and why
