"""A "model" whose every token depends on all before it, so that damaged KV shows in the text.

It writes words without end, unless a marker in the prompt asks for more. docs/library.md has them.
"""

import random
import re
import zlib
from collections.abc import Iterable

VOCABULARY = 32000

_PIECES = (
    *(b"<reason>", b"<tools>", b"<wide>", b"<ends>", b"<random>", b"<crash>", b"<crash-prefill>"),
    *(b"<eos>", b"<think>", b"</think>", b"<tool_call>", b"</tool_call>"),
    # A character of two tokens, of which the first can have a space too.
    *(b"\xe2", b" \xe2", b"\x82\xac"),
    # The model writes these as two tokens, and the tokenizer reads them as one.
    *("ü".encode(), "ß".encode(), "üß".encode()),
    b" ",
)
_IDS = range(VOCABULARY, VOCABULARY + len(_PIECES))
REASON, TOOLS, _WIDE, _ENDS, _RANDOM, CRASH, CRASH_PREFILL = _IDS[:7]
EOS, THINK, THOUGHT, CALL, CALLED = _IDS[7:12]
_LEAD, _SPACED_LEAD, _TAIL, _FIRST, _SECOND, _BOTH, _SPACE = _IDS[12:]

_SPELLED = {_PIECES[token - VOCABULARY].decode(): [token] for token in _IDS[:12]}
_SPELLED |= {" €": [_SPACED_LEAD, _TAIL], "€": [_LEAD, _TAIL]}
_SPELLED |= {"üß": [_BOTH], "ü": [_FIRST], "ß": [_SECOND]}
_SPELLINGS = re.compile(f"({'|'.join(_SPELLED)})")
_WORD = re.compile(r"sim\d{1,5}")

# Above the checksum's 32 bits, the KV cache has a bit for each of these tokens that is in force.
_CHECKSUM = 0xFFFFFFFF
_BIT = {token: 1 << 32 + token - VOCABULARY for token in _IDS}
_ENDED_BY = {
    THINK: _BIT[REASON],
    THOUGHT: _BIT[THINK] | _BIT[REASON],
    CALLED: _BIT[CALL] | _BIT[TOOLS],
    EOS: _BIT[CALLED],
    _TAIL: _BIT[_LEAD] | _BIT[_SPACED_LEAD],
    _SECOND: _BIT[_FIRST],
}
_FORCED = ((_LEAD, _TAIL), (_SPACED_LEAD, _TAIL), (_FIRST, _SECOND), (REASON, THINK), (CALLED, EOS))


def encode(text: str) -> list[int]:
    """One token a word."""
    if text == " ":
        return [_SPACE]
    return [
        token
        for part in _SPELLINGS.split(text)
        for token in _SPELLED.get(part) or map(_word, part.split())
    ]


def _word(word: str) -> int:
    return (int(word[3:]) if _WORD.fullmatch(word) else zlib.crc32(word.encode())) % VOCABULARY


def spell(token: int) -> bytes:
    return _PIECES[token - VOCABULARY] if token in _IDS else b" sim%d" % token


def decode(tokens: Iterable[int], skip_special: bool = False) -> str:
    shown = (token for token in tokens if not (skip_special and token == EOS))
    return b"".join(map(spell, shown)).decode(errors="replace")


def absorb(kv: int, tokens: Iterable[int]) -> int:
    """The KV cache is a checksum of the tokens so far."""
    checksum, state = kv & _CHECKSUM, kv & ~_CHECKSUM
    for token in tokens:
        checksum = zlib.crc32(b"%d," % token, checksum)
        if token in _BIT:
            state = state & ~_ENDED_BY.get(token, 0) | _BIT[token]
    return state | checksum


def greedy(kv: int) -> int:
    checksum = kv & _CHECKSUM
    if kv == checksum:
        return checksum % VOCABULARY
    for cause, effect in _FORCED:
        if kv & _BIT[cause]:
            return effect
    turn: int | None
    if kv & _BIT[THINK]:
        turn = THOUGHT
    elif kv & _BIT[TOOLS]:
        turn = CALLED if kv & _BIT[CALL] else CALL
    else:
        turn = EOS if kv & _BIT[_ENDS] else None
    dice = checksum // VOCABULARY % 12
    if turn and dice == 0:
        return turn
    if kv & _BIT[_WIDE] and dice > 8:
        return (_LEAD, _SPACED_LEAD, _FIRST)[dice - 9]
    return checksum % VOCABULARY


def choose(kv: int) -> int:
    return greedy(kv ^ random.getrandbits(32) if kv & _BIT[_RANDOM] else kv)


def logprob(kv: int, token: int) -> float:
    return -(kv % 97) / 1000 - (0 if token == greedy(kv) else 9)
