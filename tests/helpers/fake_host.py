"""A driver and a sysfs tree that are not there.

The driver is faked beneath pynvml, as C functions that fill raw memory in the layouts of nvml.h.
So pynvml's own names, arguments, structures and errors are all exercised.
"""

import ctypes
import struct
import uuid
from dataclasses import dataclass, field

GIB = 1 << 30
RESERVED = 500 << 20
INVALID, NOT_SUPPORTED, NO_PERMISSION, NOT_FOUND, TOO_SMALL = 2, 3, 4, 6, 7
NOT_LOADED, LOST, MISMATCH = 9, 15, 18

# u is an unsigned int, p a pointer, d a device.
SIGNATURES = {
    "InitWithFlags": "u",
    "Shutdown": "",
    "SystemGetDriverVersion": "pu",
    "SystemGetCudaDriverVersion": "p",
    "DeviceGetCount_v2": "p",
    "DeviceGetHandleByIndex_v2": "up",
    "DeviceGetName": "dpu",
    "DeviceGetUUID": "dpu",
    "DeviceGetMemoryInfo": "dp",
    "DeviceGetMemoryInfo_v2": "dp",
    "DeviceGetPciInfo_v3": "dp",
    "DeviceGetComputeMode": "dp",
    "DeviceGetComputeRunningProcesses_v3": "dpp",
    "DeviceGetMigMode": "dpp",
    "DeviceGetMaxMigDeviceCount": "dp",
    "DeviceGetMigDeviceHandleByIndex": "dup",
    "DeviceGetGpuInstanceId": "dp",
    "DeviceGetComputeInstanceId": "dp",
    "DeviceGetP2PStatus": "ddup",
    "DeviceGetTopologyCommonAncestor": "ddp",
    "DeviceGetGpuFabricInfo": "dp",
}


@dataclass
class Card:
    bus: int
    name: str = "NVIDIA H100"
    gib: int = 80
    processes: dict = field(default_factory=dict)  # pid to bytes, or to None
    island: int | None = None  # NVLink joins the cards of one
    instances: dict | None = None  # by slot, in MIG mode
    mode: int = 0
    fabric: tuple | None = None  # cluster, status, state
    errors: dict = field(default_factory=dict)  # by function, or "*"
    prefix: str = "GPU"

    @property
    def uuid(self):
        return f"{self.prefix}-{uuid.UUID(int=(0xABCD00 + self.bus) << 104)}"


def put(address, layout, *values):
    data = struct.pack(layout, *values)
    ctypes.memmove(address, data, len(data))


def put_text(address, size, text):
    put(address, f"{size}s", text.encode(errors="surrogateescape"))


class Driver:
    def __init__(self, cards, *, missing=(), init=0):
        self.cards, self.missing, self.init, self.sessions = cards, missing, init, 0
        self.devices = [None, *cards, *(i for c in cards for i in (c.instances or {}).values())]

    def __getattr__(self, symbol):
        name = symbol.removeprefix("nvml")
        if name not in SIGNATURES or name in self.missing:
            raise AttributeError(symbol)
        kinds = SIGNATURES[name]

        def call(*raw):
            args = [self.devices[a] if k == "d" else a for k, a in zip(kinds, raw, strict=True)]
            if not self.sessions and name != "InitWithFlags":
                return 1
            for card in (arg for arg in args if isinstance(arg, Card)):
                if error := card.errors.get(name) or card.errors.get("*"):
                    return error
            return self.answer(name, *args) or 0

        types = (ctypes.c_uint if kind == "u" else ctypes.c_void_p for kind in kinds)
        return ctypes.CFUNCTYPE(ctypes.c_int, *types)(call)

    def answer(self, name, *args):
        match name.removeprefix("DeviceGet"), *args:
            case "InitWithFlags", _:
                self.sessions += not self.init
                return self.init
            case ("Shutdown",):
                self.sessions -= 1
            case "SystemGetDriverVersion", out, size:
                put_text(out, size, "570.86.15")
            case "SystemGetCudaDriverVersion", out:
                put(out, "i", 12080)
            case "Count_v2", out:
                put(out, "I", len(self.cards))
            case "HandleByIndex_v2", index, out:
                put(out, "P", index + 1)
                return self.cards[index].errors.get(name)
            case "Name", card, out, size:
                put_text(out, size, card.name)
            case "UUID", card, out, size:
                put_text(out, size, card.uuid)
            case (("MemoryInfo" | "MemoryInfo_v2") as version, card, out):
                total, used = card.gib * GIB, sum(filter(None, card.processes.values()))
                free = total - used - RESERVED
                if version == "MemoryInfo":
                    put(out, "QQQ", total, free, used + RESERVED)
                elif ctypes.c_uint.from_address(out).value != 2 << 24 | 40:
                    return INVALID
                else:
                    put(out + 8, "QQQQ", total, RESERVED, free, used)
            case "PciInfo_v3", card, out:
                put(out, "16sIIIII32s", b"", 0, card.bus, 0, 0, 0, b"00000000:%02X:00.0" % card.bus)
            case "ComputeMode", card, out:
                put(out, "I", card.mode)
            case "ComputeRunningProcesses_v3", card, count, out:
                room = ctypes.c_uint.from_address(count).value
                put(count, "I", len(card.processes))
                if room < len(card.processes):
                    return TOO_SMALL
                for index, (pid, used) in enumerate(card.processes.items()):
                    put(out + 24 * index, "IQII", pid, 2**64 - 1 if used is None else used, 0, 0)
            case "MigMode", card, current, _:
                put(current, "I", 1)
                return NOT_SUPPORTED if card.instances is None else 0
            case "MaxMigDeviceCount", _, out:
                put(out, "I", 7)
            case "MigDeviceHandleByIndex", card, slot, out:
                if slot not in card.instances:
                    return NOT_FOUND
                put(out, "P", self.devices.index(card.instances[slot]))
            case "GpuInstanceId", card, out:
                put(out, "I", card.bus)
            case "ComputeInstanceId", _, out:
                put(out, "I", 0)
            case "P2PStatus", one, other, capability, out:
                joined = one.island is not None and one.island == other.island
                put(out, "I", 0 if joined or capability != 2 else 5)
            case "TopologyCommonAncestor", one, other, out:
                put(out, "I", 40 if one.bus // 0x80 == other.bus // 0x80 else 50)
            case "GpuFabricInfo", card, out:
                if not card.fabric:
                    return NOT_SUPPORTED
                put(out, "16sIIB", card.fabric[0], card.fabric[1], 0, card.fabric[2])
        return 0


class Tree:
    def __init__(self, root):
        self.root = root

    def write(self, path, text):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(f"{text}\n")

    def link(self, path, target):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).symlink_to(self.root / target)

    def pci(self, path, node):
        """`path` is as "10/10:01/11:00": the host bridge's bus, then each bus and device."""
        bridge, *below = path.split("/")
        folder = f"sys/devices/pci0000:{bridge}/" + "/".join(f"0000:{part}.0" for part in below)
        self.write(f"{folder}/numa_node", node)
        self.link(f"sys/bus/pci/devices/0000:{below[-1]}.0", folder)
        return folder

    def nic(self, name, path=None, node=0, **files):
        folder = f"sys/class/infiniband/{name}"
        if path:
            self.link(f"{folder}/device", self.pci(path, node))
        port = {"state": "4: ACTIVE", "link_layer": "InfiniBand", "rate": "400 Gb/sec (4X NDR)"}
        for file, text in (port | files).items():
            self.write(f"{folder}/ports/1/{file.replace('__', '/')}", text)
