"""Numbers with a unit, such as `32k` and `80GB`. What a unit means depends on who writes it."""

import re
from collections.abc import Mapping
from typing import NamedTuple


class Notation(NamedTuple):
    pattern: str  # its two groups are the number, and the unit if there is one
    units: Mapping[str, int]
    any_case: bool = True


# `32k` is 32,768, as contexts are spoken of.
TOKENS = Notation(
    r"([0-9]{1,12}|[0-9]{1,3}(?:[,_][0-9]{3})+) ?(?:([km])i?)?", {"k": 2**10, "m": 2**20}
)
# An "80GB" card has 80 GiB.
MEMORY = Notation(
    r"([0-9]{1,9}(?:\.[0-9]{1,9})?)\s*([mgt])(?:i?b|i)?", {"m": 2**20, "g": 2**30, "t": 2**40}
)
# SGLang reads `32k` as 32,000 and `32Ki` as 32,768.
SGLANG = Notation(
    r"([^,]+?)(k|M|Ki|Mi)?", {"k": 10**3, "M": 10**6, "Ki": 2**10, "Mi": 2**20}, any_case=False
)


def parse(text: str, notation: Notation) -> float | None:
    text = text.strip().lower() if notation.any_case else text.strip()
    if not (match := re.fullmatch(notation.pattern, text)):
        return None
    try:
        return float(match[1].replace(",", "")) * notation.units.get(match[2], 1)
    except ValueError:
        return None
