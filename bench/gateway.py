"""What the gateway costs, beside smg in the same deployment. On the simulated engine."""

import argparse
import asyncio
import contextlib
import resource
import statistics
import time
from pathlib import Path

import harness
import psutil
import uvloop
from arrangements import deployed, split
from client import Client, Reply, completion
from load import simulated_answer

EVENTS_WANTED = 100_000  # a second
SPARE_FILES = 100  # the gateway keeps 64 back, and probes take a few


@contextlib.asynccontextmanager
async def fronts(folder, arrangement="gateway", **keys):
    """A client and the process of each way in. Both lead to the same workers."""
    async with deployed(folder, arrangement, **keys) as up:
        status = await up.whole()
        with Client(up.url, 60) as ours, Client(status.router.internal_url, 60) as theirs:
            pids = status.gateway.pid, status.router.pid
            processes = dict(zip(("gateway", "smg"), map(psutil.Process, pids), strict=True))
            yield {"gateway": ours, "smg": theirs}, processes, status


def in_turns(names, rounds):
    """In both orders, since a shared machine's speed drifts."""
    for number in range(rounds):
        yield from list(names)[:: -1 if number % 2 else 1]


def cpu_seconds(process):
    return sum(process.cpu_times()[:2])


async def events(folder, options):
    """The engine writes each event by itself, and steps slowly enough for each to be read so."""
    streams, tokens = options.event_streams, 150
    args = f"--sim-step-ms 20 --sim-decode-ms 0 --max-running-requests {streams}"
    async with fronts(folder, **split(1, 1), args=args) as (clients, processes, _):
        for chat in (False, True):
            totals = {name: [0, 0, 0.0, 0.0] for name in clients}
            for name in in_turns(clients, options.rounds):
                asks = [completion(f"{n}", tokens, stream=True, chat=chat) for n in range(streams)]
                used, began = cpu_seconds(processes[name]), time.monotonic()
                replies = await asyncio.gather(*map(clients[name].ask, asks))
                used, took = cpu_seconds(processes[name]) - used, time.monotonic() - began
                assert all(reply.answer().usage[1] == tokens for reply in replies)
                count = sum(b"".join(reply.parts).count(b"\n\n") for reply in replies)
                turn = count, sum(reply.reads for reply in replies), used, took
                totals[name] = [a + b for a, b in zip(totals[name], turn, strict=True)]
            rates = {}
            for name, (count, reads, used, took) in totals.items():
                rates[name] = count / used
                print(
                    f"{'chat' if chat else 'completions'}, {name}: {rates[name]:,.0f} events per "
                    f"CPU-second, at {count / took:,.0f} a second and {count / reads:.2f} to a "
                    f"read; {EVENTS_WANTED:,} a second need {EVENTS_WANTED / rates[name]:.1f} cores"
                )
            harness.at_least("gateway to smg", rates["gateway"] / rates["smg"], 1)
    print("The gateway uses one core at most, so more than 1.0 means faster cores or more hosts.")


async def _first_tokens(clients, processes, count):
    """Medians in ms, of one request at a time."""
    waits = {name: [] for name in clients}
    before = {name: cpu_seconds(process) for name, process in processes.items()}
    for number, name in enumerate(in_turns(clients, count)):
        reply = await clients[name].ask(completion(f"{number} a b c", 2, stream=True))
        assert reply.answer().usage[1] == 2
        waits[name].append(1000 * (reply.first - reply.sent))
    medians = {name: statistics.median(each) for name, each in waits.items()}
    for name, ms in medians.items():
        used = name in before and 1000 * (cpu_seconds(processes[name]) - before[name]) / count
        print(f"  {name}: {ms:.2f} ms" + (f"; its process used {used:.2f} ms each" if used else ""))
    return medians


async def first_token(folder, options):
    args = "--sim-step-ms 0 --sim-decode-ms 0 --sim-prefill-ms 0 --sim-transfer-ms 0"
    async with fronts(folder, direct={}, args=args) as (clients, processes, status):
        with Client(status.workers[0].url) as bare:
            ms = await _first_tokens(clients | {"bare worker": bare}, processes, options.samples)
    harness.verdict(
        "undivided, added to a bare worker", ms["gateway"] - ms["bare worker"], 1, " ms"
    )
    # A split cannot be asked without something in front, so the baseline there is smg.
    for arrangement in ("gateway", "gateway+smg"):
        async with fronts(folder, arrangement, **split(1, 1), args=args) as (clients, processes, _):
            ms = await _first_tokens(clients, processes, options.samples)
        harness.verdict(f"split, {arrangement}, added to smg", ms["gateway"] - ms["smg"], 1, " ms")


