"""One request to a worker, and who can take it."""

import enum
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
GENERATE = "/generate"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"


class Via(enum.Enum):
    ROUTER = "router"  # the router can take it, as can a pair or a direct worker
    PAIR = "pair"  # a pair or a direct worker: a router would refuse it, or drop a field
    PREFILL = "prefill"  # a prefill with no transfer, or a direct worker
    DIRECT = "direct"
    ANY = "any"  # any worker, as it needs only the tokenizer


@dataclass(frozen=True, slots=True)
class Call:
    path: str
    body: Json | None  # for msgspec to encode, as parts of it may be `Raw`
    via: Via

    @property
    def method(self) -> str:
        return "GET" if self.body is None else "POST"

    @property
    def generates(self) -> bool:
        """Whether it runs the model, and so could be what crashed a worker."""
        return self.via is not Via.ANY
