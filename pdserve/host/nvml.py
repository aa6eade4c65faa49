"""What the driver says of each GPU. The only home of NVML's calls."""

import contextlib
import ctypes
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import pynvml

from pdserve.host.inventory import Gpu, Holder, Link

_ANCESTORS = {
    pynvml.NVML_TOPOLOGY_INTERNAL: Link.PIX,  # two GPUs on one board
    pynvml.NVML_TOPOLOGY_SINGLE: Link.PIX,
    pynvml.NVML_TOPOLOGY_MULTIPLE: Link.PXB,
    pynvml.NVML_TOPOLOGY_HOSTBRIDGE: Link.PHB,
    pynvml.NVML_TOPOLOGY_NODE: Link.NODE,
    pynvml.NVML_TOPOLOGY_SYSTEM: Link.SYS,
}
_GONE = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED)


@dataclass
class Card:
    """A physical GPU. Ids and links are filled in once the mask has been applied."""

    whole: Gpu
    instances: dict[str, Gpu]  # MIG instances, by "<GPU instance>/<compute instance>"
    links: dict[str | None, Link] = field(default_factory=dict)  # by the other card's UUID


@dataclass
class DriverReading:
    driver: str | None = None
    error: str | None = None
    cuda: str | None = None
    fabric: bool | None = None
    cards: list[Card] = field(default_factory=list)  # in PCI order
    lost: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def read() -> DriverReading:
    reading = DriverReading()
    try:
        with _session():
            _read_into(reading)
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
            reading.notes.append("no NVIDIA driver: libnvidia-ml.so.1 was not found")
        else:
            reading.error = str(error)
            reading.notes.append(f"the NVIDIA driver does not answer: {error}")
    return reading


def uuids() -> dict[str, list[str]] | None:
    """Each GPU that answers now, with its MIG instances. None if the driver cannot be asked."""
    found = {}
    try:
        with _session():
            for index in range(pynvml.nvmlDeviceGetCount()):
                with contextlib.suppress(pynvml.NVMLError):
                    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                    _ask(pynvml.nvmlDeviceGetMemoryInfo, handle)  # a UUID may come from a cache
                    parts = [pynvml.nvmlDeviceGetUUID(part) for part in _instances(handle) or ()]
                    found[pynvml.nvmlDeviceGetUUID(handle)] = parts
    except pynvml.NVMLError:
        return None
    return found


class Utilization(NamedTuple):
    """A MIG instance has no percentage, and some cards have no power meter."""

    percent: float | None
    memory_bytes: float | None
    watts: float | None


@contextlib.contextmanager
def meters(wanted: Iterable[str]) -> Iterator[dict[str, Callable[[], Utilization]]]:
    """A function that reads each GPU, by its UUID. There are none without a driver."""
    found: dict[str, Callable[[], Utilization]] = {}
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(pynvml.NVMLError):
            stack.enter_context(_session())
            for uuid in wanted:
                handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
                found[uuid] = functools.partial(_utilization, handle)
        yield found


def _utilization(handle: Any) -> Utilization:
    percent = memory = watts = None
    with contextlib.suppress(pynvml.NVMLError):
        percent = pynvml.nvmlDeviceGetUtilizationRates(handle).gpu
    with contextlib.suppress(pynvml.NVMLError):
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle).used
    with contextlib.suppress(pynvml.NVMLError):
        watts = pynvml.nvmlDeviceGetPowerUsage(handle) / 1000
    return Utilization(percent, memory, watts)


@contextlib.contextmanager
def _session() -> Iterator[None]:
    """NVML counts its users, so this is safe beside another thread's session."""
    pynvml.nvmlInit()
    try:
        yield
    finally:
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlShutdown()


def _ask(function: Callable[..., Any], *args: Any) -> Any:
    """None where the card, the driver's age or our rights rule out an answer."""
    try:
        return function(*args)
    except pynvml.NVMLError as error:
        if error.value in _GONE:
            raise
        return None


def _read_into(reading: DriverReading) -> None:
    reading.driver = _ask(pynvml.nvmlSystemGetDriverVersion)
    if cuda := _ask(pynvml.nvmlSystemGetCudaDriverVersion):
        reading.cuda = f"{cuda // 1000}.{cuda % 1000 // 10}"
    found, fabrics = [], []
    for index in range(pynvml.nvmlDeviceGetCount()):
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            card = _card(handle)
            fabrics.append(_fabric(handle, reading.notes))
        except pynvml.NVMLError as error:
            # The count includes GPUs that a cgroup denies us. CUDA does not count them.
            if error.value != pynvml.NVML_ERROR_NO_PERMISSION:
                reading.lost.append(f"nvidia-smi's GPU {index}: {error}")
            reading.notes.append(f"nvidia-smi's GPU {index} is left out: {error}")
        else:
            found.append((card, handle))
    for (one, first), (other, second) in itertools.combinations(found, 2):
        one.links[other.whole.uuid] = other.links[one.whole.uuid] = _link(first, second)
    # NVML promises no order, and workers are told to count by bus.
    reading.cards = sorted((card for card, _ in found), key=_bus_order)
    reading.fabric = None if not fabrics or None in fabrics else all(fabrics)


