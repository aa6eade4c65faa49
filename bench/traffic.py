"""Requests whose every reply is held to that of an unbroken run."""

import asyncio
import collections
import contextlib
import itertools
import time

import harness
from client import Client, completion

_MOST_OPEN = 128


class Tally:
    def __init__(self):
        self.counts = collections.Counter()
        self.examples = []
        self.pause = 0.0  # the longest in a reply that was right

    def add(self, reply, expected):
        try:
            got = reply.answer()
            kind, why = ("right", "") if got == expected else ("wrong", f"{got}, not {expected}")
        except ValueError as error:
            kind, why = "hung" if reply.trouble == "hung" else "failed", error
        self.counts[kind] += 1
        if kind == "right":
            self.pause = max(self.pause, reply.pause)
        elif self.counts[kind] <= 3:
            sent = time.gmtime(time.time() - (time.monotonic() - reply.sent))
            self.examples.append(f"{kind}: {reply.id} sent {time.strftime('%T', sent)} UTC: {why}")

    @property
    def lost(self):
        return self.counts.total() - self.counts["right"]

    def __str__(self):
        kinds = ", ".join(f"{self.counts[kind]} {kind}" for kind in ("failed", "hung", "wrong"))
        return f"{self.counts.total():,} requests, {kinds}; longest pause {self.pause:.2f} s"


async def unbroken(url, rng, count, tokens=(4, 12)):
    """Requests with their answers. Half are streamed, and half of each kind are chats."""
    requests = []
    for number in range(count):
        words = " ".join(f"w{rng.getrandbits(24)}" for _ in range(rng.randint(3, 12)))
        kind = {"stream": number % 2 == 0, "chat": number % 4 > 1}
        requests.append(completion(words, rng.randint(*tokens), **kind))
    answers = []
    with Client(url, patience=120) as client:
        for at in range(0, count, 64):
            replies = await asyncio.gather(*map(client.ask, requests[at : at + 64]))
            answers += [reply.answer() for reply in replies]
    assert len({answer.text for answer in answers}) > count / 2, "replies could be mixed up unseen"
    return list(zip(requests, answers, strict=True))


class Traffic:
    """Sends `cases` in turn at `rate` a second, or slower if the machine cannot keep up.

    Open requests hold the next ones back, or a busy machine would drown in them.
    """

    def __init__(self, url, cases, rate, patience=20):
        self.tally = Tally()
        self.sent = 0
        self._url, self._cases, self._rate, self._patience = url, cases, rate, patience
        self._room = asyncio.Semaphore(_MOST_OPEN)

    async def reach(self, count):
        await harness.until(lambda: self.sent >= count)

    @contextlib.asynccontextmanager
    async def flowing(self):
        """Leaving waits for the open requests."""
        with Client(self._url, self._patience) as client:
            async with asyncio.TaskGroup() as group:
                sender = group.create_task(self._send(client, group))
                yield self
                sender.cancel()

    async def _send(self, client, group):
        due = time.monotonic()
        for case in itertools.cycle(self._cases):
            await self._room.acquire()
            group.create_task(self._ask(client, *case))
            self.sent += 1
            due = max(due + 1 / self._rate, time.monotonic() - 0.1)
            await asyncio.sleep(due - time.monotonic())

    async def _ask(self, client, request, expected):
        self.tally.add(await client.ask(request), expected)
        self._room.release()
