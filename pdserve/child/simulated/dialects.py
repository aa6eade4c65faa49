"""Requests and replies of /generate, /v1/completions and /v1/chat/completions."""

import secrets
import time
from dataclasses import dataclass, field
from typing import Any

from pdserve.child.simulated import tokens

Json = dict[str, Any]


def _tokens(prompt: object) -> list[int]:
    found = tokens.encode(prompt) if isinstance(prompt, str) else prompt
    if not isinstance(found, list) or not found or not all(isinstance(t, int) for t in found):
        raise ValueError("the prompt must be one text or one list of token ids, and not empty")
    return found


@dataclass
class Native:
    body: Json
    model: str
    output: list[tuple[int, float]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.id = secrets.token_hex(16)
        self.prompt, count = self._read()
        self.count = max(1, int(128 if count is None else count))

    def _read(self) -> tuple[list[int], Any]:
        count = (self.body.get("sampling_params") or {}).get("max_new_tokens")
        return _tokens(self.body.get("input_ids") or self.body.get("text")), count

    def whole(self, last: bool = True) -> Json:
        made = [token for token, _ in self.output]
        meta: Json = {
            "id": self.id,
            "finish_reason": {"type": "length", "length": len(made)} if last else None,
            "prompt_tokens": len(self.prompt),
            "completion_tokens": len(made),
            "simulated": True,
        }
        if self.body.get("return_logprob"):
            meta["output_token_logprobs"] = [[p, token, None] for token, p in self.output]
            meta["input_token_logprobs"] = self._prompt_scores()
        return {"text": tokens.decode(made), "output_ids": made, "meta_info": meta}

    def _prompt_scores(self) -> list[list[Any]]:
        start = self.body.get("logprob_start_len")
        if start is None or start < 0:
            return []
        scores: list[list[Any]] = []
        kv = tokens.absorb(0, self.prompt[:start])
        for token in self.prompt[start:]:
            scores.append([tokens.logprob(kv, token) if scores else None, token, None])
            kv = tokens.absorb(kv, [token])
        return scores

    def chunks(self, last: bool) -> list[Json]:
        """What to stream for the newest token."""
        return [self.whole(last)]


class Completion(Native):
    kind = "text_completion"
    chunk_kind = "text_completion"

    def _read(self) -> tuple[list[int], Any]:
        return _tokens(self.body.get("prompt")), self.body.get("max_tokens") or 16

    def _reply(self, kind: str, choice: Json | None, last: bool, usage: bool = False) -> Json:
        ending = {"index": 0, "logprobs": None, "finish_reason": "length" if last else None}
        counts = {"prompt_tokens": len(self.prompt), "completion_tokens": len(self.output)}
        return {
            "id": self.id,
            "object": kind,
            "created": int(time.time()),
            "model": self.model,
            "system_fingerprint": "simulated",
            "choices": [] if choice is None else [ending | choice],
            "usage": counts | {"total_tokens": sum(counts.values())} if usage else None,
        }

    def _content(self, text: str) -> Json:
        return {"text": text}

    def _deltas(self, text: str) -> list[Json]:
        return [{"text": text}]

    def whole(self, last: bool = True) -> Json:
        text = tokens.decode(token for token, _ in self.output)
        return self._reply(self.kind, self._content(text), True, usage=True)

    def chunks(self, last: bool) -> list[Json]:
        *early, final = self._deltas(tokens.decode([self.output[-1][0]]))
        replies = [self._reply(self.chunk_kind, delta, False) for delta in early]
        replies.append(self._reply(self.chunk_kind, final, last))
        if last and (self.body.get("stream_options") or {}).get("include_usage"):
            replies.append(self._reply(self.chunk_kind, None, True, usage=True))
        return replies


class Chat(Completion):
    kind = "chat.completion"
    chunk_kind = "chat.completion.chunk"

    def _read(self) -> tuple[list[int], Any]:
        text = " ".join(f"{m['role']}: {m.get('content')}" for m in self.body["messages"])
        return _tokens(text), self.body.get("max_completion_tokens") or self.body.get("max_tokens")

    def _content(self, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text}}

    def _deltas(self, text: str) -> list[Json]:
        role = [{"delta": {"role": "assistant", "content": ""}}] if len(self.output) == 1 else []
        return [*role, {"delta": {"content": text}}]
