"""The hardware that a plan is for: pools of like cards, and the links between them."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

from pdserve.errors import UsageError
from pdserve.host import placement
from pdserve.host.inventory import Gpu, Inventory, Link
from pdserve.planner import cards
from pdserve.planner.cards import CardSpec, Speeds
from pdserve.sizing.config import printable
from pdserve.topology.roles import Role

MAX_CARDS = 72  # the largest NVLink domain

_TERM = re.compile(r"(?:(\d{1,6}) ?[x*\u00d7] ?)?(.+?)(?: ?[x*\u00d7:] ?(\d{1,2}))?", re.IGNORECASE)
_BEST_FIRST = list(Link)


@dataclass(frozen=True)
class Interconnect:
    name: str
    speed: float | None  # GB/s in one direction, for one card

    @property
    def is_nvlink(self) -> bool:
        return self.name == "NVLink"


@dataclass(frozen=True)
class CardPool:
    """Free cards of one kind. On the CPU, its ids are slots that share the cores and the memory."""

    card: CardSpec
    ids: tuple[int, ...]
    inventory: Inventory
    on_cpu: bool = False
    sliced: bool = False  # MIG instances, which cannot work together
    _groups: dict[int, list[tuple[int, ...]]] = field(default_factory=dict, compare=False)

    @cached_property
    def is_uniform(self) -> bool:
        """Whether every pair of its cards is joined alike."""
        return len({self.path([pair]) for pair in itertools.combinations(self.ids, 2)}) <= 1

    @cached_property
    def _gpus(self) -> dict[int, Gpu]:
        return {gpu.id: gpu for gpu in self.inventory.gpus}

    def path(self, pairs: Iterable[tuple[int, int]]) -> Interconnect:
        """The slowest between any of these pairs of cards."""
        if self.on_cpu:
            return Interconnect("loopback TCP", 1)
        speeds = self.card.speeds
        pcie = speeds.pcie if speeds else None
        links = {self._gpus[a].links.get(b, Link.UNKNOWN) for a, b in pairs}
        worst = max(links, key=_BEST_FIRST.index, default=Link.NVLINK)
        if worst is Link.NVLINK:
            return Interconnect("NVLink", (speeds.nvlink if speeds else None) or pcie)
        if worst is Link.SYS:
            return Interconnect("PCIe across sockets", pcie and pcie / 2)
        return Interconnect("PCIe", pcie)

    def groups(self, tp: int) -> list[tuple[int, ...]]:
        """The cards divided into workers of `tp`, the best joined first."""
        if tp not in self._groups:
            found = [self.ids[at : at + tp] for at in range(0, len(self.ids) - tp + 1, tp)]
            if tp > 1 and not self.is_uniform:
                wants = [
                    placement.PlacementRequest(str(n), "", Role.DIRECT, tp)
                    for n in range(len(found))
                ]
                placed = placement.place(self.inventory, wants, allowed=self.ids)
                found = [worker.gpu_ids for worker in placed.values()]
            self._groups[tp] = sorted(
                found, key=lambda group: -(self.path_within(group).speed or 0)
            )
        return self._groups[tp]

    def path_within(self, ids: Iterable[int]) -> Interconnect:
        return self.path(itertools.combinations(ids, 2))

    def network(self) -> Interconnect:
        """To a like host, for each card. Without RDMA, 25 Gbit/s Ethernet is assumed."""
        ports = (port for device in self.inventory.rdma for port in device.ports)
        gbits = sum(port.rate_gbps or 0 for port in ports if port.state == "ACTIVE")
        return Interconnect("RDMA" if gbits else "Ethernet", (gbits or 25) / 8 / len(self.ids))


def gpu_pools(inventory: Inventory, *, most: int = MAX_CARDS) -> list[CardPool]:
    """Largest first. Cards that another program is using are left out."""
    kinds: dict[tuple[str, int, bool], list[Gpu]] = defaultdict(list)
    for gpu in inventory.gpus:
        if not gpu.busy and gpu.memory_bytes:
            kinds[gpu.name, round(gpu.memory_bytes / 2**31), gpu.mig].append(gpu)
    pools = []
    for (name, _, sliced), gpus in kinds.items():
        known = None if sliced else cards.recognise(name)
        memory = min(gpu.memory_bytes for gpu in gpus)
        card = CardSpec(printable(name) or "GPU", memory, None)
        if known:
            card = CardSpec(known.name, memory, known.speeds, known.switched, known.system)
        pools.append(CardPool(card, tuple(gpu.id for gpu in gpus[:most]), inventory, sliced=sliced))
    return sorted(pools, key=lambda pool: -pool.card.memory_bytes * len(pool.ids))


def cpu_pool(inventory: Inventory, slots: int = 1) -> CardPool | None:
    if not inventory.memory_bytes:
        return None
    cores = (inventory.cpus or 1) / slots
    speeds = Speeds(memory=min(5 * cores, 80 / slots), bf16=0.05 * cores)
    card = CardSpec("CPU", inventory.memory_bytes // slots, speeds)
    return CardPool(card, tuple(range(slots)), inventory, on_cpu=True)


def imagined(text: str) -> Inventory:
    """The host that `--gpus 8xH100`, `2xA100,2xL40S` or `4x48GB` describes."""
    found: list[CardSpec] = []
    for term in re.split(r"[,+]", text):
        match = _TERM.fullmatch(term.strip())
        if not match or term.strip().isdigit():
            raise UsageError(f"--gpus: cannot read {term!r:.40}\n  Write it as 8xH100, or 4x48GB.")
        count = int(match[1] or match[3] or 1)
        if not 1 <= count <= MAX_CARDS - len(found):
            raise UsageError(
                f"--gpus: one host has 1 to {MAX_CARDS} cards, not {len(found) + count}"
            )
        size = re.fullmatch(r"([1-9]\d{0,3}) ?gi?b?", match[2], re.IGNORECASE)
        found += [
            CardSpec("GPU", int(size[1]) << 30, None) if size else cards.named(match[2])
        ] * count

    def links(card: CardSpec, own: int) -> dict[int, Link]:
        others = ((id_, other) for id_, other in enumerate(found) if id_ != own)
        return {
            i: Link.NVLINK if card.switched and card == other else Link.NODE for i, other in others
        }

    return Inventory(
        gpus=tuple(
            Gpu(id=id_, name=card.name, memory_bytes=card.memory_bytes, links=links(card, id_))
            for id_, card in enumerate(found)
        )
    )
