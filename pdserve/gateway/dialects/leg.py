"""The calls that make one sequence of a reply.

A script is a generator of readers. It goes on when the reader's call is over, for whatever reason,
and looks at the reader to see how far it came.
"""

from collections.abc import Callable, Generator
from typing import Any, TypeVar

import msgspec

from pdserve.gateway.dialects import failures
from pdserve.gateway.dialects.calls import Call, Json, Via
from pdserve.gateway.dialects.failures import Broken, Refusal

BODY_LIMIT = 256 << 20
EVENT_LIMIT = 32 << 20
DONE = b"data: [DONE]\n\n"
# What a worker's JSON raises when it is not of the shape that SGLang gives.
MISSHAPEN = (ValueError, LookupError, TypeError, AttributeError)


class Reader:
    """Takes the response to one call."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self.complete = False
        self.interrupted = False
        self.failure: Broken | Refusal | None = None
        self.diverged = False  # it did not say again what the client already has
        self.optional = False  # the script has another way, should this call be refused
        self.continuable = True
        self.progress = 0

    def feed(self, data: bytes) -> bytes:
        raise NotImplementedError

    def end(self) -> None:
        """The response has ended in good order."""

    def fail(self, failure: Broken | Refusal) -> bytes:
        self.failure, self.interrupted = failure, True
        return b""

    def diverge(self) -> bytes:
        self.diverged = self.interrupted = True
        return b""

    @property
    def futile(self) -> bool:
        """Whether the same call would fare no better."""
        return self.diverged or isinstance(self.failure, Refusal)


_Result = TypeVar("_Result")
Script = Generator[Reader, None, _Result]


class BodyReader(Reader):
    """Of a response that is not streamed."""

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self.body = bytearray()

    def feed(self, data: bytes) -> bytes:
        self.body += data
        if len(self.body) > BODY_LIMIT:
            self.fail(Refusal(400, f"the reply is over {BODY_LIMIT >> 20} MB: ask for less"))
        return b""

    def end(self) -> None:
        try:
            aborted = _aborted(msgspec.json.decode(self.body))
        except MISSHAPEN:
            self.fail(Broken("the worker's reply is not whole"))
            return
        if aborted:
            self.fail(Broken("the worker aborted the request"))
        self.complete = not aborted


def _aborted(document: Any) -> bool:
    """An abort that has no status comes as a 200, with whatever text there was."""
    if isinstance(document, list):
        return any(map(_aborted, document))
    native = document.get("meta_info", {}).get("finish_reason") or {}
    reasons = [choice.get("finish_reason") for choice in document.get("choices", ())]
    return "abort" in (native.get("type"), *reasons) or document.get("status") == "cancelled"


class EventReader(Reader):
    """Of server-sent events."""

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self._partial = bytearray()

    def feed(self, data: bytes) -> bytes:
        searched = max(len(self._partial) - 1, 0)
        self._partial += data
        cut = self._partial.rfind(b"\n\n", searched)
        if cut < 0:
            if len(self._partial) > EVENT_LIMIT:
                self.fail(Refusal(400, f"an event is over {EVENT_LIMIT >> 20} MB: ask for less"))
            return b""
        events = bytes(self._partial[:cut]).split(b"\n\n")
        del self._partial[: cut + 2]
        out = []
        for event in events:
            if self.interrupted or self.complete:
                break
            try:
                out.append(self._event(event + b"\n\n"))
            except MISSHAPEN as error:
                self.fail(Broken(f"cannot read an event from the worker: {type(error).__name__}"))
        return b"".join(out)

    def _event(self, event: bytes) -> bytes:
        raise NotImplementedError


def data_of(event: bytes) -> bytes:
    """Empty for a comment."""
    return b"\n".join(line[5:].strip() for line in event.split(b"\n") if line.startswith(b"data:"))


def event_of(document: Json, name: str | None = None) -> bytes:
    event = b"data: %b\n\n" % msgspec.json.encode(document)
    return b"event: %b\n%b" % (name.encode(), event) if name else event


def fetch(call: Call, optional: bool = False) -> Script[bytes]:
    """Calls until there is an answer."""
    while True:
        reader = BodyReader(call)
        reader.optional = optional
        yield reader
        if reader.complete:
            return bytes(reader.body)
        if isinstance(reader.failure, Refusal):
            raise reader.failure


def ask(path: str, body: Json | None = None) -> Script[Any]:
    """A question for any worker's tokenizer."""
    return msgspec.json.decode((yield from fetch(Call(path, body, Via.ANY), optional=True)))


class _Filter(Reader):
    def __init__(self, inner: Reader, change: Callable[[bytes], bytes]) -> None:
        super().__init__(inner.call)
        self.optional, self.continuable = inner.optional, inner.continuable
        self._inner = inner
        self._change = change

    def feed(self, data: bytes) -> bytes:
        out = self._inner.feed(data)
        self._follow()
        return out and self._change(out)

    def end(self) -> None:
        self._inner.end()
        self._follow()

    def fail(self, failure: Broken | Refusal) -> bytes:
        self._inner.fail(failure)
        return super().fail(failure)

    def _follow(self) -> None:
        inner = self._inner
        self.complete, self.failure, self.diverged = inner.complete, inner.failure, inner.diverged
        self.interrupted, self.progress = inner.interrupted, inner.progress


def filtered(script: Script[bytes], change: Callable[[bytes], bytes]) -> Script[bytes]:
    """The same script, with what its readers would send put through `change`."""
    try:
        while True:
            yield _Filter(next(script), change)
    except StopIteration as stop:
        return bytes(stop.value)


class Leg:
    def __init__(self, script: Script[Any]) -> None:
        self.begun = False
        self.result: Any = None
        self._script: Script[Any] | None = script
        self._reader = Reader(Call("", None, Via.ANY))
        self._progress = 0

    def next_call(self) -> Call | None:
        """None once the leg is done. Whatever call was open is taken to be lost."""
        if self._script is None:
            return None
        try:
            reader = next(self._script)
        except StopIteration as stop:
            self.result, self._script = stop.value, None
            return None
        except MISSHAPEN as error:
            why = f"cannot read the worker's reply: {type(error).__name__}"
            raise Refusal(502, why) from error
        self._progress, self._reader = self.progress, reader
        return reader.call

    def feed(self, data: bytes) -> bytes:
        """Takes bytes of a 200 response, cut anywhere. Returns whole events for the client."""
        out = self._reader.feed(data)
        if out:
            self.begun = True
        return out

    @property
    def interrupted(self) -> bool:
        """Whether the rest of this response is of no use."""
        return self._reader.interrupted

    @property
    def continuable(self) -> bool:
        """Whether the call could be dropped now, with no risk of a `cannot_continue`."""
        return not self.begun or self._reader.continuable

    @property
    def progress(self) -> int:
        """How many events of output a break would not cost. It never falls."""
        return self._progress + self._reader.progress

    def rejected(self, status: int, body: bytes) -> None:
        self._reader.fail(failures.of_response(status, body))
        self.end()

    def end(self) -> None:
        reader = self._reader
        if not reader.interrupted:
            reader.end()
        if reader.complete or reader.diverged or (reader.optional and reader.futile):
            return
        raise reader.failure or Broken("the stream ended before its last event")
