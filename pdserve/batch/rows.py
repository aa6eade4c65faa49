"""A row of a batch on its way in, and on its way out."""

import secrets
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pdserve.batch import codec
from pdserve.batch.endpoints import CHAT, COMPLETIONS, ENDPOINTS

_COMPLETION_TOKENS = 256  # the API's own default, 16, cuts off nearly every answer
# What a plain JSONL row may set for itself. Its other keys are the user's own notes.
_SAMPLING = (
    *("model", "max_tokens", "max_completion_tokens", "temperature", "top_p", "top_k", "min_p"),
    *("seed", "stop", "n", "logprobs", "top_logprobs", "presence_penalty", "frequency_penalty"),
    *("response_format", "tools", "tool_choice", "ignore_eos"),
)

# By served model, what its running workers have loaded: a revision, or else a source.
Weights = Mapping[str, Collection[str]]


class RowError(ValueError):
    """What is wrong with one row."""


class RowRequest(NamedTuple):
    custom_id: str
    url: str
    body: bytes
    model: str | None  # None leaves it to the job


@dataclass(frozen=True)
class RowTemplate:
    """What the command line adds to each row. A row's own values win."""

    parameters: Mapping[str, Any] = field(default_factory=dict)
    chat: bool = False
    system: str | None = None
    column: str = "prompt"
    endpoint: str | None = None  # if set, every row must be an OpenAI request to it

    def request(self, row: object, number: int) -> RowRequest:
        if isinstance(row, str):
            row = {self.column: row}
        if not isinstance(row, dict):
            raise RowError('expected an object, such as {"prompt": "Hello"}')
        plain = self.column in row or "messages" in row
        if self.endpoint or "body" in row or (not plain and "url" in row):
            custom_id, url, body = row.get("custom_id"), *self._openai(row)
        else:
            custom_id = row.get("custom_id", row.get("id", f"row-{number}"))
            custom_id = str(custom_id) if type(custom_id) is int else custom_id
            url, body = self._plain(row)
        if not isinstance(custom_id, str) or not custom_id:
            raise RowError("`custom_id` must be a string, and not empty")
        if body.get("stream"):
            raise RowError("a batch cannot stream; remove `stream`")
        model = body.get("model")
        if "model" in body and not isinstance(model, str):
            raise RowError("`model` must be a string")
        try:
            return RowRequest(custom_id, url, codec.encode(body), model)
        except ValueError as error:
            raise RowError(f"cannot be sent as JSON: {error}") from None

    def _openai(self, row: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        url, body = row.get("url"), row.get("body")
        if not isinstance(body, dict):
            raise RowError("`body` must be an object")
        if str(row.get("method", "POST")).upper() != "POST":
            raise RowError("`method` must be POST")
        if self.endpoint and url != self.endpoint:
            raise RowError(f"`url` must be the batch's endpoint, {self.endpoint}")
        if url not in ENDPOINTS:
            raise RowError(f"`url` must be one of {', '.join(ENDPOINTS)}")
        return str(url), {**self.parameters, **body}

    def _plain(self, row: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        body = {**self.parameters, **{k: row[k] for k in _SAMPLING if row.get(k) is not None}}
        prompt = row.get(self.column, row.get("messages"))
        if prompt is None:
            raise RowError(f"no `{self.column}`, `messages` or `body`; --column names another key")
        if isinstance(prompt, str) and prompt.strip():
            if not self.chat and self.system is None:
                return COMPLETIONS, {"max_tokens": _COMPLETION_TOKENS, **body, "prompt": prompt}
            prompt = [{"role": "user", "content": prompt}]
        if not (isinstance(prompt, list) and prompt and all(isinstance(m, dict) for m in prompt)):
            raise RowError("the prompt must be a text or a list of messages, and not empty")
        if self.system is not None and prompt[0].get("role") != "system":
            prompt = [{"role": "system", "content": self.system}, *prompt]
        return CHAT, body | {"messages": prompt}


class Chunk(NamedTuple):
    first: int  # the place of its first row in the input, from 0
    requests: list[RowRequest]


class RowResult(NamedTuple):
    line: bytes
    failed: bool


def result(
    request: RowRequest,
    response: dict[str, Any] | None = None,
    code: str | None = None,
    message: str = "",
) -> RowResult:
    """A line of OpenAI's batch output. With a `code` it is an error record."""
    record = {
        "id": f"batch_req_{secrets.token_hex(12)}",
        "custom_id": request.custom_id,
        "response": response,
        "error": code and {"code": code, "message": message},
    }
    return RowResult(codec.encode(record) + b"\n", code is not None)


def describe_first_error(lines: bytes) -> str | None:
    for record in map(codec.decode, lines.splitlines()):
        if error := record["error"]:
            said = f"{record['custom_id'][:80]}: {error['code']}: {error['message']}"
            return "".join(each if each.isprintable() else " " for each in said)
    return None
