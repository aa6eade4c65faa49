"""A trace, checked and counted once, in a scratch file that the load processes stream.

So a bad line stops a run before it starts, a pipe can be a trace, and no tokenizer runs beside
the clock.
"""

import contextlib
import pickle
from collections.abc import Iterable, Iterator
from pathlib import Path

from pdserve.traces.request import TraceRequest


def write(path: Path, requests: Iterable[TraceRequest]) -> None:
    with path.open("wb") as file:
        conversation: list[TraceRequest] = []
        for request in requests:
            if conversation and not request.follows:
                pickle.dump(conversation, file)
                conversation = []
            conversation.append(request)
        pickle.dump(conversation, file)


def conversations(path: str) -> Iterator[list[TraceRequest]]:
    with Path(path).open("rb") as file, contextlib.suppress(EOFError):
        while True:
            yield pickle.load(file)
