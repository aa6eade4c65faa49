"""Reads a streamed reply from the stamped pieces of its body. Pure: it has no clock."""

import json
from collections.abc import Callable, Iterable
from typing import Annotated, Any

import msgspec

from pdserve.bench.client.record import Counted, Failure

_MAX_EVENT = 16 << 20
_KEPT_OF_AN_ERROR = 4096
_FAILED = ("abort", "error")
_Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 32)] | None


# Only these fields are decoded, which takes under half the time of building a chunk's dictionaries.
class _Delta(msgspec.Struct, gc=False):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Any = None


class _Choice(msgspec.Struct, gc=False):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: Any = None


class _Details(msgspec.Struct, gc=False):
    cached_tokens: _Count = None


class TokenUsage(msgspec.Struct, gc=False):
    prompt_tokens: _Count = None
    completion_tokens: _Count = None
    prompt_tokens_details: _Details | None = None


class _Chunk(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: TokenUsage | None = None
    error: Any = None


_decode = msgspec.json.Decoder(_Chunk).decode
_UNREADABLE = (msgspec.MsgspecError, ValueError, RecursionError)


class StreamedReply:
    status = error = 0
    message = ""
    usage = TokenUsage()
    reason: object = None
    _finished_at = _now = 0.0
    _done = False
    _rest = b""

    def __init__(self) -> None:
        self.stamps: list[float] = []  # of each chunk that holds output
        self.texts: list[str] = []

    def fail(self, error: int, message: str) -> None:
        if not self.error:
            self.error, self.message = error, message

    def digest(self, log: Iterable[Any]) -> None:
        """`log` has the time of each read, followed by the pieces of the body that it brought.

        This runs for every token, so it is written for speed.
        """
        if self.status != 200:
            body = self._rest + b"".join(item for item in log if type(item) is bytes)
            self._rest = body[:_KEPT_OF_AN_ERROR]
            return
        now, rest, stamps, texts = self._now, self._rest, self.stamps, self.texts
        for item in log:
            if type(item) is float:
                now = item
                continue
            if rest or 13 in item:  # a carriage return; a byte is found faster than a string
                item = (rest + item).replace(b"\r\n", b"\n")
            events = item.split(b"\n\n")
            rest = events.pop()
            for event in events:
                if event == b"data: [DONE]":
                    self._done = True
                    continue
                try:
                    chunk = _decode(event.removeprefix(b"data:"))
                    if chunk.error or (choices := chunk.choices) is None:
                        raise ValueError
                except _UNREADABLE:
                    chunk = self._read_slowly(event)
                    choices = chunk.choices
                if choices:
                    choice = choices[0]
                    text = choice.text
                    if (delta := choice.delta) is not None and not (text := delta.content):
                        text = delta.reasoning_content or delta.reasoning
                        text = text or (" call" if delta.tool_calls else None)
                    if text:
                        texts.append(text)
                        stamps.append(now)
                    if choice.finish_reason:
                        self.reason, self._finished_at = choice.finish_reason, now
                if chunk.usage is not None:
                    self.usage = chunk.usage
        self._now, self._rest = now, rest
        if len(rest) > _MAX_EVENT:
            self._rest = b""
            self.fail(Failure.MALFORMED, f"an event is over {_MAX_EVENT >> 20} MB")

    def _read_slowly(self, event: bytes) -> _Chunk:
        """Errors, and all that server-sent events allow: comments, names, data on several lines."""
        lines = event.decode(errors="replace").lstrip("\ufeff").split("\n")
        parts = [(name, value.strip()) for name, _, value in (x.partition(":") for x in lines)]
        data = "\n".join(value for name, value in parts if name == "data")
        if ("event", "error") in parts:
            self.fail(Failure.STREAM_ERROR, explain(data))
        elif data == "[DONE]":
            self._done = True
        elif data:
            try:
                fields = json.loads(data)
                chunk = msgspec.convert(fields, _Chunk, strict=False)
                if not chunk.error and fields.get("object") != "error":
                    return chunk
                self.fail(Failure.STREAM_ERROR, explain(data))
            except _UNREADABLE:
                self.fail(Failure.MALFORMED, f"an event is not a chunk of a reply: {data}")
        return _Chunk()

    def end(self, trouble: tuple[Failure, str] | None = None) -> None:
        """`trouble` is what ended it, if HTTP did not."""
        if self.status not in (0, 200):
            self.fail(self.status, explain(self._rest.decode(errors="replace")))
        elif (rest := self._rest.strip()) and (not trouble or rest.endswith(b"[DONE]")):
            if rest[:1] in b"{<":
                said = explain(rest[:_KEPT_OF_AN_ERROR].decode(errors="replace"))
                self.fail(Failure.MALFORMED, f"the reply is not a stream: {said}")
            self.digest([b"\n\n"])
        if self.reason in _FAILED:
            self.fail(Failure.STREAM_ERROR, f"the server ended it with the reason {self.reason}")
        elif not self._done and (trouble or not self.reason):
            self.fail(*trouble or (Failure.CUT_SHORT, "it had no finish reason and no [DONE]"))
        elif not self.stamps and not (self.reason and self.usage.completion_tokens):
            self.fail(Failure.EMPTY, "the reply had no tokens")

    def tokens(self, asked: int, count: Callable[[str], int] | None) -> tuple[int, Counted]:
        """A chunk may hold several, so chunks are only the least that there can be."""
        if reported := self.usage.completion_tokens:
            return reported, Counted.SERVER
        text, chunks = "".join(self.texts), len(self.texts)
        found = max(chunks, count(text) if count else len(text.split()))
        # "length" is also the reason when the context is full, so the text has to bear it out.
        if self.reason == "length" and chunks < found and 0.6 * asked <= found <= 1.3 * asked:
            found = max(chunks, asked)
        return found, Counted.TOKENIZER if count else Counted.ESTIMATE

    def span(self, tokens: int) -> tuple[float, float]:
        """When the first token came, and the last. Some tokens have no text."""
        if not (stamps := self.stamps):
            return self._finished_at, self._finished_at
        return stamps[0], max(stamps[-1], self._finished_at) if tokens > len(stamps) else stamps[-1]


def explain(body: str) -> str:
    """The message of an OpenAI-style error, else the text as it is."""
    try:
        said = json.loads(body)
        said = said.get("error") or said
        return said if isinstance(said, str) else str(said.get("message") or body)
    except (ValueError, AttributeError, RecursionError):
        return body
