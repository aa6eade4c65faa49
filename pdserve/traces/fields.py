"""What a row means. JSON objects and table rows have the same fields."""

import functools
import math
import re
import reprlib
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from typing import Any

from pdserve.traces.request import MAX_TOKENS, Count, Message, TraceRequest

_SPELLINGS = {
    "input": "inputlength inputlen inputtokens contexttokens prompttokens promptlen requesttokens",
    "output": "outputlength outputlen outputtokens generatedtokens completiontokens responsetokens"
    " maxtokens maxcompletiontokens",
    "time": "timestamp",
    "blocks": "hashids",
    "text": "prompt text textinput",
    "turns": "conversations conversation messages",
    "body": "body",
    "role": "from role",
    "content": "value content",
}
_FIELDS = {word: field for field, words in _SPELLINGS.items() for word in words.split()}
_ANSWERERS = "assistant gpt chatgpt bing bard model bot tool function function_call observation"
_ROLES = {"human": "user", "user": "user", "system": "system", "developer": "system"}
_ROLES |= dict.fromkeys(_ANSWERERS.split(), "assistant")
_GROUPED = re.compile(r"\d{1,3}([, '_\u00a0\u202f\u2019]\d{3})+")
_DOTTED = re.compile(r"\d{1,3}\.\d{3}")
_SLASHED_DATE = re.compile(r"^(\d{4})[/.](\d\d)[/.](\d\d)")


@functools.lru_cache(maxsize=256)
def field(name: str) -> str | None:
    return _FIELDS.get(re.sub(r"[\W_]", "", name.lower()))


def named(row: Mapping[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in row.items():
        if (name := field(key)) and value not in (None, ""):
            found.setdefault(name, value)
    return found


def requests(row: dict[str, Any], count: Count, time_unit: float) -> Iterator[TraceRequest]:
    """Raises `ValueError`. A time that is a bare number is in `time_unit` seconds."""
    if isinstance(row.get("body"), dict):  # a line of an OpenAI batch
        row = row | named(row["body"])
    at = _seconds(row["time"], time_unit) if "time" in row else None
    output = _tokens(row["output"], "output length") if "output" in row else None
    if "turns" in row:
        yield from _conversation(row["turns"], count, output, at)
    elif isinstance(text := row.get("text"), str):
        if text.strip():
            yield TraceRequest(count(text), output, at, messages=(Message("user", text),))
    elif "input" in row:
        yield TraceRequest(_tokens(row["input"], "input length"), output, at, _blocks(row))
    else:
        raise ValueError(
            "no prompt and no input length\n"
            "  Give input_length, ContextTokens, prompt, messages or conversations."
        )


def _tokens(value: object, what: str) -> int:
    """Traces record 0 for a request that failed. A server needs at least 1."""
    number = math.nan
    if type(value) in (int, float, str):
        text = str(value).strip()
        if _DOTTED.fullmatch(text) and isinstance(value, str):
            raise ValueError(f"the {what} {text} is ambiguous\n  Write it with digits only.")
        text = re.sub(r"\D", "", text) if _GROUPED.fullmatch(text) else text
        number = _number(text)
    if not (0 <= number <= MAX_TOKENS and number.is_integer()):
        raise ValueError(
            f"the {what} is {reprlib.repr(value)}\n  Give a whole number up to {MAX_TOKENS:,}."
        )
    return max(1, int(number))


def _number(text: str) -> float:
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return math.nan


def _seconds(value: object, unit: float) -> float:
    text = str(value).strip()
    if math.isfinite(number := _number(text)):
        if _GROUPED.fullmatch(text):
            raise ValueError(f"the time {text} is ambiguous\n  Write it as 1234 or 1.234.")
        return number * unit
    try:
        moment = datetime.fromisoformat(_SLASHED_DATE.sub(r"\1-\2-\3", text))
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except ValueError:
        raise ValueError(
            f"cannot read the time {reprlib.repr(value)}\n"
            "  Write it as 2024-05-10 18:17:03.979, or as a number."
        ) from None


def _blocks(row: Mapping[str, Any]) -> tuple[int, ...]:
    ids = row.get("blocks", [])
    if isinstance(ids, str):  # a table's cell
        ids = [int(each) for each in re.findall(r"-?\d+", ids)]
    if not isinstance(ids, list) or not all(type(each) is int for each in ids):
        raise ValueError(f"hash_ids is {reprlib.repr(ids)}\n  Give a list of whole numbers.")
    return tuple(ids)


def _message(turn: object) -> Message:
    parts = named(turn) if isinstance(turn, dict) else {}
    content = parts.get("content", parts.get("text", ""))
    if isinstance(content, list):  # OpenAI's parts, of which only text can be replayed
        content = "".join(str(part.get("text", "")) for part in content if isinstance(part, dict))
    if "role" not in parts or not isinstance(content, str):
        raise ValueError(f"a turn is {reprlib.repr(turn)}\n  Give it `from` and `value`.")
    if not (role := _ROLES.get(str(parts["role"]).strip().lower())):
        raise ValueError(f"a turn is from {reprlib.repr(parts['role'])}\n  Write human or gpt.")
    return Message(role, content)


def _conversation(
    turns: object, count: Count, output: int | None, at: float | None
) -> Iterator[TraceRequest]:
    """A request for each recorded answer. One that ends in a question is a single request."""
    if not isinstance(turns, list):
        raise ValueError(f"the conversation is {reprlib.repr(turns)}\n  Give a list of turns.")
    messages = [message for message in map(_message, turns) if message.content.strip()]
    if messages and messages[-1].role == "user":
        length = sum(count(message.content) for message in messages)
        yield TraceRequest(length, output, at, messages=tuple(messages))
        return
    asked: list[Message] = []
    length, follows = 0, False
    for message in messages:
        if message.role != "assistant":
            asked.append(message)
            length += count(message.content)
        elif any(each.role == "user" for each in asked):  # many begin with an answer to nothing
            answer = max(1, count(message.content))
            yield TraceRequest(length, output or answer, at, (), tuple(asked), follows)
            asked, length, follows = [], length + answer, True
