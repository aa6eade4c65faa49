"""What losing the supervisor or init, or an upgrade, costs clients that never retry.

On the simulated engine, but for `--only upgrade --real`. Exits with 1 if anything was lost.
"""

import argparse
import asyncio
import collections
import contextlib
import os
import random
import signal
import subprocess
import sys
import time

import harness
import psutil
import uvloop
import wheels
from arrangements import Deployment, deployed, split
from chores import Chores
from storm import SIGNALS, VICTIMS, Storm
from survival import HEALTH, STEPS, report
from traffic import Traffic, unbroken

KEYS = {"args": STEPS, "transfer": {"backend": "mooncake"}}
INJECTED = ("crash", "stall", "broken-kv", "failing-kv")  # corrupt KV gives wrong text by design


def none_of(name, count):
    harness.verdict(name, count, 0, "")
    return count


def _pids(status):
    return {worker.id: worker.pid for worker in status.workers}


async def _under_fire(folder, faults, seed):
    rng, counts, restarted = random.Random(seed), collections.Counter(), set()
    async with deployed(folder, "gateway", **split(2, 2), **KEYS) as up:
        cases, storm, chores = await unbroken(up.url, rng, 128), Storm(up, rng), Chores(up, rng)
        async with Traffic(up.url, cases, 10).flowing() as traffic, chores.going_on():
            for number in range(faults):
                await storm.victims("supervisor")
                await asyncio.sleep(rng.uniform(0, 2))
                status = await up.status()
                counts["in a change"] += bool(status.changes)
                counts["in a batch"] += chores.in_batch
                restarted |= {(p.id, p.restarts) for p in status.processes if p.restarts}
                await storm.strike("supervisor", list(SIGNALS)[number % 2])
        await storm.healed()
        restarted |= {(p.id, p.restarts) for p in (await up.status()).processes if p.restarts}
        case = f"{storm.done.total()} faults {dict(counts)}, beside {dict(chores.done)}"
        lost = report(up, case, traffic.tally)
        if restarted or chores.troubles:
            print(f"restarted: {sorted(restarted)}", *chores.troubles, sep="\n")
            harness.keep_evidence(up.name)
        return lost, len(restarted), chores.bad_rows, len(chores.troubles)


async def supervisor(folder, options):
    """Init waits before it replaces a supervisor that did not last, so several run at once."""
    count = options.deployments
    shares = [len(range(number, options.faults, count)) for number in range(count)]
    runs = (_under_fire(folder, share, options.seed + n) for n, share in enumerate(shares))
    totals = map(sum, zip(*await asyncio.gather(*runs), strict=True))
    names = ("requests lost", "healthy processes restarted", "rows lost, doubled or wrong")
    return sum(map(none_of, (*names, "changes and batches that ended otherwise"), totals))


async def takeover(folder, options):
    async with deployed(folder, "gateway", **split(4, 4), **KEYS) as up:
        before, times = await up.whole(), []
        for number in range(options.kills):
            await asyncio.sleep(11 if number else 0)  # or init takes it for a crash loop
            pid, began = (await up.status()).supervisor_pid, time.monotonic()
            os.kill(pid, signal.SIGKILL)
            while (await up.status()).supervisor_pid in (pid, None):
                await asyncio.sleep(0.01)
            times.append(time.monotonic() - began)
        harness.verdict("kill to status at 8 workers, the slowest", max(times), 3, " s")
        changed = _pids(before).items() - _pids(await up.whole()).items()
        return none_of("workers restarted", len(changed))


def _kill_init(up, folder, moment, with_supervisor):
    """Returns the orphans, and the seconds that it took to be ready if it got so far."""
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    began, ready = time.monotonic(), None
    argv = [harness.PDSERVE, "up", up.write(), "--reset"]
    with subprocess.Popen(argv, cwd=folder, **quiet) as root:
        try:
            while time.monotonic() - began < (moment or 120) and (moment or not ready):
                if not ready and harness.is_ready(up.name, root.pid):
                    ready = time.monotonic() - began
                    harness.pdserve("scale", "--name", up.name, "--decode", 3, "--no-wait")
                time.sleep(0.02)
            assert root.poll() is None, "it ended by itself"
            assert moment or harness.working_in(folder) - {psutil.Process(root.pid)}
            for child in psutil.Process(root.pid).children() if with_supervisor else ():
                with contextlib.suppress(psutil.NoSuchProcess):
                    if "pdserve.cli.supervise" in child.cmdline():
                        child.kill()
        finally:
            root.kill()
    with contextlib.suppress(TimeoutError):
        harness.wait_for(lambda: not harness.working_in(folder), timeout=15)
    orphans = harness.working_in(folder)
    for orphan in orphans:
        with contextlib.suppress(psutil.NoSuchProcess):
            print(f"orphan of a kill at {moment} s: {orphan.cmdline()}")
            orphan.kill()
    return len(orphans), ready


