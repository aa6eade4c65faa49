"""Where requests go by default, with the gateway and with each router."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from support import FRONTS, complete, http, on_every_front, serve

pytestmark = pytest.mark.slow


@on_every_front
def test_one_system_prompt_makes_no_hot_worker(tmp_path, front):
    def served():
        pages = (http.get(f"{worker.url}/v1/loads").json() for worker in up.status().workers)
        return [page["loads"][0]["decode_moments"][0] for page in pages]

    def ask(number):
        return complete(up.router_url, prompt="rule " * 500 + str(number), max_tokens=40)

    with serve(tmp_path, prefill=None, decode=None, direct={"count": 2}, **front) as up:
        before = served()
        with ThreadPoolExecutor(12) as pool:
            list(pool.map(ask, range(48)))
        steps = [now - then for now, then in zip(served(), before, strict=True)]
        up.admin.stop(force=True)
    assert min(steps) > max(steps) / 4


def test_a_chat_returns_to_the_prefill_that_has_it(tmp_path):
    def cached(messages):
        body = {"messages": messages, "max_tokens": 2}
        usage = http.post(f"{up.router_url}/v1/chat/completions", json=body).json()["usage"]
        return (usage["prompt_tokens_details"] or {}).get("cached_tokens", 0)

    keys = {"prefill": {"count": 2}, "args": "--enable-cache-report"}
    chats = [[{"role": "user", "content": f"topic{number} " * 300}] for number in range(5)]
    with serve(tmp_path, **keys, **FRONTS["gateway"]) as up:
        assert max(map(cached, chats)) < 2
        assert min(cached([*chat, {"role": "user", "content": "and?"}]) for chat in chats) > 300
