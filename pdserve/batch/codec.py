"""JSON for rows and results, within a limit on nesting. Whatever fails raises `ValueError`."""

from typing import Any

import msgspec

MAX_DEPTH = 254


def decode(data: bytes | str) -> Any:
    try:
        return msgspec.json.decode(data)
    except RecursionError:
        raise ValueError("nested too deeply") from None
    except msgspec.DecodeError as error:  # no `ValueError` in older releases
        raise ValueError(str(error).removeprefix("JSON is malformed: ")) from None


def encode(document: Any) -> bytes:
    """What it gives can be decoded again, however deep the stack is by then."""
    try:
        data = msgspec.json.encode(document)
    except RecursionError:
        raise ValueError("nested too deeply") from None
    if data.count(b"[") + data.count(b"{") > MAX_DEPTH and _depth(document) > MAX_DEPTH:
        raise ValueError("nested too deeply")
    return data


def _depth(document: Any) -> int:
    depth, level = 0, [document]
    while level := [each for each in level if isinstance(each, dict | list)]:
        depth += 1
        level = [x for each in level for x in (each.values() if isinstance(each, dict) else each)]
    return depth
