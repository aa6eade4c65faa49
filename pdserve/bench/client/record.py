"""What is kept of each request, packed."""

import struct
from enum import IntEnum


class Failure(IntEnum):
    """An HTTP error is recorded as its status."""

    CONNECT = 1
    TIMEOUT = 2
    CUT_SHORT = 3
    STREAM_ERROR = 4
    MALFORMED = 5
    EMPTY = 6


class Counted(IntEnum):
    """Who counted the output tokens."""

    SERVER = 0
    TOKENIZER = 1
    ESTIMATE = 2


FIELDS = {
    "number": "Q",
    "start_s": "d",  # when it was due, after the run began
    "late_ms": "f",  # how long after that this client took it up
    "ttft_ms": "d",
    "e2e_ms": "d",
    "input_tokens": "I",
    "output_tokens": "I",
    "cached_tokens": "I",
    "asked_input": "I",
    "asked_output": "I",
    "error": "H",  # 0 for none
    "counted": "B",
}
RECORD = struct.Struct("<" + "".join(FIELDS.values()))


def kind(error: int) -> str:
    return f"http_{error}" if error >= 100 else Failure(error).name.lower()
