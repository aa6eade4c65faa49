"""The values of JSON Lines or of one JSON array, without holding the file in memory."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from pdserve.traces.request import BadRowError

MAX_ROW = 64 << 20
_BLOCK = 1 << 18
# Comments, code fences, and the byte-order marks that files joined by `cat` keep.
_BETWEEN = re.compile(r"(?:[\s,\ufeff]|(?:#|//|```).*\n|```$)*+")
_START = re.compile(_BETWEEN.pattern + r"""(?:(\[\s*)?\{\s*["'}]|\[\s*("|\]\s*$))""")


def is_json(head: str) -> bool:
    """A prompt may begin with a bracket too: `[INST] ...`. A torn first line is still JSON's."""
    rest = [line for line in head.split("\n")[1:6] if line.strip()]
    return bool(_START.match(head) or (rest and all(line.startswith('{"') for line in rest)))


def rows(head: str, file: TextIO) -> Iterator[tuple[int, Any]]:
    """Each with the line on which it begins."""
    decode = json.JSONDecoder().raw_decode
    text, at, line = head, 0, 1
    in_array = False
    while True:
        start = _BETWEEN.match(text, at).end()  # type: ignore[union-attr]  # it matches nothing too
        line, at = line + text.count("\n", at, start), start
        if at == len(text):
            text, at = file.read(_BLOCK), 0
            if not text:
                break
        elif text[at] == "[]"[in_array]:
            in_array, at = not in_array, at + 1
        else:
            try:
                value, end = decode(text, at)
            except json.JSONDecodeError as error:
                if len(text) - at > MAX_ROW:
                    raise BadRowError(line, f"a row is over {MAX_ROW >> 20} MB") from None
                # No token spans lines, so an error before the last line is not the block's end.
                whole = "\n" in text[error.pos :]
                if whole or not (more := file.read(max(_BLOCK, len(text) - at))):
                    where = line + text.count("\n", at, error.pos)
                    raise BadRowError(where, f"invalid JSON: {error.msg}") from None
                text, at = text[at:] + more, 0
            except (RecursionError, ValueError):
                raise BadRowError(line, "nested too deeply, or a number is too long") from None
            else:
                yield line, value
                line, at = line + text.count("\n", at, end), end
    if in_array:
        raise BadRowError(line, "the file ends before its closing ]", "Was it cut short?")
