"""A "model" whose every token depends on all before it, so that damaged KV shows in the text."""

import re
import zlib
from collections.abc import Iterable

VOCABULARY = 32000


def encode(text: str) -> list[int]:
    """One token a word."""
    return [
        int(word[3:])
        if re.fullmatch(r"sim\d{1,5}", word)
        else zlib.crc32(word.encode()) % VOCABULARY
        for word in text.split()
    ]


def decode(tokens: Iterable[int]) -> str:
    return "".join(f" sim{token}" for token in tokens)


def absorb(kv: int, tokens: Iterable[int]) -> int:
    """The KV cache is a checksum of the tokens so far."""
    for token in tokens:
        kv = zlib.crc32(b"%d," % token, kv)
    return kv


def greedy(kv: int) -> int:
    return kv % VOCABULARY


def logprob(kv: int, token: int) -> float:
    return -(kv % 97) / 1000 - (0 if token == greedy(kv) else 9)
