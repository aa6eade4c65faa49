"""The part of goodput.py that runs processes: pdserve, and its workers behind a bare router."""

import asyncio
import contextlib
import functools
import json
import math
import random
import secrets
import statistics
import time

import aiohttp
import harness
from goodput_workloads import ENGINE, PATIENCE, SCENARIOS, SPLIT
from virtual_gateway import Call, measured, span, sustainable

_WORDS = [f"sim{number}" for number in range(32000)]


@functools.lru_cache(4096)
def _piece(name, tokens):
    rng = random.Random(name)
    start = rng.randrange(len(_WORDS) - tokens)
    return " ".join([*rng.choices(_WORDS, k=2), *_WORDS[start : start + tokens]][:tokens]) + " "


async def _ask(http, url, prompt, call):
    """Returns the reply's text."""
    body = {"model": "m", "prompt": prompt, "max_tokens": call.output, "ignore_eos": True}
    body |= {"stream": True, "stream_options": {"include_usage": True}, "temperature": 0}
    async with http.post(f"{url}/v1/completions", json=body) as reply:
        events = await reply.content.readany()
        call.ttft = time.monotonic() - call.at
        events += await reply.content.read()
    call.duration = time.monotonic() - call.at
    if reply.status != 200:
        call.outcome = "refused" if reply.status == 429 else "failed"
        return ""
    chunks = [json.loads(line[6:]) for line in events.splitlines() if line.startswith(b"data: {")]
    usage = chunks[-1].get("usage") or {}
    call.outcome = "ok" if usage.get("completion_tokens") == call.output else "failed"
    call.prompt = usage.get("prompt_tokens", 0)
    call.cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
    return "".join(choice["text"] for chunk in chunks for choice in chunk.get("choices", ()))


async def load(url, scenario, rate, seconds, seed, patience=PATIENCE, piece=_piece, whole=False):
    """The calls after the warm-up. Unless `whole`, no turn begins once the time is up."""
    calls, salt = [], secrets.token_hex(4)
    plan = scenario.sessions(rate, seconds, seed)
    began = time.monotonic()

    async def converse(http, at, session):
        await asyncio.sleep(began + at - time.monotonic())
        text = ""
        for turn in session.turns:
            text += "".join(piece(f"{salt} {name}", tokens) for name, tokens in turn.pieces)
            calls.append(call := Call(time.monotonic(), 0, turn.output_len, None))
            with contextlib.suppress(TimeoutError, aiohttp.ClientError):
                async with asyncio.timeout(patience):
                    text += await _ask(http, url, text, call) + " "
            if call.outcome != "ok" or (time.monotonic() > began + seconds and not whole):
                return

    unlimited = {"connector": aiohttp.TCPConnector(limit=0), "timeout": aiohttp.ClientTimeout()}
    async with aiohttp.ClientSession(**unlimited) as http:
        await asyncio.gather(*(converse(http, at, session) for at, _, session in plan))
    for call in calls:
        call.at -= began
    return calls if whole else measured(calls, seconds)


def _file(folder, name, **keys):
    roles = {role: {"count": count} for role, count in SPLIT.items()}
    host = {"engine": "simulated", "args": ENGINE, "router": {"port": 0}}
    return harness.write_topology(folder, name, model="m", **roles, **host, **keys)


@contextlib.asynccontextmanager
async def supervised(path):
    try:
        yield (await asyncio.to_thread(harness.pdserve, "up", path, "--detach"))["router_url"]
    finally:
        await asyncio.to_thread(harness.pdserve, "down", "--name", path.stem, "--force")


@contextlib.asynccontextmanager
async def _by_hand(folder):
    with await asyncio.to_thread(harness.ByHand, _file(folder, "hand", gateway=False)) as hand:
        await asyncio.to_thread(hand.start_workers)
        hand.start_router(skip_sglang_import=True)
        await asyncio.to_thread(harness.first_token, hand.url, "m")
        yield hand.url


async def _sustainable(url, scenario, guess, seconds, seed):
    """Four trials, so it is known to about 5% if the guess is near."""
    low, high, rate = 0, math.inf, guess
    for _ in range(4):
        calls = await load(url, scenario, rate, seconds, seed)
        passed = sum(call.within(scenario) for call in calls) >= 0.95 * len(calls)
        low, high = (rate, high) if passed else (low, rate)
        rate = low * 1.2 if math.isinf(high) else math.sqrt(low * high) if low else high / 1.2
    return low


async def conversations(folder, seed, seconds):
    scenario = SCENARIOS["conversations"]
    guess = functools.partial(asyncio.to_thread, sustainable, scenario, SPLIT, 12, seconds=seconds)
    guesses = [await guess(policy=policy) for policy in ("ours", "random")]
    async with supervised(_file(folder, "ours")) as url, _by_hand(folder) as router:
        pairs = zip((url, router), guesses, strict=True)
        searches = (_sustainable(each, scenario, rate, seconds, seed) for each, rate in pairs)
        ours, theirs = await asyncio.gather(*searches)
    print(f"conversations: {ours:.3g}/s; sglang-router's default {theirs:.3g}/s", end="; ")
    print(f"{ours / theirs:.2f}x (at least 1.5x)" if theirs else "it sustained no rate tried")


async def overload(folder, seed, seconds):
    scenario = SCENARIOS["summaries"]
    capacity = await asyncio.to_thread(sustainable, scenario, SPLIT, 10, seed=seed)
    print(f"summaries: capacity {capacity:.3g}/s, as found in virtual time")

    async def series(words, url, factors, seconds, good):
        for factor in factors:
            calls = await load(url, scenario, factor * capacity, seconds, seed)
            line = f"  {words}, {factor:g}x: {sum(map(good, calls)) / span(seconds):.3g}/s"
            if len(waits := [c.duration for c in calls if c.outcome == "refused"]) > 1:
                p99 = 1000 * statistics.quantiles(waits, n=100, method="inclusive")[-1]
                line += f"; {len(waits) / len(calls):.1%} refused, p99 in {p99:.0f} ms"
            print(line, flush=True)

    def timely(call):
        return call.within(scenario)

    def finished(call):
        return call.outcome == "ok"

    async def patient():
        async with supervised(_file(folder, "patient")) as url:
            await series("no slo, finished", url, (1.1, 2, 3, 10), 1.5 * seconds, finished)

    async def timed():
        slo = {"ttft": scenario.ttft, "tpot": scenario.tpot}
        async with supervised(_file(folder, "timed", slo=slo)) as url:
            await series("with an slo, within it", url, (0.8, 1.1, 2, 3, 10), seconds / 1.2, timely)
        async with _by_hand(folder) as url:
            await series("sglang-router, finished", url, (1, 3), seconds, finished)

    await asyncio.gather(patient(), timed())


async def measure(parts, seed, seconds):
    print(f"Simulated, on the wall clock, seed {seed}. Clients leave after {PATIENCE:g} s.")
    known = {"conversations": conversations, "overload": overload}
    with harness.scratch() as folder:
        for part in parts or known:
            await known[part](folder, seed, seconds)