async def init(folder, options):
    """From the first moment of `up`, through the start, into a scale-up."""
    rng, up = random.Random(options.seed), Deployment(folder, "gateway", split(2, 2) | KEYS)
    orphans, start = await asyncio.to_thread(_kill_init, up, folder, None, False)
    for number in range(1, options.init_kills):
        moment = rng.uniform(0.01, 1.6 * start)
        orphans += (await asyncio.to_thread(_kill_init, up, folder, moment, number % 2))[0]
    return none_of(f"orphans of {options.init_kills} kills", orphans)


async def upgrade(folder, options):
    old, new = await asyncio.to_thread(wheels.build_two, folder, options.upgrade_from)
    keys, cases, rate = split(2, 2) | KEYS, 128, 40
    if options.real:
        model = {"model": harness.REAL_MODEL, "name": "m", "device": "cpu", "engine": None}
        keys, cases, rate = split(1, 1) | model | {"args": "--dtype float32"}, 4, 0.3
    with wheels.site(folder) as install:
        versions = [await asyncio.to_thread(install, old)]
        async with deployed(folder, "gateway", **keys) as up:
            before = await up.whole()
            cases = await unbroken(up.url, random.Random(options.seed), cases, tokens=(16, 32))
            async with Traffic(up.url, cases, rate, patience=120).flowing() as traffic:
                await traffic.reach(4)
                versions.append(await asyncio.to_thread(install, new))
                for name in ("supervisor", "gateway"):
                    await asyncio.to_thread(harness.pdserve, "restart", name, "--name", up.name)
                await traffic.reach(traffic.sent + 4)
            after = await up.whole()
            lost = report(up, " to ".join(versions), traffic.tally)
    assert versions[0] != versions[1]
    assert before.supervisor_pid != after.supervisor_pid
    assert before.gateway.pid != after.gateway.pid
    print(f"{after.engine} workers' pids: {_pids(before)}, then {_pids(after)}")
    changed = _pids(before).items() - _pids(after).items()
    return none_of("requests lost", lost) + none_of("workers restarted", len(changed))


async def soak(folder, options):
    """A fault may roll a change back, so those are only counted."""
    rng, end = random.Random(options.seed), time.monotonic() + 60 * options.soak
    timers = {"health": HEALTH | {"hang": 4, "interval": 2}, "timeouts": {"proof": 8}}
    async with deployed(folder, "gateway", **split(2, 2), **KEYS, **timers) as up:
        cases, storm = await unbroken(up.url, rng, 128, tokens=(4, 200)), Storm(up, rng)
        chores = Chores(up, rng, restarts=True)
        faults = [(kind, how) for kind in VICTIMS for how in SIGNALS]
        faults += [(role, how) for role in ("prefill", "decode") for how in INJECTED]
        async with Traffic(up.url, cases, 5, patience=60).flowing() as traffic, chores.going_on():
            while time.monotonic() < end:
                await asyncio.sleep(rng.uniform(0, 12))
                kind, how = rng.choice(faults)
                if await storm.victims(kind, wait=False):
                    await storm.strike(kind, how)
        await storm.healed()
        print(f"faults: {dict(storm.done)}", f"beside: {dict(chores.done)}", sep="\n")
        print(f"{len(chores.troubles)} changes or batches ended otherwise", *chores.troubles[:9])
        lost = report(up, f"{options.soak:g} minutes, {storm.done.total()} faults", traffic.tally)
    return none_of("requests lost", lost) + none_of("rows lost, doubled or wrong", chores.bad_rows)


PARTS = {part.__name__: part for part in (supervisor, takeover, init, upgrade)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=PARTS, default=list(PARTS))
    add("--seed", type=int, default=1)
    add("--faults", type=int, default=200, help="supervisor")
    add("--deployments", type=int, default=4, help="supervisor: they share the faults")
    add("--kills", type=int, default=3, help="takeover")
    add("--init-kills", type=int, default=10, help="init")
    add("--upgrade-from", default="HEAD", metavar="COMMIT", help="upgrade: to the working tree")
    add("--real", action="store_true", help="upgrade: on SGLang")
    add("--soak", type=float, metavar="MINUTES", help="every fault and change, and no other part")
    options = parser.parse_args()
    lost = 0
    for part in [soak] if options.soak else map(PARTS.get, options.only):
        with harness.part(part.__name__) as folder:
            lost += uvloop.run(part(folder, options))
    sys.exit(bool(lost))


if __name__ == "__main__":
    main()
