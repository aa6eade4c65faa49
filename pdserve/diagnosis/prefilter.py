"""Picks the few lines of a block that deserve a look, at the speed of `bytes.find`.

A log repeats a few sentences with other numbers. With the digits and hex digits taken out, a block
has a handful of distinct lines, and only those are searched for the catalogue's signs.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterator

from pdserve.diagnosis import catalogue, verdicts

NEW_LIFE = " pdserve starts "
_VARIABLE = b"0123456789abcdef"
_FEW = 200  # shapes, for which a search each is quicker than a look at every line
_REPEATS = 4  # of one shape in one block: a flood of an error says no more than its first lines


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


class Prefilter:
    def __init__(self, block: bytes) -> None:
        self._shapes = block.translate(None, _VARIABLE).split(b"\n")
        self._digest = b"\n%b\n" % b"\n".join(set(self._shapes))

    def may_hold(self, text: bytes) -> bool:
        return text.translate(None, _VARIABLE) in self._digest

    def suspects(self) -> list[int]:
        """Indices into the block's lines, in order."""
        wanted = self._wanted()
        if len(wanted) > _FEW or self.may_hold(NEW_LIFE.encode()):
            return [index for index, shape in enumerate(self._shapes) if shape in wanted]
        traceback = _shape(verdicts.TRACEBACK)
        return sorted(
            index
            for shape in wanted
            for index in itertools.islice(
                self._where(shape), None if traceback in shape else _REPEATS
            )
        )

    def _wanted(self) -> set[bytes]:
        digest, wanted = self._digest, set()
        for needle in _needles():
            end = 0
            while (at := digest.find(needle, end)) >= 0:
                end = digest.find(b"\n", at)
                wanted.add(digest[digest.rfind(b"\n", 0, at) + 1 : end])
        return wanted

    def _where(self, shape: bytes) -> Iterator[int]:
        index = -1
        with contextlib.suppress(ValueError):
            while True:
                yield (index := self._shapes.index(shape, index + 1))
