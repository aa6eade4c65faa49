"""The streams of /v1/responses and /v1/messages, whose events have types and nest.

Neither API takes token ids or a reply's beginning. So a broken stream is replayed, unless it can
go on as a chat.
"""

from dataclasses import dataclass, field

import msgspec

from pdserve.gateway.dialects import failures, messages
from pdserve.gateway.dialects.calls import MESSAGES, Call, Json
from pdserve.gateway.dialects.choice import HELD_TOO_MUCH, KEEP_ALIVE, KEEP_ALIVE_EVERY
from pdserve.gateway.dialects.continuation import TOO_LONG
from pdserve.gateway.dialects.failures import Broken, Refusal, cannot_continue
from pdserve.gateway.dialects.leg import EventReader, Script, data_of, event_of
from pdserve.gateway.dialects.transcript import Overlap, Piece, Spool, Transcript

_LAST = ("response.completed", "response.incomplete", "message_stop")
_TOOL_CALLS = ("function_call", "custom_tool_call", "tool_use")


@dataclass
class Sent:
    """The outline has the text of each delta, and the type of each other event."""

    outline: Spool = field(default_factory=Spool)
    ids: list[str] = field(default_factory=list)
    transcript: Transcript = field(default_factory=Transcript)  # this and the next of messages
    block: int = 0
    events: int = 0
    created_at: int | None = None
    usage: Json = field(default_factory=dict)


class _TypedReader(EventReader):
    def __init__(self, call: Call, sent: Sent) -> None:
        super().__init__(call)
        self.continuable = False
        self._sent = sent
        self._replaying = bool(sent.events)
        self._overlap = Overlap(sent.outline.read().decode())
        self._ids: dict[str, str] = {}
        # Only text is sent at once. What stands between two texts waits for the second, so that
        # a tool call is whole, and so that what a worker sends as it fails is never seen.
        self._held = Spool()
        self._held_outline: list[str] = []
        self._calling = False

    def _event(self, event: bytes) -> bytes:
        data = data_of(event)
        if data in (b"", b"[DONE]"):
            return b""
        document = msgspec.json.decode(data)
        kind = document.get("type", "error")
        if kind in ("error", "response.failed"):
            return self.fail(failures.of_event(document.get("response", document)))
        if kind == "response.cancelled":
            return self.fail(Broken("the worker aborted the request"))
        part = document.get("item") or document.get("content_block") or {}
        self._calling |= part.get("type") in _TOOL_CALLS
        for holder in (document.get("response"), document.get("item")):
            self._meet(holder)
        holder, key = _text_in(document)
        outline = holder[key] if key else f"\0{kind}\0"
        if self._overlap:
            outline = self._overlap.past(outline)
            if not outline:
                return b"" if outline is not None else self.diverge()
            if key:
                holder[key] = outline
        if self._replaying:
            event = self._renamed(document)
        self._held.write(event)
        self._held_outline.append("" if self._calling else outline)
        ending = document.get("response") or document.get("message") or document
        self._sent.usage |= {k: v for k, v in (ending.get("usage") or {}).items() if v}
        self.complete = kind in _LAST
        if self._held.overflowed:
            return self.fail(Refusal(400, HELD_TOO_MUCH))
        if key in ("text", "thinking") and not self._calling:
            self._sent.transcript.add(Piece(key == "thinking", holder[key], None))
            self._sent.block = document["index"]
        if self.complete or (key and not self._calling):
            return self._release()
        return b"" if len(self._held_outline) % KEEP_ALIVE_EVERY else KEEP_ALIVE

    def _meet(self, holder: Json | None) -> None:
        """Pairs each new id with the one that came in its place before."""
        if holder and "id" in holder and holder["id"] not in self._ids:
            known, place = self._sent.ids, len(self._ids)
            self._ids[holder["id"]] = known[place] if place < len(known) else holder["id"]
            if not self._sent.events:
                self._sent.created_at = holder.get("created_at", self._sent.created_at)

    def _renamed(self, document: Json) -> bytes:
        if "sequence_number" in document:
            document["sequence_number"] = self._sent.events + len(self._held_outline)
        if "response" in document:
            document["response"]["created_at"] = self._sent.created_at
        event = event_of(document, document["type"])
        for new, old in self._ids.items():
            event = event.replace(msgspec.json.encode(new), msgspec.json.encode(old))
        return event

    def _release(self) -> bytes:
        sent, held = self._sent, self._held
        sent.outline.write("".join(self._held_outline).encode())
        sent.events += len(self._held_outline)
        self.progress += 1
        if len(self._ids) > len(sent.ids):
            sent.ids = list(self._ids.values())
        self._held, self._held_outline = Spool(), []
        return held.read()


def _text_in(document: Json) -> tuple[Json, str | None]:
    delta = document.get("delta")
    if isinstance(delta, dict):
        return delta, next((key for key in ("text", "thinking") if delta.get(key)), None)
    return document, "delta" if delta else None


def stream(call: Call, sent: Sent) -> Script[bytes]:
    while True:
        reader = _TypedReader(call, sent)
        yield reader
        if reader.complete:
            return b""
        if sent.outline.overflowed:
            raise cannot_continue(TOO_LONG)
        if (
            call.path == MESSAGES
            and call.body
            and sent.transcript
            and not sent.transcript.overflowed
        ):
            chat = yield from messages.as_chat(call.body, sent.transcript, sent.usage)
            if chat:
                last = yield from messages.resume(chat, sent.block)
                sent.usage["output_tokens"] = chat.usage["completion_tokens"]
                return last
        if reader.diverged:
            raise cannot_continue(
                f"{call.path} cannot start midway, and a second run did not give the same text"
            )
