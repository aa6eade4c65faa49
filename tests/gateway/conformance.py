"""One API, whatever the layout: what the `openai` client gets is what a bare worker would give.

A subclass supplies `deployment`, whose `router_url` serves `tiny`, and `reference`, which is
`record()` of a bare undivided worker. Both run with `ARGS`.
"""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import openai
import pytest

# This parser takes a reply for reasoning only if the request says so.
ARGS = ["--reasoning-parser", "deepseek-v3", "--tool-call-parser", "qwen25"]
GREEDY = {"model": "tiny", "temperature": 0}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
PROMPT = "The three primary colours are"
STORY = [{"role": "user", "content": "Tell me a long story about a fox."}]
PARAMETERS = {"type": "object", "properties": {"words": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "look_up", "parameters": PARAMETERS}}]


def client_at(url):
    local = openai.DefaultHttpxClient(trust_env=False, verify=False)
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, http_client=local)


def thinking(on):
    return {"chat_template_kwargs": {"thinking": on, "enable_thinking": on}}


def complete(client, **more):
    return client.completions.create(**GREEDY | {"prompt": PROMPT, "max_tokens": 4} | more)


def chat(client, reasons=False, extra_body=None, **more):
    asking = GREEDY | {"messages": STORY, "max_tokens": 4} | more
    return client.chat.completions.create(
        **asking, extra_body=thinking(reasons) | (extra_body or {})
    )


def total(reply):
    """A completion or a chat, streamed or not, as a client adds it up."""
    chunks = [reply] if hasattr(reply, "choices") else list(reply)
    ids = {(choice.index, chunk.id) for chunk in chunks for choice in chunk.choices}
    assert len(ids) == len(dict(ids)), "a choice changed its id"  # SGLang gives each its own
    found = {}
    for choice in (choice.to_dict() for chunk in chunks for choice in chunk.choices):
        said = choice.get("delta") or choice.get("message") or {}
        scores = choice["logprobs"] or {}
        entries = scores.get("content") or []
        parts = {key: said.get(key) for key in ("role", "content", "reasoning_content")}
        parts |= {key: choice.get(key) for key in ("text", "token_ids", "finish_reason")}
        parts["tokens"] = scores.get("tokens") or [entry["token"] for entry in entries]
        parts["logprobs"] = scores.get("token_logprobs") or [entry["logprob"] for entry in entries]
        calls = [call["function"] for call in said.get("tool_calls") or ()]
        parts["calls"] = "".join((call["name"] or "") + call["arguments"] for call in calls)
        for name, part in parts.items():
            if part:
                key = f"{name} {choice['index']}"
                found[key] = found[key] + part if key in found else part
    [usage] = [chunk.usage for chunk in chunks if chunk.usage]
    counts = (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens)
    return found | {"usage": (*counts, usage.reasoning_tokens)}


def _post(client, path, **body):
    return client.post(path, body={"model": "tiny"} | body, cast_to=object)


