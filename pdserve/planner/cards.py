"""Common cards, by their makers' figures."""

import difflib
import re
from dataclasses import dataclass
from functools import cached_property

from pdserve.errors import UsageError
from pdserve.sizing import capability


@dataclass(frozen=True)
class Speeds:
    """Dense TFLOPS by the width of the numbers, and GB/s. Links are in one direction."""

    memory: float
    bf16: float
    fp8: float | None = None  # None: such weights are expanded to 16 bits as they are used
    fp4: float | None = None
    nvlink: float | None = None
    pcie: float = 64


@dataclass(frozen=True)
class CardSpec:
    name: str
    memory_bytes: int
    speeds: Speeds | None  # None for a card that is not in the table
    switched: bool = False  # sold on boards where NVLink joins every card to every other
    system: str | None = None  # aiconfigurator's name for it

    @cached_property
    def capability(self) -> capability.Capability | None:
        return capability.of(self.name)


def _card(name: str, mib: int, speeds: Speeds, system: str | None = None) -> CardSpec:
    bridged = any(word in name for word in ("PCIe", "NVL", "RTX", "A30", "A40", "GH200"))
    return CardSpec(name, mib << 20, speeds, bool(speeds.nvlink) and not bridged, system)


# Memory is in MiB, as nvidia-smi shows it.
CARDS = (
    _card("B300", 275040, Speeds(7750, 2250, 4500, 14000, 900, 128), "b300_sxm"),
    _card("GB300", 284208, Speeds(8000, 2500, 5000, 15000, 900), "gb300"),
    _card("B200", 183359, Speeds(7700, 2250, 4500, 9000, 900), "b200_sxm"),
    _card("GB200", 189471, Speeds(8000, 2500, 5000, 10000, 900), "gb200"),
    _card("H200", 143771, Speeds(4800, 989, 1979, None, 450), "h200_sxm"),
    _card("H200-NVL", 143771, Speeds(4800, 835, 1670, None, 450)),
    _card("GH200", 97871, Speeds(4000, 989, 1979, None, 450)),
    _card("H100", 81559, Speeds(3350, 989, 1979, None, 450), "h100_sxm"),
    _card("H100-PCIe", 81559, Speeds(2000, 756, 1513, None, 300), "h100_pcie"),
    _card("H100-NVL", 95830, Speeds(3900, 835, 1670, None, 300)),
    _card("H800", 81559, Speeds(3350, 989, 1979, None, 200)),
    _card("H20", 97871, Speeds(4000, 148, 296, None, 450)),
    _card("A100", 81920, Speeds(2039, 312, None, None, 300, 32), "a100_sxm"),
    _card("A100-40GB", 40960, Speeds(1555, 312, None, None, 300, 32)),
    _card("A100-PCIe", 81920, Speeds(1935, 312, None, None, 300, 32), "a100_pcie"),
    _card("A100-PCIe-40GB", 40960, Speeds(1555, 312, None, None, 300, 32)),
    _card("A800", 81920, Speeds(2039, 312, None, None, 200, 32)),
    _card("A40", 46068, Speeds(696, 150, None, None, 56, 32)),
    _card("A30", 24576, Speeds(933, 165, None, None, 100, 32), "a30"),
    _card("A10", 23028, Speeds(600, 125, pcie=32)),
    _card("A10G", 23028, Speeds(600, 70, pcie=32)),
    _card("L40S", 46068, Speeds(864, 362, 733, pcie=32), "l40s"),
    _card("L40", 46068, Speeds(864, 181, 362, pcie=32)),
    _card("L20", 46068, Speeds(864, 119, 239, pcie=32)),
    _card("L4", 23034, Speeds(300, 121, 242, pcie=32), "l4"),
    _card("T4", 15360, Speeds(320, 65, pcie=16)),
    _card("RTX-PRO-6000", 97887, Speeds(1792, 468, 936, 1871), "rtx_pro_6000_server"),
    _card("RTX-6000-Ada", 49140, Speeds(960, 364, 728, pcie=32)),
    _card("RTX-A6000", 49140, Speeds(768, 155, None, None, 56, 32)),
    _card("RTX-5090", 32607, Speeds(1792, 209, 419, 1676)),
    _card("RTX-4090", 24564, Speeds(1008, 165, 330, pcie=32)),
    _card("RTX-3090", 24576, Speeds(936, 71, None, None, 56, 32)),
)


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z0-9]+", re.sub(r"rtx(pro)?", r" \1 ", name.lower())))


def recognise(name: str) -> CardSpec | None:
    """The most specific card whose words are all in a driver's name for one."""
    words = _words(name)
    matches = [card for card in CARDS if _words(card.name) <= words and "laptop" not in words]
    return max(matches, key=lambda card: len(_words(card.name)), default=None)


def named(name: str) -> CardSpec:
    """As a user types it. `H100-94GB` is refused rather than taken for the 80 GB card."""
    card = recognise(name) or recognise(f"RTX {name}")
    sizes = [int(size) for size in re.findall(r"(?<![a-z0-9])(\d{1,4}) ?gi?b?\b", name.lower())]
    if card and all(0.97 < size * 2**30 / card.memory_bytes < 1.08 for size in sizes):
        return card
    names = [card.name for card in CARDS]
    near = difflib.get_close_matches(name.upper(), names, n=1)
    raise UsageError(
        f"--gpus: unknown card {name!r:.40}{f'. Did you mean {near[0]}?' if near else ''}\n"
        f"  Known: {', '.join(names)}.\n  For another, give its memory (8x48GB) or a --host-file."
    )
