"""Text of an exact length, at the cost of a copy."""

import hashlib
import itertools
import random
from collections.abc import Sequence

from pdserve.bench.workload.spec import Turn
from pdserve.traces.request import Message

_CORPUS = 1 << 14
_LEAD = 6  # words, of some 9 bits each


class Prompts:
    """A piece of text is a few words that its name and the salt choose, then a run of a corpus.

    Prefix caches match from the start, so those few words decide what is shared. With a fresh
    salt, a run finds nothing that an earlier one left.
    """

    def __init__(self, words: Sequence[str], *, seed: int, salt: str, overhead: int = 0) -> None:
        """`overhead` is the tokens that the server adds: a start token or a chat template."""
        self._words, self._salt, self._overhead = words, salt, overhead
        corpus = [f"{word} " for word in random.Random(seed).choices(words, k=_CORPUS)]
        self._corpus = "".join(corpus * 2)
        self._starts = [0, *itertools.accumulate(map(len, corpus * 2))]

    def messages(self, turn: Turn, lap: int, *, opening: bool) -> tuple[Message, ...]:
        """What the turn adds to its conversation."""
        if turn.messages:
            first, *rest = turn.messages
            lead = self._piece(f"trace {lap}", 4) if opening else ""
            return (first._replace(content=lead + first.content), *rest)
        left = max(1, sum(tokens for _, tokens in turn.pieces) - self._overhead * opening)
        parts = []
        for name, tokens in turn.pieces:
            parts.append(self._piece(f"{name} {lap}", min(tokens, left)))
            left = max(0, left - tokens)
        return (Message("user", "".join(parts)[:-1]),)

    def _piece(self, name: str, tokens: int) -> str:
        digest = hashlib.blake2b(f"{self._salt} {name}".encode(), digest_size=16).digest()
        code, start = divmod(int.from_bytes(digest), _CORPUS)
        lead = ""
        for _ in range(min(tokens, _LEAD)):
            code, word = divmod(code, len(self._words))
            lead += f"{self._words[word]} "
        laps, rest = divmod(max(0, tokens - _LEAD), _CORPUS)
        return lead + self._run(start, _CORPUS if laps else 0) * laps + self._run(start, rest)

    def _run(self, start: int, words: int) -> str:
        return self._corpus[self._starts[start] : self._starts[start + words]]