def _bus_order(card: Card) -> tuple[int, str]:
    bus = card.whole.pci_bus_id or ""
    return len(bus), bus


def _card(handle: Any) -> Card:
    pci = _ask(pynvml.nvmlDeviceGetPciInfo, handle)
    mode = _ask(pynvml.nvmlDeviceGetComputeMode, handle)
    parts = _instances(handle)

    def describe(device: Any) -> Gpu:
        return replace(
            _device(device),
            pci_bus_id=f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0" if pci else None,
            exclusive=mode not in (None, pynvml.NVML_COMPUTEMODE_DEFAULT),
            mig=parts is not None,
        )

    calls = (pynvml.nvmlDeviceGetGpuInstanceId, pynvml.nvmlDeviceGetComputeInstanceId)
    instances = {
        "/".join(str(_ask(f, part)) for f in calls): describe(part) for part in parts or ()
    }
    return Card(describe(handle), instances)


def _device(handle: Any) -> Gpu:
    # Version 1 counts what the driver sets aside as used. Cards that share the host's memory
    # answer neither.
    memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
    memory = memory or _ask(pynvml.nvmlDeviceGetMemoryInfo, handle)
    processes = _ask(pynvml.nvmlDeviceGetComputeRunningProcesses_v3, handle) or ()
    return Gpu(
        id=0,
        name=_name(handle),
        uuid=pynvml.nvmlDeviceGetUUID(handle),
        memory_bytes=memory.total if memory else 0,
        used_bytes=memory.used if memory else 0,
        holders=tuple(Holder(pid=p.pid, memory_bytes=p.usedGpuMemory) for p in processes),
    )


def _name(handle: Any) -> str:
    with contextlib.suppress(UnicodeDecodeError):  # some drivers under WSL return no text
        if name := _ask(pynvml.nvmlDeviceGetName, handle):
            return str(name)
    return "NVIDIA GPU"


def _instances(handle: Any) -> list[Any] | None:
    """None unless the card is in MIG mode."""
    current, _pending = _ask(pynvml.nvmlDeviceGetMigMode, handle) or (None, None)
    if current != pynvml.NVML_DEVICE_MIG_ENABLE:
        return None
    slots = range(_ask(pynvml.nvmlDeviceGetMaxMigDeviceCount, handle) or 0)
    parts = (_ask(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, slot) for slot in slots)
    return [part for part in parts if part is not None]


def _link(one: Any, other: Any) -> Link:
    """The NVLink test is SGLang's own. It holds for a bridge and for an NVSwitch alike."""
    with contextlib.suppress(pynvml.NVMLError):
        status = pynvml.nvmlDeviceGetP2PStatus(one, other, pynvml.NVML_P2P_CAPS_INDEX_NVLINK)
        if status == pynvml.NVML_P2P_STATUS_OK:
            return Link.NVLINK
    with contextlib.suppress(pynvml.NVMLError):
        return _ANCESTORS.get(pynvml.nvmlDeviceGetTopologyCommonAncestor(one, other), Link.UNKNOWN)
    return Link.UNKNOWN


def _fabric(handle: Any, notes: list[str]) -> bool | None:
    """Whether the card has joined an NVLink fabric that reaches other hosts."""
    info = pynvml.c_nvmlGpuFabricInfo_t()
    try:
        pynvml.nvmlDeviceGetGpuFabricInfo(handle, ctypes.byref(info))
    except pynvml.NVMLError as error:
        return False if error.value == pynvml.NVML_ERROR_NOT_SUPPORTED else None
    if info.state == pynvml.NVML_GPU_FABRIC_STATE_NOT_SUPPORTED:
        return False
    if info.state != pynvml.NVML_GPU_FABRIC_STATE_COMPLETED or info.status != pynvml.NVML_SUCCESS:
        note = "a GPU has not joined its NVSwitch fabric: check that nvidia-fabricmanager runs"
        if note not in notes:
            notes.append(note)
        return False
    return any(bytes(info.clusterUuid))  # all zeros on one NVSwitch host
