"""What a client has been sent, in a few bytes for each token."""

import zlib
from collections.abc import Iterable

import msgspec

_BLOCK = 4096
SPOOL_LIMIT = 4 << 20


class Spool:
    """Bytes that are written often and seldom read, compressed a block at a time."""

    __slots__ = ("_blocks", "_size", "_tail", "overflowed")

    def __init__(self) -> None:
        self.overflowed = False
        self._blocks: list[bytes] = []
        self._size = 0
        self._tail = bytearray()

    def __bool__(self) -> bool:
        return bool(self._tail or self._blocks)

    def write(self, data: bytes) -> None:
        self._tail += data
        if len(self._tail) > _BLOCK:
            self._blocks.append(zlib.compress(self._tail, 1))
            self._size += len(self._blocks[-1])
            self._tail = bytearray()
            if self._size > SPOOL_LIMIT:
                self.overflowed = True
                self._blocks.clear()

    def read(self) -> bytes:
        return b"".join([*map(zlib.decompress, self._blocks), self._tail])


class Piece(msgspec.Struct, array_like=True):
    """The text of one event. Its ends are the ends of tokens."""

    reasoning: bool
    text: str
    count: int | None  # of the reply's tokens up to here
    ids: list[int] | None = None


class Transcript(Spool):
    """Pieces as JSON, each followed by a comma: an event's own bytes can be written here."""

    __slots__ = ()

    def __init__(self, pieces: Iterable[Piece] = ()) -> None:
        super().__init__()
        for piece in pieces:
            self.add(piece)

    def add(self, piece: Piece) -> None:
        self.write(msgspec.json.encode(piece) + b",")

    def pieces(self) -> list[Piece]:
        return msgspec.json.decode(b"[%b]" % self.read()[:-1], type=list[Piece])


def text_of(pieces: Iterable[Piece], reasoning: bool = False) -> str:
    return "".join(piece.text for piece in pieces if piece.reasoning == reasoning)


class Overlap:
    """Text that the client has, and that a new call must say again before anything else."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._said = 0

    def __bool__(self) -> bool:
        return self._said < len(self._text)

    def past(self, text: str) -> str | None:
        """The part of the call's next text that is new, or None if it says something else."""
        again = self._text[self._said : self._said + len(text)]
        if not text.startswith(again):
            return None
        self._said += len(again)
        return text[len(again) :]
