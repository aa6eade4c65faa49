"""Reads a streamed reply from the stamped pieces of its body. Pure: it has no clock."""

import json
from collections.abc import Callable, Iterable
from typing import Any

import orjson

from pdserve.bench.client.record import Counted, Failure

_MAX_EVENT = 16 << 20
_KEPT_OF_AN_ERROR = 4096
_FAILED = ("abort", "error")


class Reply:
    def __init__(self) -> None:
        self.status = 0
        self.stamps: list[float] = []  # of each chunk that holds output
        self.texts: list[str] = []
        self.error = 0
        self.message = ""
        self.usage: dict[str, Any] = {}
        self.reason: str | None = None
        self._finished_at = 0.0
        self._done = False
        self._now = 0.0
        self._rest = b""

    def fail(self, error: int, message: str) -> None:
        if not self.error:
            self.error, self.message = error, message

    def digest(self, log: Iterable[Any]) -> None:
        """`log` has the time of each read, followed by the pieces of the body that it brought."""
        if self.status != 200:
            body = self._rest + b"".join(item for item in log if type(item) is bytes)
            self._rest = body[:_KEPT_OF_AN_ERROR]
            return
        now, rest, take = self._now, self._rest, self._take
        for item in log:
            if type(item) is float:
                now = item
                continue
            if rest:
                item = rest + item
            if 13 in item:  # a byte is found much faster than a string
                item = item.replace(b"\r\n", b"\n")
            *events, rest = item.split(b"\n\n")
            for event in events:
                take(event, now)
        self._now, self._rest = now, rest
        if len(rest) > _MAX_EVENT:
            self._rest = b""
            self.fail(Failure.MALFORMED, f"an event is over {_MAX_EVENT >> 20} MB")

    def _take(self, event: bytes, now: float) -> None:
        try:
            chunk = orjson.loads(event[5:]) if event[:5] == b"data:" else None
            if chunk is None or "error" in chunk:
                raise ValueError
            self._chunk(chunk, now)
        except (ValueError, LookupError, TypeError, AttributeError):
            self._take_slowly(event, now)

    def _chunk(self, chunk: dict[str, Any], now: float) -> None:
        if choices := chunk["choices"]:
            choice = choices[0]
            if (delta := choice.get("delta")) is None:
                text = choice.get("text")
            elif not (text := delta.get("content")):
                text = delta.get("reasoning_content") or delta.get("reasoning")
                text = text or (" call" if delta.get("tool_calls") else None)
            if text:
                self.texts.append(text if type(text) is str else str(text))
                self.stamps.append(now)
            if reason := choice.get("finish_reason"):
                self.reason, self._finished_at = reason, now
        if type(usage := chunk.get("usage")) is dict:
            self.usage = usage

    def _take_slowly(self, event: bytes, now: float) -> None:
        """All that server-sent events allow: comments, names, and data on several lines."""
        lines = event.decode(errors="replace").lstrip("\ufeff").split("\n")
        parts = [(name, value.strip()) for name, _, value in (x.partition(":") for x in lines)]
        data = "\n".join(value for name, value in parts if name == "data")
        if ("event", "error") in parts:
            self.fail(Failure.STREAM_ERROR, explain(data))
        elif data == "[DONE]":
            self._done = True
        elif data:
            try:
                chunk = json.loads(data)
                if chunk.get("error") or chunk.get("object") == "error":
                    self.fail(Failure.STREAM_ERROR, explain(data))
                else:
                    self._chunk({"choices": None} | chunk, now)
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
                self.fail(Failure.MALFORMED, f"an event is not a chunk of a reply: {data[:200]}")

    def end(self, trouble: tuple[Failure, str] | None = None) -> None:
        """`trouble` is what ended it, if HTTP did not."""
        rest = self._rest
        if self.status not in (0, 200):
            return self.fail(self.status, explain(rest.decode(errors="replace")))
        if rest.strip() and (not trouble or rest.rstrip().endswith(b"[DONE]")):
            if rest.lstrip()[:1] in b"{<":
                said = explain(rest[:_KEPT_OF_AN_ERROR].decode(errors="replace"))
                return self.fail(Failure.MALFORMED, f"the reply is not a stream: {said}")
            self._take(rest, self._now)
        if self.reason in _FAILED:
            self.fail(Failure.STREAM_ERROR, f"the server ended it with the reason {self.reason}")
        elif trouble and not self._done:
            self.fail(*trouble)
        elif not (self._done or self.reason):
            self.fail(Failure.CUT_SHORT, "the stream ended with no finish reason and no [DONE]")
        elif not self.stamps and not (self.reason and self.reported("completion_tokens")):
            self.fail(Failure.EMPTY, "the reply had no tokens")
        return None

    def reported(self, *path: str) -> int:
        value: Any = self.usage
        for key in path:
            value = value.get(key) if type(value) is dict else None
        return value if type(value) is int and 0 < value < 1 << 32 else 0

    def tokens(self, asked: int, count: Callable[[str], int] | None) -> tuple[int, Counted]:
        """A chunk may hold several, so chunks are only the least that there can be."""
        if reported := self.reported("completion_tokens"):
            return reported, Counted.SERVER
        text, chunks = "".join(self.texts), len(self.texts)
        found = max(chunks, count(text) if count else len(text.split()))
        # "length" is also the reason when the context is full, so the text has to bear it out.
        if self.reason == "length" and chunks < found and 0.6 * asked <= found <= 1.3 * asked:
            found = max(chunks, asked)
        return found, Counted.TOKENIZER if count else Counted.ESTIMATE

    def span(self, tokens: int) -> tuple[float, float]:
        """When the first token came, and the last. Some tokens have no text."""
        if not self.stamps:
            return self._finished_at, self._finished_at
        unseen = tokens > len(self.stamps)
        return self.stamps[0], max(self.stamps[-1], self._finished_at if unseen else 0)


def explain(body: str) -> str:
    """The message of an OpenAI-style error, else the text as it is."""
    try:
        said = json.loads(body)
        said = said.get("error") or said
        return str(
            said.get("message") or said.get("detail") or body if isinstance(said, dict) else said
        )
    except (ValueError, AttributeError, RecursionError):
        return body
