"""Interactive users: the same seeded arrivals each time, and the first token's wait for each."""

import asyncio
import random
import time

import aiohttp


async def _one(session, url, number):
    prompt = f"{number}-{time.time_ns()}"[::-1] + " a" * 511
    body = {"model": "m", "prompt": prompt, "max_tokens": 32, "stream": True}
    sent = time.monotonic()
    async with session.post(f"{url}/v1/completions", json=body, raise_for_status=True) as reply:
        await reply.content.readline()
        waited = time.monotonic() - sent
        await reply.read()
    return waited


async def _all(url, count, rate):
    gaps, due, tasks = random.Random(0), time.monotonic(), []
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        for number in range(count):
            tasks.append(asyncio.create_task(_one(session, url, number)))
            due += gaps.expovariate(rate)
            await asyncio.sleep(due - time.monotonic())
        return await asyncio.gather(*tasks)


def first_token_waits(url, count=300, rate=6):
    return asyncio.run(_all(url, count, rate))
