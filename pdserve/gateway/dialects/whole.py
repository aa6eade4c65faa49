"""Completions and chats that are not streamed, and the scores of a prompt."""

import msgspec

from pdserve.gateway.dialects import continuation
from pdserve.gateway.dialects.calls import Call, Json, Via
from pdserve.gateway.dialects.choice import Choice, joined_scores
from pdserve.gateway.dialects.failures import Refusal
from pdserve.gateway.dialects.leg import BodyReader, Script, data_of, fetch, filtered
from pdserve.gateway.dialects.requests import without
from pdserve.gateway.dialects.transcript import Spool


def score_prompt(choice: Choice) -> Script[None]:
    """A decode never sees the prompt's logits, so a prefill is asked for them by itself."""
    body = without(choice.body, "stream", "stream_options", "min_tokens", "rid") | {"max_tokens": 1}
    reply = msgspec.json.decode((yield from fetch(Call(choice.path, body, Via.PREFILL))))
    scores, count = reply["choices"][0]["logprobs"], reply["usage"]["prompt_tokens"]
    choice.prompt_scores = {key: values[:count] for key, values in scores.items()}


def whole(choice: Choice, single: bool) -> Script[bytes]:
    """A retry is streamed where it can be, so that the next break does not cost all its work."""
    call = Call(choice.path, choice.body, choice.via)
    first = BodyReader(call)
    yield first
    if first.complete:
        return _scored(choice, bytes(first.body))
    if single and _same_when_streamed(choice.body):
        try:
            return (yield from _gathered(choice))
        except Refusal as refusal:
            if refusal.code != "cannot_continue":
                raise
    again = Call(choice.path, without(choice.body, "rid"), choice.via)
    return _scored(choice, (yield from fetch(again)))


def _same_when_streamed(body: Json) -> bool:
    extras = any(value for key, value in body.items() if key.startswith("return_"))
    # A streamed chat leaves out the logprobs of tokens that have no text.
    lossy = "messages" in body and (body.get("logprobs") or body.get("tools"))
    return not (extras or lossy or continuation.obstacle(body))


def _scored(choice: Choice, body: bytes) -> bytes:
    if not choice.prompt_scores:
        return body
    reply = msgspec.json.decode(body)
    [item], made = reply["choices"], reply["usage"]["completion_tokens"]
    item["logprobs"] = joined_scores(choice.prompt_scores, item["logprobs"], made)
    return msgspec.json.encode(reply)


def _gathered(choice: Choice) -> Script[bytes]:
    events = Spool()

    def keep(out: bytes) -> bytes:
        events.write(out)
        return b""

    keep((yield from filtered(continuation.stream(choice), keep)))
    if events.overflowed:
        raise Refusal(502, continuation.TOO_LONG, "cannot_continue")
    chunks = map(msgspec.json.decode, filter(None, map(data_of, events.read().split(b"\n\n"))))
    items = [item for chunk in chunks for item in chunk["choices"]]
    made = _message(items) if choice.chat else _text(items)
    ending = {key: items[-1].get(key) for key in ("finish_reason", "matched_stop")}
    kind = "chat.completion" if choice.chat else "text_completion"
    reply = {"object": kind, "choices": [{"index": 0} | made | ending], "usage": choice.usage}
    return msgspec.json.encode(choice.identity | reply)


def _message(items: list[Json]) -> Json:
    content, reasoning = (
        "".join(item["delta"].get(key) or "" for item in items)
        for key in ("content", "reasoning_content")
    )
    message = {"role": "assistant", "content": content, "reasoning_content": reasoning or None}
    return {"message": message, "logprobs": None}


def _text(items: list[Json]) -> Json:
    scores: Json = {}
    for item in items:
        for key, values in (item.get("logprobs") or {}).items():
            scores.setdefault(key, []).extend(values)
    return {"text": "".join(item["text"] for item in items), "logprobs": scores or None}
