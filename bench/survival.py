"""What faults and live changes cost clients that never retry, with the gateway and without.

On the simulated engine. Exits with 1 if a request to the gateway failed, hung or was wrong.
"""

import argparse
import asyncio
import random
import sys
import time

import harness
import uvloop
from arrangements import ARRANGEMENTS, deployed, has_gateway, split
from client import Answer, Client, Reply, completion
from load import simulated_answer
from storm import VICTIMS, Storm
from traffic import Tally, Traffic, unbroken

STEPS = "--sim-step-ms 10 --sim-decode-ms 0"
# No back-off grows, and a freeze is found in two seconds.
HEALTH = {"hang": 2, "stable": 0.001, "max_restarts": 1000}
LONG_STEP = 0.1


def report(up, case, tally):
    """Returns the requests that the gateway lost."""
    print(f"{up.arrangement:>21} | {case}: {tally}", flush=True)
    if not (has_gateway(up.arrangement) and tally.lost):
        return 0
    print(*tally.examples, sep="\n")
    harness.keep_evidence(up.name)
    return tally.lost


async def _storm(folder, arrangement, options):
    share = 1 if arrangement == "gateway" else options.share
    requests, faults = round(options.requests * share), round(options.faults * share)
    rng = random.Random(options.seed)
    async with deployed(folder, arrangement, **split(4, 4), args=STEPS, health=HEALTH) as up:
        cases = await unbroken(up.url, rng, min(requests, 1000))
        weather = Storm(up, rng)
        async with Traffic(up.url, cases, options.rate).flowing() as traffic:
            await weather.rage(traffic, requests, faults, options.victims)
        restarts = sum(process.restarts for process in (await up.status()).processes)
        done = ", ".join(f"{count} {name}" for name, count in sorted(weather.done.items()))
        case = f"{weather.done.total()} faults ({done}), {restarts} restarts"
        return report(up, case, traffic.tally)


async def storm(folder, options):
    """The one at full size has the machine to itself."""
    lost, chosen = 0, options.arrangements
    for group in ([a for a in chosen if a == "gateway"], [a for a in chosen if a != "gateway"]):
        lost += sum(await asyncio.gather(*(_storm(folder, each, options) for each in group)))
    return lost


def _rows(up):
    rows = {
        "scale up": lambda: up.admin("scale", prefill=3, decode=3),
        "scale down": lambda: up.admin("scale", prefill=2, decode=2),
        "role switch": lambda: up.admin("scale", prefill=3, decode=1),
        "restart of the only decode": lambda: _restart_decode(up),
        "new arguments": lambda: up.apply(**split(1, 1), args=f"{STEPS} --max-total-tokens 99999"),
        "new page size": lambda: up.apply(args=f"{STEPS} --page-size 2"),
        "a key that restarts the router": lambda: up.apply(router_args=["--log-level", "error"]),
        "a second model": lambda: up.admin("assign", [{"model_name": "n", "num_nodes": 1}]),
        "split to undivided": lambda: up.apply(prefill=None, decode=None, direct={"count": 1}),
        "undivided to split": lambda: up.apply(**split(1, 1), direct=None),
    }
    # Once named in the file, sglang-router is kept, and so the last three are refused.
    return list(rows.items())[: -3 if up.arrangement == "gateway+sglang-router" else None]


async def _restart_decode(up):
    (decode,) = (worker.id for worker in (await up.status()).workers if worker.role == "decode")
    await up.admin("restart", decode)


async def _changes(folder, arrangement, options):
    keys = {"args": STEPS, "transfer": {"backend": "mooncake"}}
    lost = 0
    async with deployed(folder, arrangement, **split(2, 2), **keys) as up:
        cases = await unbroken(up.url, random.Random(options.seed), 128)
        for name, change in _rows(up):
            async with Traffic(up.url, cases, options.change_rate).flowing() as traffic:
                await traffic.reach(20)
                await change()
                await up.whole()
                await traffic.reach(traffic.sent + 20)
            lost += report(up, name, traffic.tally)
    return lost


async def _streams(client, count, tokens, meanwhile):
    """`meanwhile` is awaited once all have begun."""
    prompts = [f"{number} {time.time_ns()}" for number in range(count)]
    replies, tally = [Reply() for _ in prompts], Tally()
    requests = [completion(prompt, tokens, stream=True) for prompt in prompts]
    asking = asyncio.gather(*map(client.ask, requests, replies))
    await harness.until(lambda: asking.done() or all(len(r.parts) > 2 for r in replies))
    await meanwhile()
    for prompt, reply in zip(prompts, await asking, strict=True):
        tally.add(reply, Answer(simulated_answer(prompt, tokens), ("length",), (2, tokens), 1))
    return tally


async def _long(folder, arrangement, options):
    args = f"--sim-step-ms {LONG_STEP * 1000:g} --sim-decode-ms 0"
    seconds = options.stream_seconds
    async with deployed(folder, arrangement, **split(1, 2), args=args) as up:
        with Client(up.url) as client:
            tokens = round(seconds / LONG_STEP)
            tally = await _streams(client, 16, tokens, lambda: up.admin("scale", decode=1))
        return report(up, f"scale-down under {seconds:g} s streams", tally)


async def changes(folder, options):
    """They mostly wait, so all run at once."""
    runs = [
        run(folder, each, options) for run in (_long, _changes) for each in options.arrangements
    ]
    return sum(await asyncio.gather(*runs))


async def _pause(folder, arrangement, options):
    """With the default `health`, but for the back-off."""
    keys = {"args": STEPS, "health": {"stable": 0.001}}
    rng, lost, pauses = random.Random(options.seed), 0, []
    async with deployed(folder, arrangement, **split(2, 2), **keys) as up:
        cases = (await unbroken(up.url, rng, 128, tokens=(30, 60)))[::2]  # the streams
        weather = Storm(up, rng)
        for kind in options.victims:
            async with Traffic(up.url, cases, 100).flowing() as traffic:
                for _ in range(options.kills):
                    await traffic.reach(traffic.sent + 30)
                    await weather.strike(kind, "killed")
                    await weather.healed()
            lost += report(up, f"{kind} killed {options.kills} times", traffic.tally)
            pauses.append(traffic.tally.pause)
    if has_gateway(arrangement):
        harness.verdict(f"{arrangement:>21} | pause, with the new prefill", max(pauses), 1, " s")
    return lost


async def pause(folder, options):
    return sum([await _pause(folder, each, options) for each in options.arrangements])


PARTS = {part.__name__: part for part in (storm, changes, pause)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=PARTS, default=list(PARTS))
    add("--arrangements", nargs="+", choices=ARRANGEMENTS, default=list(ARRANGEMENTS)[:-1])
    add("--victims", nargs="+", choices=VICTIMS, default=["prefill", "decode", "router"])
    add("--seed", type=int, default=1)
    add("--requests", type=int, default=100_000, help="storm: at least so many")
    add("--faults", type=int, default=200, help="storm")
    add("--rate", type=float, default=600, help="storm: the most requests a second")
    add("--share", type=float, default=0.05, help="storm: its size in the other arrangements")
    add("--change-rate", type=float, default=40, help="changes: requests a second")
    add("--stream-seconds", type=float, default=60, help="changes")
    add("--kills", type=int, default=1, help="pause: of each kind of victim")
    options = parser.parse_args()
    lost = 0
    for name in options.only:
        with harness.part(f"{name}, on the simulated engine") as folder:
            lost += uvloop.run(PARTS[name](folder, options))
    harness.verdict("failed, hung or wrong behind the gateway", lost, 0, "")
    sys.exit(bool(lost))


if __name__ == "__main__":
    main()
