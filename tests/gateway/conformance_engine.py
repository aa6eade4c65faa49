"""What the gateway assumes of a worker. Both engines run it, so the simulated one cannot drift.

A subclass supplies `deployment`: one prefill and one decode, which run with `conformance.ARGS`.
"""

import json
import random
import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from conformance import GREEDY, PROMPT, STORY, thinking
from support import http, wait_for

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
COUNTED = {"stream": True, "stream_options": {"continuous_usage_stats": True}}


def meeting(prefill):
    room = {"bootstrap_port": prefill.bootstrap_port, "bootstrap_room": random.getrandbits(60)}
    return GREEDY | room | {"bootstrap_host": "127.0.0.1"}


def both(pair, path, body):
    """The decode's response."""
    body = meeting(pair[0]) | body
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda worker: http.post(worker.url + path, json=body), pair))[1]


def events(response):
    return [json.loads(line[6:]) for line in response.text.split("\n") if line[:7] == "data: {"]


def running(worker):
    loads = http.get(f"{worker.url}/v1/loads").json()["loads"]
    return sum(each["num_running_reqs"] for each in loads)


class EngineDialects:
    @pytest.fixture
    def pair(self, deployment):
        return deployment.status().workers

    def test_a_completion_streams_its_ids_and_goes_on_from_them(self, pair):
        body = {"prompt": PROMPT, "max_tokens": 4, "stream": True, "return_token_ids": True}
        response = both(pair, COMPLETIONS, body)
        items = [event["choices"][0] for event in events(response)]
        made = [token for item in items for token in item["token_ids"]]
        prompt = http.post(f"{pair[1].url}/v1/tokenize", json={"prompt": PROMPT}).json()["tokens"]
        assert items[0]["prompt_token_ids"] == prompt
        rest = both(pair, COMPLETIONS, body | {"prompt": prompt + made[:2], "max_tokens": 2})
        assert [t for event in events(rest) for t in event["choices"][0]["token_ids"]] == made[2:]
        assert '"finish_reason":"length","matched_stop":null,"token_ids":[' in response.text

    @pytest.mark.parametrize("reasons", [False, True])
    def test_a_chat_counts_its_tokens_in_events_of_one_form(self, pair, reasons):
        body = {"messages": STORY, "max_tokens": 2} | thinking(reasons)
        response = both(pair, CHAT, body | COUNTED)
        usage = events(response)[-2]["usage"]
        asked = http.post(f"{pair[1].url}/v1/tokenize", json=body).json()["count"]
        assert (usage["prompt_tokens"], usage["completion_tokens"]) == (asked, 2)
        assert usage["reasoning_tokens"] == (2 if reasons else 0)
        delta = '"reasoning_content":' + ("" if reasons else 'null,"content":')
        form = r'"choices":\[\{"index":0,"delta":\{' + delta + r'"[^"]+"\},"logprobs":null,'
        form += r'"finish_reason":null,"matched_stop":null\}\],"usage":\{"prompt_tokens":\d+,'
        assert re.search(form + r'"total_tokens":\d+,"completion_tokens":2,', response.text)

    def test_with_input_ids_the_last_message_only_places_the_reasoning_parser(self, pair):
        def said(marker):
            messages = [*STORY, {"role": "assistant", "content": marker}]
            body = {"messages": messages, "continue_final_message": True, "input_ids": [504, 1296]}
            reply = both(pair, CHAT, body | thinking(True) | {"max_tokens": 2} | COUNTED)
            deltas = [event["choices"][0]["delta"] for event in events(reply)]
            keys = ("reasoning_content", "content")
            return ["".join(delta.get(key) or "" for delta in deltas) for key in keys]

        thought, none = said("<think>")
        assert (bool(thought), none, said("</think>")) == (True, "", ["", thought])
        assert http.get(f"{pair[1].url}/model_info").json()["reasoning_parser"] == "deepseek-v3"

    def test_what_may_be_the_start_of_a_stop_string_is_not_sent(self, pair):
        body = {"prompt": PROMPT, "max_tokens": 4, "logprobs": 0}
        tokens = both(pair, COMPLETIONS, body).json()["choices"][0]["logprobs"]["tokens"]
        reply = both(pair, COMPLETIONS, body | {"stream": True, "stop": tokens[2] + "!?"})
        assert events(reply)[-1]["choices"][0]["text"].endswith(tokens[2] + tokens[3])

    def test_only_a_prefill_scores_a_prompt(self, pair):
        body = {"prompt": [504, 1296, 3387], "max_tokens": 1, "echo": True, "logprobs": 1}
        alone = meeting(pair[0]) | body | {"bootstrap_host": "2.2.2.2"}
        replies = (both(pair, COMPLETIONS, body), http.post(pair[0].url + COMPLETIONS, json=alone))
        assert [len(r.json()["choices"][0]["logprobs"]["tokens"]) for r in replies] == [1, 4]

    def test_headers_wait_for_the_first_token(self, pair):
        body = meeting(pair[0]) | {"prompt": PROMPT, "stream": True}
        waiting = http.stream("POST", pair[1].url + COMPLETIONS, json=body, timeout=0.5)
        with pytest.raises(httpx.ReadTimeout), waiting:
            pass

    def test_a_client_that_leaves_aborts_its_request(self, pair):
        body = meeting(pair[0]) | {"prompt": PROMPT, "stream": True, "ignore_eos": True}
        body["max_tokens"] = 8000
        with ThreadPoolExecutor() as pool:
            pool.submit(http.post, pair[0].url + COMPLETIONS, json=body)
            with http.stream("POST", pair[1].url + COMPLETIONS, json=body):
                wait_for(lambda: running(pair[1]))
        wait_for(lambda: not running(pair[1]), timeout=25)

    def test_several_samples_sent_to_a_pair_hang(self, pair):
        """Last, since what they leave in SGLang's queues stays until its time-out."""
        body = meeting(pair[0]) | {"prompt": "One", "max_tokens": 1, "n": 2}
        with ThreadPoolExecutor() as pool:
            halves = [
                pool.submit(http.post, w.url + COMPLETIONS, json=body, timeout=3) for w in pair
            ]
        assert isinstance(halves[1].exception(), httpx.ReadTimeout)