def _stop_string(client):
    text = complete(client, max_tokens=6).choices[0].text
    return total(complete(client, max_tokens=6, stop=[text[len(text) // 2 :][:7]], **STREAM))


def _responses(client, **more):
    asking = GREEDY | {"input": PROMPT, "max_output_tokens": 6, "extra_body": thinking(False)}
    reply = client.responses.create(**asking, **more)
    events = list(reply) if more else []
    reply = events[-1].response if more else reply
    deltas = "".join(event.delta for event in events if event.type.endswith(".delta"))
    kinds = [event.type for event in events if not event.type.endswith(".delta")]
    return {"text": reply.output_text, "deltas": deltas, "types": kinds, "status": reply.status}


def _messages(client):
    asking = {"messages": STORY, "max_tokens": 4, "temperature": 0}
    asking["thinking"] = {"type": "disabled"}
    whole = _post(client, "/messages", **asking)
    stream = client.post("/messages", body=GREEDY | asking | {"stream": True}, cast_to=str)
    events = [json.loads(line[6:]) for line in stream.splitlines() if line.startswith("data: ")]
    deltas = "".join(event.get("delta", {}).get("text", "") for event in events)
    kept = {key: whole[key] for key in ("content", "stop_reason", "usage")}
    return kept | {"deltas": deltas, "last": events[-2:]}


def _tokenize(client):
    ids = _post(client, "/tokenize", prompt=PROMPT)["tokens"]
    templated = _post(client, "/tokenize", messages=STORY)["tokens"]
    return {"ids": ids, "chat": templated} | _post(client, "/detokenize", tokens=ids)


IDS = [504, 1296, 3387]
SCORED = {"echo": True, "logprobs": 1}
CASES = {
    "completion": lambda c: total(complete(c, logprobs=1)),
    "chat": lambda c: total(chat(c, logprobs=True, **STREAM)),
    "reasoning": lambda c: total(chat(c, reasons=True, **STREAM)),
    "samples": lambda c: total(chat(c, n=2)),
    "streamed samples of several prompts": lambda c: total(
        complete(c, prompt=[PROMPT, "One two"], n=2, **STREAM)
    ),
    "several prompts": lambda c: total(complete(c, prompt=[PROMPT, "One two"])),
    "token ids": lambda c: total(complete(c, prompt=IDS, extra_body={"return_token_ids": True})),
    "a prompt's scores": lambda c: total(
        complete(c, prompt=[IDS, IDS[1:]], max_tokens=1, **SCORED)
    ),
    "a prompt's scores, streamed": lambda c: total(complete(c, **SCORED, **STREAM)),
    "a stop string": _stop_string,
    "a tool call": lambda c: total(
        chat(c, tools=TOOLS, tool_choice="required", max_tokens=24, **STREAM)
    ),
    "responses": _responses,
    "streamed responses": lambda c: _responses(c, stream=True),
    "messages": _messages,
    "tokenize": _tokenize,
}
# Each is long enough to be under way when its worker is killed.
ENDLESS = {"max_tokens": 32, "extra_body": {"ignore_eos": True}} | STREAM
STREAMS = {
    "a long completion": lambda c: complete(c, logprobs=1, frequency_penalty=0.5, **ENDLESS),
    "a long chat": lambda c: chat(c, **ENDLESS),
    "long reasoning": lambda c: chat(c, reasons=True, **ENDLESS),
}


def record(url):
    with client_at(url) as client:
        answers = {name: case(client) for name, case in CASES.items()}
        with ThreadPoolExecutor() as pool:
            streamed = pool.map(lambda ask: total(ask(client)), STREAMS.values())
            return answers | dict(zip(STREAMS, streamed, strict=True))


def alike(expected):
    """A score's last digits depend on how its prompt was divided between passes."""
    return {
        key: pytest.approx(value, abs=1e-3) if key.startswith("logprobs") else value
        for key, value in expected.items()
    }


class Conformance:
    @pytest.fixture
    def client(self, deployment):
        with client_at(deployment.router_url) as client:
            yield client

    @pytest.mark.parametrize("name", CASES)
    def test_it_answers_as_a_bare_worker(self, client, reference, name):
        assert CASES[name](client) == alike(reference[name])

    def test_the_reference_has_what_the_cases_are_for(self, deployment, reference):
        assert reference["a tool call"]["calls 0"].startswith("look_up")
        assert reference["a stop string"]["finish_reason 0"] == "stop"
        assert len(reference["a prompt's scores"]["logprobs 0"]) == len(IDS) + 1
        assert reference["reasoning"]["reasoning_content 0"]

    @pytest.mark.parametrize("more", [{}, STREAM])
    def test_an_error_has_openais_shape(self, client, more):
        with pytest.raises(openai.BadRequestError) as caught:
            complete(client, max_tokens=10**6, **more)
        error = caught.value.response.json()["error"]
        assert (set(error), error["type"]) == (
            {"message", "type", "param", "code"},
            "invalid_request_error",
        )
        assert "tokens" in error["message"]
        assert "{" not in error["message"]


def assert_streams_survive(url, reference, kill):
    """`kill` is called once every stream has begun, and returns how many were still running."""
    begun = Barrier(len(STREAMS) + 1, timeout=300)

    def read(ask):
        with contextlib.closing(ask(client)) as stream:
            first = [next(stream) for _ in range(6)]
            begun.wait()
            return total([*first, *stream])

    with client_at(url) as client, ThreadPoolExecutor() as pool:
        replies = pool.map(read, STREAMS.values())
        begun.wait()
        assert kill() > 0, "every stream had ended before the kill"
        for name, reply in zip(STREAMS, replies, strict=True):
            assert reply == alike(reference[name]), name
