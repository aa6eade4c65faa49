"""Judges a server's reply: an answer, a row's own fault, or worth another try."""

import contextlib
import json
from dataclasses import dataclass
from typing import Any, Self

from pdserve.batch import codec

_TRANSIENT = frozenset((408, 429, *range(500, 600))) - {501, 505}  # proxies have 5xx of their own
_ABOUT_THE_ROW = (400, 413, 422)
_MISROUTED = "without bootstrap room"  # SGLang's 400 when a router is wrong about a worker's role
_LONGEST_WAIT = 300.0


@dataclass(frozen=True)
class RowReply:
    response: dict[str, Any] | None  # as it goes in the output
    code: str | None = None  # None for an answer
    message: str = ""
    transient: bool = False
    retry_after: float = 0

    @property
    def status(self) -> int | None:
        return self.response["status_code"] if self.response else None

    @property
    def overloaded(self) -> bool:
        """503 is also what a router says when it has no workers, so that goes by the words."""
        return self.status == 429 or (self.status == 503 and "queue is full" in self.message)

    @property
    def lacks_model(self) -> bool:
        """`smg` says this both of a mistyped model and of one whose workers are restarting."""
        return self.status == 404 and "model" in self.message.lower()

    @property
    def doubtful(self) -> bool:
        """A refusal that a router or a proxy may be giving to every row, for now."""
        return bool(self.code) and not self.transient and self.status not in _ABOUT_THE_ROW

    @classmethod
    def of(cls, status: int, data: bytes, request_id: str = "", retry_after: str = "") -> Self:
        body = _document(data)
        response = {"status_code": status, "request_id": request_id, "body": body}
        if status // 100 == 2:
            if not isinstance(body, dict):
                return cls(response, "invalid_response", "the reply is not a JSON object")
            if not body.get("error") and not _aborted(body):
                return cls(response)
            message = _message(body) if body.get("error") else "the engine aborted the request"
            return cls(response, "aborted", message, transient=True)
        wait = min(float(retry_after), _LONGEST_WAIT) if retry_after.isdecimal() else 0
        message = _message(body)
        transient = status in _TRANSIENT or _MISROUTED in message
        return cls(response, f"http_{status}", message, transient, wait)


def _document(data: bytes) -> Any:
    """Text, if it is not JSON."""
    with contextlib.suppress(ValueError):
        return _shallow(codec.decode(data))
    with contextlib.suppress(ValueError, RecursionError):  # Python servers write -Infinity
        return _shallow(json.loads(data))
    return data[:2000].decode(errors="replace")


def _shallow(document: Any) -> Any:
    codec.encode([[document]])  # as deep as it will lie in a result
    return document


def _aborted(body: dict[str, Any]) -> bool:
    """SGLang answers 200 with half a text when a worker gives a request up."""
    choices = body.get("choices")
    return isinstance(choices, list) and any(
        isinstance(choice, dict) and choice.get("finish_reason") == "abort" for choice in choices
    )


def _message(body: Any) -> str:
    for key in ("error", "message", "detail"):
        if isinstance(body, dict) and body.get(key):
            body = body[key]
    return " ".join(str(body).split())[:500]
