"""Kills and freezes at seeded moments. They overlap, as long as each worker keeps a peer."""

import asyncio
import collections
import os
import signal

from injection import inject

SIGNALS = {"killed": signal.SIGKILL, "frozen": signal.SIGSTOP}


def _workers(role):
    def victims(status, struck):
        serving = [w for w in status.workers if w.role == role and w.state == "ready"]
        pids = [worker.pid for worker in serving if worker.pid not in struck]
        return pids if len(pids) > 1 else []

    return victims


def _router(status, struck):
    router = status.router
    return [router.pid] if router.state == "ready" and router.pid not in struck else []


def _supervisor(status, struck):
    return list({status.supervisor_pid} - {None, *struck})


# Each kind of victim: its share of the faults, and the pids that may be struck now.
VICTIMS = {
    "prefill": (2, _workers("prefill")),
    "decode": (2, _workers("decode")),
    "router": (1, _router),
    "supervisor": (1, _supervisor),
}


class Storm:
    def __init__(self, up, rng):
        self.done = collections.Counter()
        self._up, self._rng = up, rng
        self._struck = set()

    async def victims(self, kind, *, wait=True):
        """The pids of that kind which can be spared."""
        async with asyncio.timeout(120):
            while True:
                self._status = await self._up.status()
                if (pids := VICTIMS[kind][1](self._status, self._struck)) or not wait:
                    return pids
                await asyncio.sleep(0.1)

    async def strike(self, kind, how):
        """`how` is one of `SIGNALS`, or a fault of the simulated engine."""
        draw, pids = self._rng.random(), await self.victims(kind)
        pid = pids[int(draw * len(pids))]
        try:
            if how in SIGNALS:
                os.kill(pid, SIGNALS[how])
            else:
                url = next(worker.url for worker in self._status.workers if worker.pid == pid)
                await asyncio.to_thread(inject(how), pid, url, None)
        except OSError:
            return  # a change has just ended it
        self._struck.add(pid)
        self.done[f"{kind} {how}"] += 1

    async def rage(self, traffic, requests, faults, kinds):
        """Each fault is due at a request's number. One that must wait holds up only its kind."""
        deck = [(k, how) for k in kinds for how in SIGNALS for _ in range(VICTIMS[k][0])]
        plan = []
        while len(plan) < faults:
            plan += self._rng.sample(deck, len(deck))
        moments = sorted(self._rng.sample(range(requests), faults))

        async def pursue(kind):
            for moment, (victim, how) in zip(moments, plan, strict=False):
                if victim == kind:
                    await traffic.reach(moment)
                    await self.strike(kind, how)

        await asyncio.gather(*map(pursue, kinds))
        await traffic.reach(requests)
        await self.healed()

    async def healed(self):
        async with asyncio.timeout(120):
            while True:
                status = await self._up.whole()
                if self._struck.isdisjoint(
                    {status.supervisor_pid, *(p.pid for p in status.processes)}
                ):
                    break
                await asyncio.sleep(0.1)
        self._struck.clear()
