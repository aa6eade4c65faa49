"""Text of an exact length, at the cost of a copy."""

import hashlib
import itertools
import random
import struct
from collections.abc import Sequence

from pdserve.bench.workload.spec import Turn
from pdserve.traces.request import Message

_CORPUS = 1 << 14
_LEAD = 2  # words
_PLACES = struct.Struct("<HHH")


class Prompts:
    """A piece of text is three runs of a corpus, two short, that its name and the salt pick.

    Prefix caches match from the start, so those picks decide what is shared. With a fresh salt, a
    run finds nothing that an earlier one left.
    """

    def __init__(self, words: Sequence[str], *, seed: int, salt: str, overhead: int = 0) -> None:
        """`overhead` is the tokens that the server adds: a start token or a chat template."""
        self._salt, self._overhead = salt, overhead
        corpus = [f"{word} " for word in random.Random(seed).choices(words, k=_CORPUS)]
        self._corpus = "".join(corpus * 2)
        self._starts = [0, *itertools.accumulate(map(len, corpus * 2))]

    def messages(self, turn: Turn, lap: int, *, opening: bool) -> list[Message]:
        """What the turn adds to its conversation."""
        if turn.messages:
            first, *rest = turn.messages
            lead = self._piece("trace", lap, 2 * _LEAD) if opening else ""
            return [first._replace(content=lead + first.content), *rest]
        left = max(1, turn.input_len - self._overhead) if opening else turn.input_len
        text = ""
        for name, tokens in turn.pieces:
            if left > 0:
                text += self._piece(name, lap, min(tokens, left))
            left -= tokens
        return [Message("user", text[:-1])]

    def _piece(self, name: str, lap: int, tokens: int) -> str:
        corpus, starts = self._corpus, self._starts
        seed = f"{self._salt} {name} {lap}".encode(errors="replace")
        a, b, c = _PLACES.unpack(hashlib.blake2b(seed, digest_size=_PLACES.size).digest())
        a, b, c = a % _CORPUS, b % _CORPUS, c % _CORPUS
        lead = corpus[starts[a] : starts[a + _LEAD]] + corpus[starts[b] : starts[b + _LEAD]]
        laps, rest = divmod(tokens - 2 * _LEAD, _CORPUS)
        if laps < 0:
            return " ".join(lead.split()[:tokens]) + " "
        if laps:
            lead += corpus[starts[c] : starts[c + _CORPUS]] * laps
        return lead + corpus[starts[c] : starts[c + rest]]
