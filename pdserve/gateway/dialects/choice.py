"""One choice of a streamed completion or chat, and the reader of each call that adds to it."""

import re
import sys
from dataclasses import dataclass, field

import msgspec

from pdserve.gateway.dialects import failures
from pdserve.gateway.dialects.calls import CHAT, Call, Json, Via
from pdserve.gateway.dialects.failures import Broken, Refusal
from pdserve.gateway.dialects.leg import EventReader, data_of, event_of
from pdserve.gateway.dialects.requests import ChoiceOptions
from pdserve.gateway.dialects.transcript import Overlap, Piece, Spool, Transcript, text_of

# Nearly every event is some text and nothing else, in one of these forms. Matching it costs a
# fraction of parsing and writing it. An event in any other form is parsed, to the same effect.
_TEXT = rb'("[^"\\\n]*+(?:\\.[^"\\\n]*+)*+")'
_OPEN = rb',"logprobs":null,"finish_reason":null,"matched_stop":null'
_USAGE = rb',"usage":\{"prompt_tokens":\d++,"total_tokens":\d++,"completion_tokens":(\d++)'
_CHAT_END = _OPEN + rb")\}\](?:" + _USAGE + rb'.*+|(?:,"usage":null)?\})\n\n'
_IDS_END = _OPEN + rb'),"token_ids":(\[[\d,]++\])\}\],"usage":null\}\n\n'
_FORMS = [
    re.compile(form)
    for form in (
        rb'("text":' + _TEXT + _IDS_END,
        rb'("delta":\{"reasoning_content":null,"content":' + _TEXT + rb"\}" + _CHAT_END,
        rb'("delta":\{"reasoning_content":' + _TEXT + rb"\}" + _CHAT_END,
        rb'("delta":\{"role":null,"content":%b,"reasoning_content":null,"tool_calls":null\}%b'
        % (_TEXT, _CHAT_END),
    )
]
_FIRST_CHOICE = b'"choices":[{"index":0,'
# While a tool call is held back, a comment now and then keeps idle time-outs away.
KEEP_ALIVE = b": a tool call is being written\n\n"
KEEP_ALIVE_EVERY = 64
HELD_TOO_MUCH = "the tool call is too long to hold back: ask for fewer tokens"


@dataclass(eq=False)
class Choice:
    path: str
    body: Json
    options: ChoiceOptions
    via: Via
    index: int = 0
    identity: Json = field(default_factory=dict)  # id, created and model, which all choices share
    reasoning_parser: str | None = None
    transcript: Transcript = field(default_factory=Transcript)
    opened: bool = False
    tokens_sent: int = 0  # before the open call
    prompt_scores: Json | None = None
    prompt_tokens: int | None = None
    reasoning_tokens: int = 0
    usage: Json = field(default_factory=dict)

    @property
    def chat(self) -> bool:
        return self.path == CHAT

    def call(self, body: Json, via: Via) -> Call:
        """Asks, beyond what the client did, for what a continuation will need."""
        continuous = self.chat or bool(self.options.stream_options.continuous_usage_stats)
        options = {"include_usage": True, "continuous_usage_stats": continuous}
        ids = {} if self.chat else {"return_token_ids": True}
        return Call(self.path, body | ids | {"stream": True, "stream_options": options}, via)


@dataclass(frozen=True)
class Resumption:
    """The point of a choice from which a call generates."""

    kept: list[Piece] = field(default_factory=list)
    tokens: int = 0
    reasoning_tokens: int = 0
    answering: bool = False  # the reasoning, if any, is over


