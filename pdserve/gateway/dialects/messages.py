"""Continues a stream of /v1/messages as the chat that SGLang turns it into.

The chat is used only if its prompt has as many tokens as the worker said the original had.
"""

import json
from collections.abc import Iterator
from typing import Any

import msgspec

from pdserve.gateway.dialects import continuation, tokens
from pdserve.gateway.dialects.calls import CHAT, Json, Via
from pdserve.gateway.dialects.choice import KEEP_ALIVE, Choice
from pdserve.gateway.dialects.failures import Refusal
from pdserve.gateway.dialects.leg import MISSHAPEN, Script, data_of, event_of, filtered
from pdserve.gateway.dialects.requests import ChoiceOptions, read
from pdserve.gateway.dialects.transcript import Transcript

_STOP_REASONS = {"length": "max_tokens", "tool_calls": "tool_use"}
_TOOL_CHOICES = {"auto": "auto", "none": "none", "any": "required"}


def _texts(content: Any) -> list[str]:
    """Raises KeyError for a block that is not text, such as an image."""
    return [content] if isinstance(content, str) else [block["text"] for block in content]


def _content(texts: list[str]) -> Any:
    return texts[0] if len(texts) == 1 else [{"type": "text", "text": text} for text in texts] or ""


def _turns(message: Json, own_field: bool) -> Iterator[Json]:
    """Earlier reasoning has a field of its own in some templates, and is text in the others."""
    role, content = message["role"], message["content"]
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
    turn: Json = {"role": role}
    texts: list[str] = []
    if thought := "\n".join(filter(None, (block.get("thinking") for block in blocks))):
        if own_field:
            turn["reasoning_content"] = thought
        else:
            texts.append(f"<think>{thought}\n</think>")
    for block in blocks:
        if block["type"] == "tool_use":
            function = {"name": block["name"], "arguments": json.dumps(block.get("input") or {})}
            call = {"id": block["id"], "type": "function", "function": function}
            turn.setdefault("tool_calls", []).append(call)
        elif block["type"] == "tool_result":
            if texts:
                yield turn | {"content": _content(texts)}
            result, texts = _content(_texts(block.get("content") or "")), []
            yield {"role": "tool", "tool_call_id": block["tool_use_id"], "content": result}
        elif block["type"] != "thinking":
            texts.append(block["text"])
    if texts or role == "assistant":
        yield turn | {"content": _content(texts)}


def _chat(body: Json, own_field: bool) -> Json:
    system = "\n".join(filter(None, _texts(body.get("system", ""))))
    messages = [{"role": "system", "content": system}] if system.strip() else []
    messages += [turn for message in body["messages"] for turn in _turns(message, own_field)]
    same = ("model", "max_tokens", "temperature", "top_p", "top_k")
    chat = {key: body[key] for key in same if key in body} | {"messages": messages}
    chat["stop"] = body.get("stop_sequences", [])
    if "thinking" in body:
        on = body["thinking"]["type"] != "disabled"
        chat["chat_template_kwargs"] = {"thinking": on, "enable_thinking": on}
    output = body.get("output_config", {})
    if output.get("effort"):
        chat["reasoning_effort"] = output["effort"].replace("xhigh", "max")
    if output.get("format"):
        schema = {"name": "response", "schema": output["format"]["schema"], "strict": True}
        chat["response_format"] = {"type": "json_schema", "json_schema": schema}
    if tools := [_tool(tool) for tool in body.get("tools", ()) if "input_schema" in tool]:
        wish = body.get("tool_choice", {"type": "auto"})
        named = {"type": "function", "function": {"name": wish.get("name")}}
        chat |= {"tools": tools, "tool_choice": _TOOL_CHOICES.get(wish["type"], named)}
        chat["parallel_tool_calls"] = not wish.get("disable_parallel_tool_use")
    return chat


def _tool(tool: Json) -> Json:
    function = {"name": tool["name"], "description": tool.get("description") or ""}
    function |= {"parameters": tool["input_schema"], "strict": tool.get("strict")}
    return {"type": "function", "defer_loading": tool.get("defer_loading"), "function": function}


def as_chat(body: Json, transcript: Transcript, usage: Json) -> Script[Choice | None]:
    count = usage.get("input_tokens", 0) + usage.get("cache_read_input_tokens", 0)
    for own_field in (False, True):
        try:
            chat = _chat(body, own_field)
            if len((yield from tokens.tokenize(chat))) == count:
                choice = Choice(
                    CHAT, chat, read(chat, ChoiceOptions), Via.PAIR, transcript=transcript
                )
                choice.opened, choice.prompt_tokens = True, count
                return choice
        except (Refusal, *MISSHAPEN):
            break
    return None


def _event(kind: str, **fields: Any) -> bytes:
    return event_of({"type": kind, **fields}, kind)


class _Blocks:
    """Turns a chat's events into those of content blocks, of which one is open."""

    def __init__(self, index: int, kind: str) -> None:
        self._index = index
        self._kind = kind
        self._stop_reason = "end_turn"

    def translate(self, events: bytes) -> bytes:
        if events == KEEP_ALIVE:
            return events
        chunks = map(msgspec.json.decode, filter(None, map(data_of, events.split(b"\n\n"))))
        return b"".join(out for c in chunks for item in c["choices"] for out in self._of(item))

    def _of(self, item: Json) -> Iterator[bytes]:
        delta = item["delta"]
        for key, kind in (("reasoning_content", "thinking"), ("content", "text")):
            if delta.get(key):
                if kind != self._kind:
                    yield self._open({"type": kind, kind: ""})
                yield self._delta({"type": f"{kind}_delta", kind: delta[key]})
        for call in delta.get("tool_calls") or ():
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            if name:
                yield self._open({"type": "tool_use", "id": call["id"], "name": name, "input": {}})
            if arguments and self._kind == "tool_use":
                yield self._delta({"type": "input_json_delta", "partial_json": arguments})
        self._stop_reason = _STOP_REASONS.get(item["finish_reason"], self._stop_reason)

    def _open(self, block: Json) -> bytes:
        closing = _event("content_block_stop", index=self._index)
        self._index, self._kind = self._index + 1, block["type"]
        return closing + _event("content_block_start", index=self._index, content_block=block)

    def _delta(self, delta: Json) -> bytes:
        return _event("content_block_delta", index=self._index, delta=delta)

    def closing(self, made: int) -> bytes:
        delta, usage = {"stop_reason": self._stop_reason}, {"output_tokens": made}
        last = _event("message_delta", delta=delta, usage=usage) + _event("message_stop")
        return _event("content_block_stop", index=self._index) + last


def resume(choice: Choice, block: int) -> Script[bytes]:
    """`block` is the index of the one that is open."""
    blocks = _Blocks(block, "thinking" if choice.transcript.pieces()[-1].reasoning else "text")
    last = yield from filtered(continuation.stream(choice), blocks.translate)
    return blocks.translate(last) + blocks.closing(choice.usage["completion_tokens"])
