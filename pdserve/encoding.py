"""Bytes as text, for every file that a user gives: UTF-8, UTF-16 or UTF-32, marked or not."""

import json
from collections import Counter

_MARKED = ("utf-8-sig", "utf-16", "utf-32")
_SAMPLE = 512


def detect(head: bytes) -> str:
    """A codec for text that begins with these bytes, of which four count. It drops the mark."""
    return json.detect_encoding(head)


def decode(data: bytes) -> str:
    """Raises `UnicodeDecodeError`."""
    return data.decode(detect(data))


def detect_in_log(head: bytes) -> str:
    """A log's first bytes prove little: truncation leaves zeros there, and Docker its frames."""
    if (marked := detect(head)) in _MARKED:
        return marked
    votes = Counter(detect(head[at : at + 4]) for at in range(0, min(len(head), _SAMPLE), 4))
    wide = (name for name in ("utf-16-le", "utf-16-be") if 2 * votes[name] > votes.total())
    return next(wide, "utf-8")
