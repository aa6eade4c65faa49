"""Divides a request into legs that any layout can serve, and joins what they bring back."""

import re
from typing import Any

import msgspec

from pdserve.gateway.dialects import continuation, native, typed, whole
from pdserve.gateway.dialects.calls import (
    CHAT,
    COMPLETIONS,
    GENERATE,
    MESSAGES,
    RESPONSES,
    Call,
    Json,
    Via,
)
from pdserve.gateway.dialects.choice import Choice
from pdserve.gateway.dialects.failures import TYPES, Refusal
from pdserve.gateway.dialects.leg import DONE, Leg, Script, event_of, fetch
from pdserve.gateway.dialects.requests import ChoiceOptions, Streaming, cleaned, read

MAX_CHOICES = 1024
_TOKENIZER = (
    "/v1/tokenize",
    "/tokenize",
    "/v1/detokenize",
    "/detokenize",
    f"{MESSAGES}/count_tokens",
)
# These carry no bootstrap room, so neither half of a pair would take them.
_UNDIVIDED = ("/v1/embeddings", "/v1/classify", "/v1/rerank", "/v1/score", "/v1/decisions")
ROUTES = frozenset({COMPLETIONS, CHAT, GENERATE, RESPONSES, MESSAGES, *_TOKENIZER, *_UNDIVIDED})

_DROPPED_BY_A_ROUTER = ("input_ids", "rid", "priority", "cache_salt", "extra_key")
_ONE_FOR_EACH_PROMPT = ("rid", "lora_path", "cache_salt", "extra_key")
_COUNTS = [
    re.compile(rb'"(?:%b)_tokens": ?(\d+)' % names)
    for names in (b"prompt|input", b"completion|output")
]


