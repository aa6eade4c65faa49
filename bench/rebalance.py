"""Automatic rebalancing against every fixed split of 8 workers, on the simulated engine.

All deployments run at once and get the same requests at the same moments. Steps are slow, so that
this machine's cores are not what limits them.
"""

import argparse
import asyncio
import contextlib
import random
import time
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import harness

import pdserve
from pdserve.topology.document import from_document

WORKERS = 8
TIMING = {"sim-step-ms": 100, "sim-prefill-ms": 2, "sim-decode-ms": 1, "max-running-requests": 8}
BOUNDS = {"window": 5, "cooldown": 2}
LONG_PROMPTS, LONG_ANSWERS = (250, 8), (5, 40)  # tokens in and out
TTFT, TPOT, GIVE_UP = 3.0, 0.15, 10.0  # seconds


def deployment(prefills, rebalance):
    keys = {"prefill": {"count": prefills}, "decode": {"count": WORKERS - prefills}}
    keys |= {"model": "m", "engine": "simulated", "transfer": {"backend": "mooncake"}}
    keys |= {"router": {"port": 0, "args": "--policy round_robin"}, "rebalance": rebalance}
    keys["gateway"] = False  # requests that stay where they were sent show the split alone
    return pdserve.serve(from_document(keys | {"args": TIMING | {"chunked-prefill-size": 500}}))


def arrivals(rng, rate, seconds, shape_at):
    at = 0
    while (at := at + rng.expovariate(rate)) < seconds:
        yield at, *shape_at(at)


async def meets_objectives(session, url, due, words, tokens):
    await asyncio.sleep(due - time.monotonic())
    body = {
        "model": "m",
        "prompt": f"{random.random()} " + "a " * (words - 1),
        "max_tokens": tokens,
        "stream": True,
    }
    stamps = []
    with contextlib.suppress(TimeoutError, aiohttp.ClientError):
        async with (
            asyncio.timeout(GIVE_UP) as patience,
            session.post(f"{url}/v1/completions", json=body) as reply,
        ):
            async for line in reply.content:
                if b'"text"' in line:
                    patience.reschedule(None)
                    stamps.append(time.monotonic())
    whole = len(stamps) == tokens
    return whole and stamps[0] - due <= TTFT and (stamps[-1] - stamps[0]) / (tokens - 1) <= TPOT


async def play(traffic):
    """How many requests met the objectives, for each URL."""
    start = time.monotonic() + 1
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:

        async def one(url, requests):
            each = (meets_objectives(session, url, start + at, *shape) for at, *shape in requests)
            return sum(await asyncio.gather(*each))

        return await asyncio.gather(*(one(url, requests) for url, requests in traffic))


def run(cases):
    """Each case is a deployment and its requests. Gives the good requests and the moves of each."""
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(2) as pool:
        running = list(pool.map(stack.enter_context, (each for each, _ in cases)))
        good = asyncio.run(play([(each.router_url, requests) for each, requests in cases]))
        events = [each.admin.events(10_000) for each in running]
    moves = [[e.cause for e in own if e.cause.startswith("rebalancing")] for own in events]
    return list(zip(good, moves, strict=True))


def swinging(rng, phase):
    def shape_at(at):
        return LONG_ANSWERS if at // phase % 2 else LONG_PROMPTS

    requests = list(arrivals(rng, 8, 4 * phase, shape_at))
    fixed = [(deployment(count, False), requests) for count in range(1, WORKERS)]
    *results, (good, moves) = run([*fixed, (deployment(WORKERS // 2, BOUNDS), requests)])
    for count, (met, _) in enumerate(results, 1):
        print(f"fixed {count}P{WORKERS - count}D: {met} of {len(requests)} met the objectives")
    print(f"rebalanced: {good} of {len(requests)}, with {len(moves)} moves", *moves, sep="\n  ")
    ratio = good / max(met for met, _ in results)
    print(f"goodput: {ratio:.2f}x (target >= 1.3x): {'met' if ratio >= 1.3 else 'MISSED'}")


def steady(rng, seconds):
    """An even mix on 4P4D, from light load to overload."""
    rates = (3, 6, 8, 16)

    def mixed(_):
        return rng.choice((LONG_PROMPTS, LONG_ANSWERS))

    cases = [(deployment(4, BOUNDS), list(arrivals(rng, rate, seconds, mixed))) for rate in rates]
    for rate, (_, requests), (good, moves) in zip(rates, cases, run(cases), strict=True):
        print(f"steady at {rate}/s: {good} of {len(requests)} met, {len(moves)} moves", *moves)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--phase", type=float, default=90, help="seconds between swings")
    parser.add_argument("--only", choices=["swinging", "steady"])
    options = parser.parse_args()
    with harness.scratch():
        if options.only != "steady":
            swinging(random.Random(0), options.phase)
        if options.only != "swinging":
            steady(random.Random(0), options.phase)
