"""Users' first requests: long, sampled, and as chat. They take paths that greedy probes do not."""

import asyncio
import random
from datetime import UTC, datetime
from typing import Any

import aiohttp

from pdserve.deployment import Deployment
from pdserve.errors import PdserveError
from pdserve.host import http
from pdserve.selftest import checks
from pdserve.status.states import State

_WORDS = ("one", "two", "red", "blue", "cat", "dog", "sun", "sea")  # a token each, with a space
_TEMPLATE_TOKENS = 64
_PATIENCE = 1200.0  # a kernel that is compiled late can take minutes
# SGLang has other kernels for min-p than for top-k with top-p, and picks by the whole batch.
_SAMPLINGS = ({"top_k": 20, "top_p": 0.95}, {"top_p": 0.9, "min_p": 0.05, "frequency_penalty": 0.1})


def sampled(deployment: Deployment, tokens: int) -> str:
    """Each request takes about `tokens` in all. No process may leave the router meanwhile."""
    before, began = checks.await_ready(deployment), datetime.now(UTC)
    out = max(1, min(tokens // 12, 32 if before.device == "cpu" else 512))
    words = max(1, tokens - out - _TEMPLATE_TOKENS)
    try:
        return asyncio.run(_converse(before.router_url, before.model, words, out))
    finally:  # a disturbance explains a failed request better than the router's error does
        processes = {each.id for each in before.processes}
        for event in deployment.admin.events():
            left = event.state in set(State) - {State.READY}
            if left and event.time >= began and event.subject in processes:
                raise PdserveError(f"{event.subject} went to {event.state}: {event.cause}")


async def _converse(url: str, model: str, words: int, out: int) -> str:
    async with http.local_session() as session, asyncio.timeout(_PATIENCE):
        as_chat, usage = True, {}
        for sampling in _SAMPLINGS:
            prompt = " ".join(random.choices(_WORDS, k=words))
            body = {"model": model, "max_tokens": out, "ignore_eos": True, "temperature": 0.7}
            body |= sampling
            if as_chat:
                messages = [{"role": "user", "content": prompt}]
                try:
                    chat = body | {"messages": messages}
                    usage = await _usage(session, f"{url}/v1/chat/completions", chat)
                except http.RefusedError as error:
                    if "template" not in str(error):
                        raise
                    as_chat = False
            if not as_chat:
                usage = await _usage(session, f"{url}/v1/completions", body | {"prompt": prompt})
            if usage["completion_tokens"] != out:
                raise PdserveError(f"{usage['completion_tokens']} tokens came back, not {out}")
    how = "" if as_chat else ", as completions for want of a chat template"
    size = f"{len(_SAMPLINGS)} x {usage['prompt_tokens']} tokens in, {out} out"
    return f"{size}{how}; no worker left the router"


async def _usage(session: aiohttp.ClientSession, url: str, body: dict[str, Any]) -> dict[str, int]:
    async with session.post(url, json=body) as reply:
        await http.check(reply)
        return dict((await reply.json())["usage"])
