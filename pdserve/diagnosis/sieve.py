"""Picks the few lines of a block that deserve a look, at the speed of `bytes.find`.

A log repeats a few sentences with other numbers. With the digits and hex digits taken out, a block
has a handful of distinct lines, and only those are searched for the catalogue's signs.
"""

import collections
import functools
from collections.abc import Iterator

from pdserve.diagnosis import catalogue, verdicts

NEW_LIFE = " pdserve starts "
_VARIABLE = b"0123456789abcdef"
_REPEATS = 8  # of one shape in one block: a flood of an error says no more than its first lines


def _shape(text: str) -> bytes:
    return text.encode().translate(None, _VARIABLE)


@functools.cache
def _needles() -> frozenset[bytes]:
    signs = (sign for fault in catalogue.faults().values() for sign in fault.signs)
    # JSON escapes these, so they may look different in Docker's own files.
    cut = str.maketrans('"<>', "***")
    pieces = (str(sign).translate(cut).split("*") for sign in signs)
    found = {max(map(_shape, each), key=len) for each in pieces}
    found |= set(map(_shape, (*verdicts.MARKS, NEW_LIFE)))
    return frozenset(n for n in found if not any(other in n for other in found - {n}))


def suspects(block: bytes) -> Iterator[int]:
    """Indices into the block's lines, in order."""
    shapes = block.translate(None, _VARIABLE).split(b"\n")
    digest = b"\n%b\n" % b"\n".join(set(shapes))
    wanted = set()
    for needle in _needles():
        end = 0
        while (at := digest.find(needle, end)) >= 0:
            end = digest.find(b"\n", at)
            wanted.add(digest[digest.rfind(b"\n", 0, at) + 1 : end])
    if not wanted:
        return
    seen: collections.Counter[bytes] = collections.Counter()
    traceback, new_life = _shape(verdicts.TRACEBACK), _shape(NEW_LIFE)
    for index, shape in enumerate(shapes):
        if shape in wanted:
            if new_life in shape:
                seen.clear()
            seen[shape] += 1
            if seen[shape] <= _REPEATS or traceback in shape:
                yield index
