"""The simulated engine's own scheduler in virtual time, so that a trial takes under a second.

HTTP and the router are left out: requests go to the workers of each role in turn.
"""

import asyncio
import collections
import itertools
import selectors
from types import SimpleNamespace

from pdserve.bench.client.messages import Batch
from pdserve.bench.client.record import RECORD
from pdserve.bench.tally import Tally
from pdserve.bench.tuning import judging
from pdserve.bench.workload.sessions import sessions
from pdserve.child.simulated import settings
from pdserve.child.simulated.scheduler import Job, Scheduler


class _Skipper(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout=None):
        self.now += timeout
        return []


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self):
        super().__init__(_Skipper())

    def time(self):
        return self._selector.now


class _Prompt(int):
    """A length with no tokens to take the checksum of."""

    def __len__(self):
        return int(self)

    def __iter__(self):
        return iter(())


class _Job(Job):
    def step(self):
        self.made += 1
        if self.made in (1, self.wanted):
            self.output.put_nowait(None)


def trial(layout, workload, slo, args):
    """Judged, and cut short, by the code that `tune` uses."""
    with asyncio.Runner(loop_factory=_Loop) as runner:
        return runner.run(_trial(layout, workload, slo, args))


async def _trial(layout, workload, slo, args):
    now = asyncio.get_running_loop().time
    workers, tasks = {}, []
    for role, (count, tp) in layout.every_role().items():
        words = f"--model-path m --served-model-name m --port 1 --tp-size {tp} {args}".split()
        chosen = settings.parse(words)
        chosen.mode = role
        workers[role] = [Scheduler(chosen, SimpleNamespace(stalled=False)) for _ in range(count)]
        tasks += [asyncio.create_task(each.run()) for each in workers[role]]
    turn_of = {role: itertools.cycle(each) for role, each in workers.items()}
    records = bytearray()

    async def serve(at, turn):
        job = _Job(_Prompt(turn.input_len), turn.output_len)
        worker = next(turn_of["decode" if layout.split else "direct"])
        prefill = next(turn_of["prefill"], None)
        await worker.admit(job)
        if prefill:  # in the order of the engine's `_send` and `_receive`
            await prefill.admit(first := _Job(job.prompt, 1))
            prefill.compute(first)
            await first.output.get()
            await asyncio.sleep(turn.input_len * chosen.sim_transfer_ms / 1000)
            prefill.release(first)
            job.prefilled = turn.input_len
            job.step()
        worker.compute(job)
        await job.output.get()
        ttft = now() - at
        await job.output.get()
        worker.release(job)
        times, lengths = (1000 * ttft, 1000 * (now() - at)), (turn.input_len, turn.output_len)
        records.extend(RECORD.pack(turn.number, at, 0, *times, *lengths, 0, *lengths, 0, 0))

    async def arrive():
        for session in sessions(workload):
            await asyncio.sleep(session.at - now())
            tasks.append(asyncio.create_task(serve(session.at, session.turns[0])))

    tasks.append(asyncio.create_task(arrive()))
    tally, queued, planned = Tally(), collections.Counter(), workload.requests
    while tally.finished < planned and not judging.lost(tally.records(), slo, planned):
        await asyncio.sleep(0.5)
        tally.add(0, Batch(records=records.copy()))
        records.clear()
        for role, each in workers.items():
            queued[role] += sum(worker.load()["num_waiting_reqs"] for worker in each)
    return judging.judge(layout, workload.rate, tally.records(), slo, planned, queued)
