"""The gateway's own admission before the simulated engine's own scheduler, in virtual time.

HTTP is left out. The stock policies here are models of the routers', not the routers.
"""

import asyncio
import collections
import hashlib
import itertools
import math
import random
from dataclasses import dataclass
from types import SimpleNamespace

from virtual_cluster import _Loop

from pdserve.child.simulated import settings
from pdserve.child.simulated.scheduler import Job, Scheduler
from pdserve.gateway.flow import prompts
from pdserve.gateway.flow.admission import TICK, ModelAdmission
from pdserve.gateway.flow.prefixes import PrefixIndex
from pdserve.gateway.flow.ticket import ClientClass, Ticket
from pdserve.gateway.workers import WorkerLife
from pdserve.status import gateway as wire

STOCK = ("least_requests", "cache_aware", "round_robin", "power_of_two", "random")
_WARM_UP = 0.25  # of a run


@dataclass
class Call:
    at: float
    prompt: int
    output: int
    client: ClientClass
    outcome: str = "left"  # or "ok" or "refused"
    ttft: float = math.inf
    duration: float = math.inf
    cached: int = 0

    def within(self, scenario):
        tpot = (self.duration - self.ttft) / max(1, self.output - 1)
        return self.outcome == "ok" and self.ttft <= scenario.ttft and tpot <= scenario.tpot


class _Text(str):
    """A character stands for a token, and there are none to take the checksum of."""

    __slots__ = ()

    def __iter__(self):
        return iter(())


class _Job(Job):
    reply = ""

    def step(self):
        self.made += 1
        if self.made in (1, self.wanted):
            self.output.put_nowait(None)

    def computed(self):
        return self.prompt + self.reply[: self.made - 1]


def _piece(name, tokens):
    return hashlib.blake2b(name.encode(), digest_size=8).hexdigest().ljust(tokens, ".")[:tokens]


class _Stock:
    """`cache_aware` has the routers' default thresholds, and leaves decodes to the fewest."""

    def __init__(self, policy, lives):
        self._policy, self._random = policy, random.Random(0)
        self._roles = collections.defaultdict(list)
        for life in lives:
            self._roles[life.worker.role].append(life)
        self._turns = {role: itertools.cycle(each) for role, each in self._roles.items()}
        self._open, self._seen = collections.Counter(), collections.defaultdict(PrefixIndex)

    async def enter(self, ticket):
        last = self._random.choice([*self._roles["decode"], *self._roles["direct"]])
        roles = ["direct"] if last.worker.role == "direct" else ["prefill", "decode"]
        ticket.path = tuple(self._pick(role, ticket.prompt) for role in roles)
        self._open.update(ticket.path)
        return True

    def _pick(self, role, prompt):
        lives = self._random.sample(self._roles[role], len(self._roles[role]))
        if self._policy in ("random", "round_robin"):
            return lives[0] if self._policy == "random" else next(self._turns[role])
        least = min(
            lives[:2] if self._policy == "power_of_two" else lives, key=self._open.__getitem__
        )
        if self._policy != "cache_aware" or role == "decode":
            return least
        best = max(lives, key=lambda life: self._seen[life].match(prompt))
        low, high = self._open[least], max(self._open[life] for life in lives)
        uneven = high - low > 64 and high > 1.5 * low
        chosen = best if self._seen[best].match(prompt) > 0.3 and not uneven else least
        self._seen[chosen].add(prompt, 1 << 26)
        return chosen

    def prefilled(self, ticket):
        if len(ticket.path) == 2:
            self._open[ticket.path[0]] -= 1
        ticket.prefilled = 0

    def leave(self, ticket, _):
        self._open.subtract(ticket.path if ticket.prefilled is None else ticket.path[-1:])

    async def run(self):
        pass


class _Ours:
    def __init__(self, model, lives):
        self._admission = ModelAdmission(model, wire.Limits().queue)
        self._lives, self._waiting = lives, {}
        self._now = asyncio.get_running_loop().time

    async def enter(self, ticket):
        if self._admission.arrive(ticket, self._lives, self._now()):
            return False
        if not ticket.path:
            turn = self._waiting[ticket] = asyncio.Event()
            await turn.wait()
        return True

    def prefilled(self, ticket):
        self._admission.prefilled(ticket, self._now())
        self._release()

    def leave(self, ticket, call):
        self._admission.end(ticket, self._now())
        if call.outcome == "ok":
            self._admission.answered(ticket, self._now(), call.prompt, call.output)
        elif call.outcome == "left":
            self._admission.abandoned(ticket, self._now())
        self._release()

    def _release(self):
        for ticket in self._admission.release(self._lives, self._now()):
            self._waiting.pop(ticket).set()

    async def run(self):
        while True:
            await asyncio.sleep(TICK)
            self._admission.tick(self._lives, self._now())
            self._release()


