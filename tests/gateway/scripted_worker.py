"""Drives a reply against the simulated engine's dialects with no socket, breaking calls on cue."""

import functools
import itertools
import json
from dataclasses import dataclass, field, replace

import msgspec

from pdserve.child.simulated import dialects as engine
from pdserve.child.simulated import settings, tokens
from pdserve.child.simulated.typed import ROUTES
from pdserve.gateway.dialects import Broken, Refusal, Reply, Via

PARSERS = ("--reasoning-parser=qwen3", "--tool-call-parser=qwen")
ROUTER_ERROR = b'data: {"error": {"message": "Decode stream error: reset"}}\n\ndata: [DONE]\n\n'


@functools.cache
def _settings(*flags):
    return settings.parse(["--model-path=m", "--served-model-name=tiny", "--port=1", *flags])


@dataclass
class Worker:
    flags: tuple = ()
    split: bool = False
    flushes: tuple = (True,)  # in turn, for each token: False joins it to the next event
    calls: list = field(default_factory=list)

    def answer(self, path, body, mode="null"):
        chosen = _settings(f"--disaggregation-mode={mode}", *self.flags)
        if path == "/model_info":
            return msgspec.json.encode({"reasoning_parser": chosen.reasoning_parser})
        if path.endswith("tokenize"):
            return msgspec.json.encode(getattr(engine, path.rpartition("/")[2])(body, chosen))
        talk, flushes = ROUTES[path](body, chosen), itertools.cycle(self.flushes)
        assert mode == "null" or talk.n == 1, "it would hang"
        out = talk.opening()
        for sequence in talk.sequences:
            kv = tokens.absorb(0, sequence.prompt)
            while not sequence.finish:
                token = tokens.choose(kv)
                if step := sequence.add(token, tokens.logprob(kv, token), next(flushes)):
                    out += talk.events(sequence, step)
                kv = tokens.absorb(kv, [token])
        return out + talk.closing() if body.get("stream") else msgspec.json.encode(talk.whole())

    def take(self, call):
        call = replace(call, body=json.loads(msgspec.json.encode(call.body)))
        self.calls.append(call)
        mode = "prefill" if call.via is Via.PREFILL else "decode"
        return self.answer(call.path, call.body, mode if self.split else "null")


def by_event(data):
    return data.replace(b"\n\n", b"\n\n\0").split(b"\0")


def relay(worker, path, body, breaks=(), cut=by_event):
    """What the client gets. A break is the share of a response that arrives, and what follows."""
    reply = Reply(path, body, split=worker.split, direct=not worker.split)
    out, breaks = b"", iter(breaks)
    try:
        for leg in reply.legs:
            while call := leg.next_call():
                assert len(worker.calls) < 500
                data = worker.take(call)
                share, how = next(breaks, (1, None))
                data = data[: int(len(data) * share)]
                if how == "error" and share < 1:
                    data = b"".join(by_event(data)[:-1]) + ROUTER_ERROR
                before = leg.progress
                for part in cut(data):
                    out += leg.feed(part)
                    if leg.interrupted:
                        break
                assert leg.progress >= before
                try:
                    if how != "lost":
                        leg.end()
                except Broken:
                    assert share < 1
    except Refusal as refusal:
        return out + (reply.error_event(refusal) if out else reply.error_body(refusal))
    return out + reply.finish()


def events(stream):
    lines = [line[6:] for line in stream.split(b"\n") if line.startswith(b"data: ")]
    assert b"[DONE]" not in lines[:-1]
    return [json.loads(line) for line in lines if line != b"[DONE]"]


def gathered(stream):
    """A streamed completion or chat as a client adds it up, however it was cut into events."""
    assert stream.endswith(b"data: [DONE]\n\n")
    choices, last = {}, {}
    for chunk in events(stream):
        assert not last, "an event came after the last"
        if not chunk.get("choices"):
            last = {"error": chunk["error"]} if "error" in chunk else {"usage": chunk["usage"]}
        for item in chunk.get("choices", ()):
            total = choices.setdefault(item["index"], {})
            assert "finish_reason" not in total
            delta = item.get("delta", {})
            parts = item | delta | (item["logprobs"] or {})
            parts["entries"] = (item["logprobs"] or {}).get("content")
            parts["content"] = delta.get("content")
            for call in parts.pop("tool_calls", None) or ():
                parts |= call["function"]
            for key, value in parts.items():
                if value and key not in ("index", "delta", "logprobs"):
                    total[key] = total[key] + value if key in total else value
    return {"choices": choices} | last