async def throughput(folder, options):
    """Twice as many clients as the decode's batch holds, so that it always has a queue."""
    batch, each, tokens = 16, 3, 20
    args = f"--sim-step-ms 10 --max-running-requests {batch}"

    async def ask(client, number):
        for turn in range(each):
            request = completion(f"{number} {turn}", tokens, stream=number % 2 == 0)
            assert (await client.ask(request)).answer().usage[1] == tokens

    async with fronts(folder, **split(1, 1), args=args) as (clients, _, _):
        rates = {name: [] for name in clients}
        for name in in_turns(clients, 2 * options.rounds):
            began = time.monotonic()
            await asyncio.gather(*(ask(clients[name], number) for number in range(2 * batch)))
            rates[name].append(2 * batch * each / (time.monotonic() - began))
    for name, turns in rates.items():
        print(f"{name}: {statistics.fmean(turns):.1f} requests/s +- {statistics.stdev(turns):.1f}")
    harness.at_least("gateway to smg", sum(rates["gateway"]) / sum(rates["smg"]), 0.98)


def _peak_megabytes(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


async def _hold_open(client, count):
    """Returns how many streams failed, before all were open at once and had each gone on."""
    replies, tasks = [], []

    async def have(among, parts):
        for number in among:
            reply, task = replies[number], tasks[number]
            await harness.until(lambda r=reply, t=task: len(r.parts) >= parts(r) or t.done())

    for number in range(count):
        replies.append(Reply())
        request = completion(f"{number}", 1000, stream=True)
        tasks.append(asyncio.create_task(client.ask(request, replies[-1])))
        if number >= 1000:  # no more than these wait in a listening queue
            await have([number - 1000], lambda _: 1)
    await have(range(count), lambda _: 1)
    seen = {reply: len(reply.parts) for reply in replies}
    await have(range(count), lambda reply: seen[reply] + 2)
    ended = [task.done() for task in tasks]
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    troubles = []
    for number, reply in enumerate(replies):
        try:
            text = reply.answer(whole=False).text
            if ended[number] or not text or text != simulated_answer(f"{number}", text.count(" ")):
                troubles.append(f"ended early, or wrong: {text[-40:]!r}")
        except ValueError as error:
            troubles.append(str(error))
    if troubles:
        print(f"the first failure: {troubles[0]}")
    return len(troubles)


async def open_streams(folder, options):
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    count = min(options.open_streams, (files - SPARE_FILES) // 2)
    if count < options.open_streams:
        print(
            f"NOT ENOUGH OPEN FILES: a stream takes two, and the hard limit of {files:,} allows "
            f"{count:,}. {options.open_streams:,} need `ulimit -Hn "
            f"{2 * options.open_streams + SPARE_FILES}`."
        )
    room = f"--max-running-requests {count} --max-total-tokens {2000 * count}"
    args = f"{room} --sim-step-ms 100 --sim-decode-ms 0.8"  # it slows down as it fills
    for name in ("gateway", "smg"):  # each on workers that have no streams to drop
        keys = {"direct": {"count": 4}, "args": args}
        if name == "smg":
            keys["router_args"] = ["--policy", "round_robin"]
        async with fronts(folder, **keys) as (clients, processes, _):
            idle = _peak_megabytes(processes[name])
            failed = await _hold_open(clients[name], count)
            peak = _peak_megabytes(processes[name])
        print(f"{name}: {count:,} streams, {failed} failed, {idle:.0f} MB idle, {peak:.0f} at most")
        if name == "gateway":
            harness.verdict("failed", failed, 0, "")
            harness.verdict("peak memory", peak, 300, " MB")


PARTS = {part.__name__: part for part in (events, first_token, throughput, open_streams)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=PARTS, default=list(PARTS))
    add("--rounds", type=int, default=2, help="events and throughput")
    add("--event-streams", type=int, default=128, help="events: each has 50 a second")
    add("--samples", type=int, default=500, help="first_token")
    add("--open-streams", type=int, default=10_000)
    options = parser.parse_args()
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    for name in options.only:
        with harness.part(f"{name}, on the simulated engine") as folder:
            uvloop.run(PARTS[name](folder, options))


if __name__ == "__main__":
    main()