class ChoiceReader(EventReader):
    def __init__(self, call: Call, choice: Choice, start: Resumption, sent: list[Piece]) -> None:
        super().__init__(call)
        self._choice = choice
        self._continued = start.tokens > 0
        self._start = Resumption([], start.tokens, start.reasoning_tokens, start.answering)
        self._tokens = start.tokens
        # It becomes the choice's once this call has caught up with the client.
        self._transcript = Transcript(start.kept)
        self._overlaps = [
            Overlap(text_of(sent, kind)[len(text_of(start.kept, kind)) :]) for kind in (False, True)
        ]
        choice.tokens_sent = max(choice.tokens_sent, (sent[-1].count or 0) if sent else 0)
        self._held = Spool()
        self._held_events = 0
        self._closing = self._finished = False
        self._form: re.Pattern[bytes] | None = None
        self._head = self._our_head = self._our_end = self._record = b""

    def feed(self, data: bytes) -> bytes:
        return (not self._partial and self._relay(data)) or super().feed(data)

    def _relay(self, event: bytes) -> bytes:
        """The short way, for an event of the same form as the last. Empty for any other."""
        form, head = self._form, self._head
        if not (form and event.startswith(head) and (match := form.fullmatch(event, len(head)))):
            return b""
        shown, text, tokens = match.groups()
        self.progress += 1
        if not tokens:
            self._transcript.write(self._record % (text, b"null"))
        elif self._record:
            count = b"%d" % (self._start.tokens + int(tokens))
            self._transcript.write(self._record % (text, count))
        else:
            self._tokens += tokens.count(b",") + 1
            self._transcript.write(b"[false,%b,%d,%b]," % (text, self._tokens, tokens))
        return b"".join((self._our_head, shown, self._our_end))

    def _learn_form(self, event: bytes, out: bytes, reasoning: bool) -> None:
        options = self._choice.options
        if options.stream_options.continuous_usage_stats or options.return_token_ids:
            return
        if not options.separate_reasoning:
            return  # only each event's usage tells where the reasoning ends
        head = event[: event.find(_FIRST_CHOICE) + len(_FIRST_CHOICE)]
        for form in _FORMS:
            if (match := form.fullmatch(event, len(head))) and match[1] in out:
                self._form, self._head = form, head
                self._our_head, _, self._our_end = out.partition(match[1])
                if self._choice.chat:
                    self._record = b"[true,%b,%b,null]," if reasoning else b"[false,%b,%b,null],"

    def _event(self, event: bytes) -> bytes:
        if out := self._relay(event):
            return out
        self._form = None
        data = data_of(event)
        if not data:
            return b""
        if data == b"[DONE]":
            self.complete = self._finished
            return self._release() if self._finished else b""
        chunk = msgspec.json.decode(data)
        if "choices" not in chunk:
            return self.fail(failures.of_event(chunk))
        if not self._choice.identity:
            self._choice.identity.update({key: chunk[key] for key in ("id", "created", "model")})
        chunk |= self._choice.identity
        if chunk.get("usage"):
            self._correct(chunk["usage"])
        if chunk["choices"]:
            return self._take(event, chunk)
        if chunk.get("usage"):
            self._choice.usage = chunk["usage"]
            return b""
        return self._hold(event[: event.find(b"data:")] + event_of(chunk))

    def _correct(self, usage: Json) -> None:
        """To the worker, what was generated before this call is part of the prompt."""
        choice, start = self._choice, self._start
        if not self._continued:
            choice.prompt_tokens = usage["prompt_tokens"]
        else:
            thought = 0 if start.answering else usage.get("reasoning_tokens") or 0
            made = start.tokens + usage["completion_tokens"]
            details = usage.get("prompt_tokens_details")
            usage |= usage_of(choice.prompt_tokens or 0, made, start.reasoning_tokens + thought)
            usage["prompt_tokens_details"] = details
            if details and details.get("cached_tokens"):
                details["cached_tokens"] = min(details["cached_tokens"], usage["prompt_tokens"])
        if not self._closing:
            choice.reasoning_tokens = usage.get("reasoning_tokens") or 0

    def _take(self, event: bytes, chunk: Json) -> bytes:
        choice, item = self._choice, chunk["choices"][0]
        if item.get("finish_reason") == "abort":
            return self.fail(Broken("the worker aborted the request"))
        item["index"] = choice.index
        delta = item["delta"] if choice.chat else item
        reasoning = bool(delta.get("reasoning_content"))
        key = "reasoning_content" if reasoning else "content" if choice.chat else "text"
        piece = Piece(reasoning, delta.get(key) or "", None, item.get("token_ids"))
        if piece.ids is not None:
            piece.count = self._tokens = self._tokens + len(piece.ids)
        elif chunk.get("usage"):
            piece.count = chunk["usage"]["completion_tokens"]

        behind = any(self._overlaps)
        if behind and piece.text:
            delta[key] = self._overlaps[reasoning].past(piece.text)
            if delta[key] is None or (delta[key] and any(self._overlaps)):
                return self.diverge()
        self._finished |= bool(item.get("finish_reason"))
        self._closing |= self._finished or bool(delta.get("tool_calls"))
        if self._closing and any(self._overlaps):
            return self.diverge()
        uncounted = 0 if behind else sys.maxsize
        new = uncounted if piece.count is None else max(piece.count - choice.tokens_sent, 0)
        self._trim(chunk, item, new)
        if choice.chat and delta.get("role") and choice.opened:
            del delta["role"]
            if not (piece.text or self._closing):
                return b""

        # A chat's logprobs can run ahead of its text, while a parser makes up its mind.
        if self._closing or (choice.chat and not piece.text and not delta.get("role")):
            return b"" if any(self._overlaps) else self._hold(event_of(chunk))
        if piece.text or piece.ids:
            self._transcript.add(piece)
        if any(self._overlaps):
            return b""
        choice.transcript, choice.opened = self._transcript, True
        self.progress += bool(delta.get(key))
        out = event_of(chunk)
        if piece.text and not behind and new:
            self._learn_form(event, out, reasoning)
        if behind and not (delta[key] or item.get("logprobs") or item.get("token_ids")):
            out = b""
        return self._release() + out

    def _trim(self, chunk: Json, item: Json, new: int) -> None:
        """Takes out what the client did not ask for, and all but the last `new` tokens."""
        choice = self._choice
        if not choice.options.stream_options.continuous_usage_stats:
            if choice.chat:
                chunk.pop("usage", None)
            else:
                chunk["usage"] = None
        ids, prompt = item.pop("token_ids", None), item.pop("prompt_token_ids", None)
        if prompt and not self._continued:
            choice.prompt_tokens = len(prompt)
        if ids is not None:
            ids = ids[len(ids) - min(new, len(ids)) :]
            if choice.options.return_token_ids:
                item["token_ids"] = ids
                if prompt and not choice.opened:
                    item["prompt_token_ids"] = prompt
        if not (scores := item.get("logprobs")):
            return
        if choice.chat:
            item["logprobs"] = scores | {"content": scores["content"][-new:]} if new else None
        elif ids is not None and (choice.opened or choice.prompt_scores):
            before = None if choice.opened else choice.prompt_scores
            item["logprobs"] = joined_scores(before, scores, len(ids))

    def _hold(self, out: bytes) -> bytes:
        """Until the stream has ended, a tool call or a last event can still be taken back."""
        self._held.write(out)
        self._held_events += 1
        if self._held.overflowed:
            return self.fail(Refusal(400, HELD_TOO_MUCH))
        return b"" if self._held_events % KEEP_ALIVE_EVERY else KEEP_ALIVE

    def _release(self) -> bytes:
        if not self._held:
            return b""
        held, self._held = self._held, Spool()
        return held.read()


def usage_of(prompt: int, completion: int, reasoning: int) -> Json:
    return {
        "prompt_tokens": prompt,
        "total_tokens": prompt + completion,
        "completion_tokens": completion,
        "prompt_tokens_details": None,
        "reasoning_tokens": reasoning,
        "completion_tokens_details": {"reasoning_tokens": reasoning} if reasoning else None,
    }


def joined_scores(before: Json | None, scores: Json, last: int) -> Json | None:
    """A completion's logprobs: `before`, then those of the `last` tokens in `scores`."""
    if not (before or last):
        return None
    return {
        key: (before[key] if before else []) + (values[-last:] if last else [])
        for key, values in scores.items()
    }