class _Cluster:
    def __init__(self, scenario, layout, policy, slo, patience, streamed):
        self.calls, self.engines = [], {}
        self._settings = {}
        for role, count in layout.items():
            words = f"--model-path m --served-model-name m --port 1 {scenario.engine}".split()
            chosen = self._settings[role] = settings.parse(words)
            chosen.mode = role
            for number in range(count):
                known = {"life": 0, "model": "m", "url": "", "state": "serving"}
                life = WorkerLife(wire.Worker(id=f"{role}-{number}", role=role, **known))
                life.load.slots = chosen.max_running_requests
                life.load.kv_tokens = chosen.max_total_tokens
                self.engines[life] = Scheduler(chosen, SimpleNamespace(stalled=False))
        limits = {"ttft": scenario.ttft, "tpot": scenario.tpot} if slo else {}
        model, lives = wire.Model(name="m", state="serving", **limits), list(self.engines)
        self.front = _Ours(model, lives) if policy == "ours" else _Stock(policy, lives)
        self._patience, self._streamed = patience, streamed
        self._now = asyncio.get_running_loop().time

    async def converse(self, place, session, client):
        text = ""
        for turn in session.turns:
            names = f"{place} {session.lap}"
            text += "".join(_piece(f"{names} {name}", tokens) for name, tokens in turn.pieces)
            job = _Job(_Text(text), turn.output_len)
            job.reply = _piece(f"{names} reply {turn.number}", turn.output_len)
            self.calls.append(call := Call(self._now(), len(text), turn.output_len, client))
            outline = prompts.of_text(text.encode("utf-32"), turn.output_len)
            ticket = Ticket(outline, call.at, client, streamed=self._streamed)
            ticket.progress = lambda job=job: job.made
            try:
                async with asyncio.timeout(self._patience):
                    admitted = await self.front.enter(ticket)
                    if admitted:
                        await self._serve(ticket, job, call)
                call.outcome = "ok" if admitted else "refused"
            except TimeoutError:
                pass
            self.front.leave(ticket, call)
            if call.outcome != "ok":
                return
            text += job.reply

    async def _serve(self, ticket, job, call):
        """In the order of the engine's `_send` and `_receive`."""
        prefill, worker = self.engines[ticket.path[0]], self.engines[ticket.path[-1]]
        first = job if prefill is worker else _Job(job.prompt, 1)
        try:
            await worker.admit(job)
            if prefill is not worker:
                await prefill.admit(first)
                prefill.compute(first)
                await first.output.get()
                await asyncio.sleep(call.prompt * self._settings["prefill"].sim_transfer_ms / 1000)
                prefill.release(first)
                job.prefilled = call.prompt
                job.step()
            worker.compute(job)
            await job.output.get()
            call.ttft, call.cached = self._now() - call.at, first.cached
            if ticket.streamed or prefill is not worker:
                self.front.prefilled(ticket)
            if job.wanted > 1:
                await job.output.get()
            call.duration = self._now() - call.at
        finally:
            prefill.release(first)
            worker.release(job)


def run(
    scenario,
    layout,
    rate,
    *,
    policy="ours",
    seed=0,
    seconds=60,
    slo=False,
    patience=600,
    streamed=True,
    clients=None,
    hopeless=None,
):
    """The calls that arrived after the warm-up, or None as soon as `hopeless(calls)`.

    `clients` has a class for each part of the scenario.
    """

    async def go():
        cluster = _Cluster(scenario, layout, policy, slo, patience, streamed)
        parts = (cluster.front, *cluster.engines.values())
        background, talks = [asyncio.create_task(each.run()) for each in parts], []

        for at, place, session in scenario.sessions(rate, seconds, seed):
            await asyncio.sleep(at - asyncio.get_running_loop().time())
            client = clients[place] if clients else ClientClass()
            talks.append(asyncio.create_task(cluster.converse(place, session, client)))
            if hopeless and not len(talks) % 50 and hopeless(measured(cluster.calls, seconds)):
                return None
        await asyncio.gather(*talks)
        assert not any(task.done() and task.exception() for task in background)
        return measured(cluster.calls, seconds)

    with asyncio.Runner(loop_factory=_Loop) as runner:
        return runner.run(go())


def measured(calls, seconds):
    return [call for call in calls if _WARM_UP * seconds <= call.at < seconds]


def span(seconds):
    """Of the calls that a run returns."""
    return (1 - _WARM_UP) * seconds


def sustains(scenario, layout, rate, *, seconds=60, **how):
    def hopeless(calls):
        missed = sum(call.outcome != "left" and not call.within(scenario) for call in calls)
        return missed > 0.06 * rate * span(seconds)

    calls = run(scenario, layout, rate, seconds=seconds, hopeless=hopeless, **how)
    return bool(calls) and sum(call.within(scenario) for call in calls) >= 0.95 * len(calls)


def sustainable(scenario, layout, guess, *, or_more=False, **how):
    """The highest rate with 95% within the SLO, to 1.5%. With `or_more`, 0 if below `guess`."""
    low, high, rate = 0, math.inf, guess
    while high > 1.015 * low and rate > guess / 50:
        if sustains(scenario, layout, rate, **how):
            low = rate
        elif or_more and not low:
            break
        else:
            high = rate
        rate = low * 1.25 if math.isinf(high) else math.sqrt(low * high) if low else high / 1.25
    return low
