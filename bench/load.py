"""Traffic for the fault benchmarks, sent from a thread of its own."""

import asyncio
import itertools
import threading
import time
from typing import NamedTuple

import aiohttp

from pdserve.child.simulated import tokens


class Result(NamedTuple):
    sent: float
    done: float
    ok: bool


def simulated_answer(prompt, count):
    kv, made = tokens.absorb(0, tokens.encode(prompt)), []
    for _ in range(count):
        made.append(tokens.greedy(kv))
        kv = tokens.absorb(kv, made[-1:])
    return tokens.decode(made)


class Load:
    """Open loop at `rate` a second, or closed loop with `clients`.

    A request fails on an error, a time-out or, from the simulated engine, wrong text.
    """

    def __init__(self, url, *, rate=0, clients=0, words=8, count=16, timeout=5, check_text=True):
        self.results = []
        self._url, self._rate, self._clients = f"{url}/v1/completions", rate, clients
        self._words, self._count, self._check_text = words, count, check_text
        self._timeout = aiohttp.ClientTimeout(total=timeout)
        self._numbers = itertools.count()
        self._over = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._run()))

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._over.set()
        self._thread.join()

    @property
    def failed(self):
        return [result for result in self.results if not result.ok]

    async def _one(self, session):
        # Different from the first character on, so that the router spreads them.
        prompt = f"{next(self._numbers)}"[::-1] + f"-{time.time_ns() % 997}" + " a" * self._words
        body = {"model": "m", "prompt": prompt, "max_tokens": self._count, "ignore_eos": True}
        sent = time.monotonic()
        try:
            async with session.post(self._url, json=body, raise_for_status=True) as reply:
                text = (await reply.json())["choices"][0]["text"]
            ok = not self._check_text or text == simulated_answer(prompt, self._count)
        except (aiohttp.ClientError, TimeoutError, KeyError):
            ok = False
        self.results.append(Result(sent, time.monotonic(), ok))

    async def _client(self, session):
        while not self._over.is_set():
            await self._one(session)

    async def _run(self):
        connector = aiohttp.TCPConnector(limit=0)
        async with (
            aiohttp.ClientSession(connector=connector, timeout=self._timeout) as session,
            asyncio.TaskGroup() as group,
        ):
            for _ in range(self._clients):
                group.create_task(self._client(session))
            due = time.monotonic()
            while self._rate and not self._over.is_set():
                group.create_task(self._one(session))
                due += 1 / self._rate
                await asyncio.sleep(due - time.monotonic())