class Reply:
    def __init__(
        self,
        path: str,
        body: Json,
        *,
        split: bool,
        direct: bool,
        reasoning_parser: str | None = None,
    ) -> None:
        """`split` and `direct` say which kinds of worker the model has.

        With the workers' `reasoning_parser`, a leg knows before any break whether it could go on.
        """
        self._reasoning_parser = reasoning_parser
        self.usage = (0, 0)
        self._path = path
        self._choices: list[Choice] = []
        self._sent = typed.Sent()
        body = cleaned(body)
        generates = path not in (*_TOKENIZER, *_UNDIVIDED)
        self.streamed = generates and read(body, Streaming).stream
        why = _beyond_a_split(path, body) if split else None
        if why and not direct:
            raise Refusal(
                400,
                f"{why}, and this model has only prefill and decode workers. "
                "Give it a `direct` worker, and such requests will go there.",
                "needs_direct_worker",
            )
        if path in (COMPLETIONS, CHAT):
            scripts = self._divide(body, split and not why, Via.DIRECT if why else None)
        elif path == GENERATE:
            serve = native.stream if self.streamed else native.whole
            scripts = [serve(body, split and not why, Via.DIRECT if why else None)]
        else:
            via = Via.DIRECT if why else Via.PAIR if generates else Via.ROUTER
            call = Call(path, body, Via.ANY if path in _TOKENIZER else via)
            scripts = [typed.stream(call, self._sent) if self.streamed else fetch(call)]
        self.legs = [Leg(script) for script in scripts]

    def _divide(self, body: Json, split: bool, via: Via | None) -> list[Script[bytes]]:
        """One request for each choice: on a split, the samples of one would share a room and hang.

        It also lets each choice of a stream break, and go on, by itself.
        """
        options = read(body, ChoiceOptions)
        prompt = body.get("prompt") if self._path == COMPLETIONS else None
        listed = isinstance(prompt, list) and any(isinstance(p, str | list) for p in prompt[:1])
        prompts: Any = prompt if listed else [prompt]
        scored = split and prompt is not None and options.echo and bool(options.logprobs)
        if via is None:
            awkward = isinstance(prompts[0], list) or any(map(body.get, _DROPPED_BY_A_ROUTER))
            via = Via.PAIR if awkward or scored else Via.ROUTER
        count, bodies = len(prompts) * options.n, [body]
        divided = count > 1 and (self.streamed or scored or (split and options.n > 1))
        if divided and count > MAX_CHOICES:
            raise Refusal(400, f"{count} choices are asked for, and the limit is {MAX_CHOICES}")
        if divided:
            bodies = [_part(body, index, options.n, listed) for index in range(count)]
        elif listed and count == 1:
            bodies = [_part(body, 0, 1, listed)]
        identity: Json = {}
        self._choices = [
            Choice(self._path, each, options, via, index, identity, self._reasoning_parser)
            for index, each in enumerate(bodies)
        ]
        return [self._serve(choice, scored, divided or count == 1) for choice in self._choices]

    def _serve(self, choice: Choice, scored: bool, single: bool) -> Script[bytes]:
        if scored:
            yield from whole.score_prompt(choice)
        if self.streamed:
            return (yield from continuation.stream(choice))
        return (yield from whole.whole(choice, single))

    def finish(self) -> bytes:
        """Once every leg is done: the end of the stream, or the whole body."""
        results: list[bytes] = [leg.result for leg in self.legs]
        if not self.streamed:
            body = results[0] if len(results) == 1 else self._joined(results)
            self._count(body[-2000:])
            return body
        if not self._choices:
            self._count(msgspec.json.encode(self._sent.usage))
            return results[0] if self._path == MESSAGES else DONE
        first = self._choices[0]
        usage = _total([choice.usage for choice in self._choices], first.options.n)
        self._count(msgspec.json.encode(usage))
        if first.options.stream_options.include_usage:
            kind = "chat.completion.chunk" if first.chat else "text_completion"
            results.append(
                event_of(first.identity | {"object": kind, "choices": [], "usage": usage})
            )
        return b"".join([*results, DONE])

    def _joined(self, results: list[bytes]) -> bytes:
        replies = [msgspec.json.decode(result) for result in results]
        choices = [reply["choices"][0] | {"index": index} for index, reply in enumerate(replies)]
        usage = _total([reply["usage"] for reply in replies], self._choices[0].options.n)
        return msgspec.json.encode(replies[0] | {"choices": choices, "usage": usage})

    def _count(self, tail: bytes) -> None:
        prompt, made = (int(m[1]) if (m := each.search(tail)) else 0 for each in _COUNTS)
        self.usage = (prompt, made)

    def error_body(self, refusal: Refusal) -> bytes:
        return msgspec.json.encode(self._error(refusal))

    def error_event(self, refusal: Refusal) -> bytes:
        error = self._error(refusal)
        if self._path == MESSAGES:
            return event_of(error, "error")
        if self._path == RESPONSES:  # the API has these fields at the top, and clients look inside
            flat = error["error"] | {"type": "error", "sequence_number": self._sent.events}
            return event_of(flat | error, "error") + DONE
        return event_of(error) + DONE

    def _error(self, refusal: Refusal) -> Json:
        if not self._path.startswith(MESSAGES):
            return refusal.document()
        kind = TYPES.get(refusal.status, TYPES[400] if refusal.status < 500 else "api_error")
        return {"type": "error", "error": {"type": kind, "message": refusal.message}}


def _beyond_a_split(path: str, body: Json) -> str | None:
    if path in _UNDIVIDED:
        return f"{path} needs an undivided worker"
    if path == GENERATE and any(s.n > 1 or (s.beam_width or 1) > 1 for s in native.samplings(body)):
        return "`n` or `beam_width` above 1 on /generate needs an undivided worker"
    kept = ("session_params", "previous_response_id", "background")
    key = next((key for key in kept if body.get(key)), None)
    return key and f"`{key}` needs a worker that keeps state between requests"


def _part(body: Json, index: int, n: int, listed: bool) -> Json:
    part = body | {"n": 1}
    if listed:
        for key in ("prompt", *_ONE_FOR_EACH_PROMPT):
            if isinstance(body.get(key), list) and len(body[key]) == len(body["prompt"]):
                part[key] = body[key][index // n]
    if index:
        part.pop("rid", None)
    return part


def _total(usages: list[Json], n: int) -> Json:
    """A prompt counts once, however many samples it has."""
    total: Json = {}
    for index, usage in enumerate(usages):
        for key, value in usage.items():
            if not (index % n and key.startswith("prompt_")):
                total[key] = _sum(total.get(key), value)
    total["total_tokens"] = total.get("prompt_tokens", 0) + total.get("completion_tokens", 0)
    return total


def _sum(first: Any, second: Any) -> Any:
    if first is None or second is None:
        return second if first is None else first
    if isinstance(first, dict):
        return {key: _sum(first.get(key), second.get(key)) for key in first | second}
    return first + second
