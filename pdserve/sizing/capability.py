"""A card's CUDA compute capability, by its name: host files and imagined hosts have no more."""

import re

Capability = tuple[int, int]
BLACKWELL = (10, 0)

# The first match counts: "RTX 4000 Ada" and "Quadro RTX 4000" are not of the RTX 40 series.
_BY_NAME = {
    r"gb10": (12, 1),
    r"rtx pro \d+|rtx 50[5-9]0\w*": (12, 0),
    r"g?b300": (10, 3),
    r"g?b[12]00": (10, 0),
    r"g?h[128]00|h20": (9, 0),
    r"ada|l4|l[24]0s?|rtx 40[5-9]0\w*": (8, 9),
    r"a[18]00|a30": (8, 0),
    r"a2|a10g?|a16|a40|rtx a\d+|rtx 30[5-9]0": (8, 6),
    r"t4|quadro rtx|rtx 20[6-8]0": (7, 5),
    r"v100s?": (7, 0),
}


def of(name: str) -> Capability | None:
    words = " ".join(re.findall(r"[a-z0-9]+", name.lower()))
    matches = (value for names, value in _BY_NAME.items() if re.search(rf"\b({names})\b", words))
    return next(matches, None)
