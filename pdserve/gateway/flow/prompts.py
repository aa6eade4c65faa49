"""A call's prompt as the gateway can know it without a tokenizer: its size and its prefixes."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

# In the order in which they come in a prompt. The first three divide an engine's cache.
_LEADING = ("cache_salt", "extra_key", "lora_path", "tools", "system", "instructions")
_MAIN = ("input_ids", "messages", "prompt", "text", "input")
_LIMITS = ("max_completion_tokens", "max_tokens", "max_output_tokens", "max_new_tokens")
_SMALLEST_BLOCK = 128  # bytes
_GROWTH = 64  # a block is this part of the text before it, so a long prompt has few
_ENCODED = re.compile(rb'(?:;base64,|"data":")[^"]{4096,}+')
_MEDIA_BYTES = 4096  # an image costs about a thousand tokens, whatever its size


@dataclass(frozen=True, slots=True)
class PromptOutline:
    size: int = 0  # bytes
    blocks: tuple[int, ...] = ()  # the hash of each, and of all before it
    ends: tuple[int, ...] = ()
    tokens: int | None = None  # known if it was given as token ids
    wanted: int | None = None  # the most output that it asks for


def of_text(text: bytes, wanted: int | None = None, tokens: int | None = None) -> PromptOutline:
    blocks, ends, digest, start = [], [], 0, 0
    while (end := start + max(_SMALLEST_BLOCK, start // _GROWTH)) <= len(text):
        digest, start = hash((digest, text[start:end])), end
        blocks.append(digest)
        ends.append(end)
    return PromptOutline(len(text), tuple(blocks), tuple(ends), tokens, wanted)


def of_body(body: Mapping[str, Any]) -> PromptOutline:
    """As JSON, a conversation's next turn begins as its last one did."""
    main = msgspec.json.encode(next((body[key] for key in _MAIN if body.get(key)), ""))
    tokens = main.count(b",") + 1 if main[:3].lstrip(b"[")[:1].isdigit() else None
    if b"base64" in main:
        main = _ENCODED.sub(lambda media: b"%*d" % (_MEDIA_BYTES, hash(media[0])), main)
    leading = [body[key] for key in _LEADING if key in body]
    adapter = str(body.get("model")).partition(":")[2]
    sampling = body.get("sampling_params")
    limits = map((sampling if isinstance(sampling, dict) else body).get, _LIMITS)
    wanted = next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)
    return of_text(msgspec.json.encode([adapter, *leading]) + main, wanted, tokens)
