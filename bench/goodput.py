"""Goodput under the gateway's routing and admission, on the simulated engine.

    python bench/goodput.py virtual [rates overload mixed] [--traces FOLDER]
    python bench/goodput.py wall [conversations overload]

`virtual` runs in virtual time against models of the routers' policies, so its figures do not
depend on the machine. `wall` runs processes beside a hand-started `sglang-router`.
"""

import argparse
import asyncio
import functools
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import goodput_wall
import virtual_gateway as virtual
from goodput_workloads import (
    DIRECT,
    FIRST_REPORTED_SEED,
    PATIENCE,
    SCENARIOS,
    SPLIT,
    TRACES,
    of_trace,
)

from pdserve.traces import reader

LAYOUTS = {"3P3D": SPLIT, "6 direct": DIRECT}
OVERLOADED = ("chat", "summaries", "conversations")
FACTORS = (2, 3, 10)


def mark(value, least):
    return f"{value:.2f}x" + ("" if value >= least else f" (MISSED {least:g}x)")


def rates(name, scenario, label, seed):
    """A stock policy is searched only if it sustains more than the best before it."""
    long = scenario.ttft > 10
    search = functools.partial(
        virtual.sustainable, scenario, LAYOUTS[label], seed=seed, seconds=300 if long else 60
    )
    ours, best, winner = search(1 if long else 12), 0, None
    for policy in virtual.STOCK:
        rate = search(best * 1.015 or ours, policy=policy, or_more=bool(best))
        best, winner = (rate, policy) if rate > best else (best, winner)
    line = f"{name}, {label}: {ours:.3g}/s; {winner} {best:.3g}/s; {mark(ours / best, 0.97)}"
    if name == "conversations":
        default = search(ours / 1.5, policy="random" if label == "3P3D" else "cache_aware")
        line += f"; sglang-router's default {default:.3g}/s; {mark(ours / default, 1.5)}"
    return line


def overload(name, label, seed):
    """Capacity is the sustainable rate. The peak is the best goodput up to 1.2 times that."""
    scenario, layout, seconds = SCENARIOS[name], LAYOUTS[label], 80
    capacity = virtual.sustainable(scenario, layout, 12, seed=seed)

    def run(factor, **how):
        return virtual.run(scenario, layout, factor * capacity, seed=seed, seconds=seconds, **how)

    def timely(factor, **how):
        return sum(call.within(scenario) for call in run(factor, patience=30, **how))

    def finished(factor, **how):
        return sum(call.outcome == "ok" for call in run(factor, patience=PATIENCE, **how))

    lines = [f"{name}, {label}: capacity {capacity:.3g}/s"]
    kinds = (
        ("with an slo", timely, {"slo": True}, 0.9),
        (f"no slo, clients leave after {PATIENCE:g} s", finished, {}, 0.7),
    )
    for words, count, how, least in kinds:
        peak = max(count(1), count(1.2), count(1.2, **how))
        shown = ", ".join(f"{f}x: {mark(count(f, **how) / peak, least)}" for f in FACTORS)
        stock = count(3, policy="least_requests") / peak
        rate = peak / virtual.span(seconds)
        lines.append(f"  {words}: peak {rate:.3g}/s; {shown}; least_requests at 3x: {stock:.2f}x")
    calls = run(0.8, slo=True)
    refused = sum(call.outcome == "refused" for call in calls) / len(calls)
    lines.append(f"  refused at 0.8x: {refused:.1%}" + " (MISSED 1%)" * (refused > 0.01))
    return "\n".join(lines)


def mixed(seed):
    search = functools.partial(virtual.sustainable, SCENARIOS["short-and-long"], seed=seed)

    def best(layouts):
        top, winner = 0, None
        for layout in layouts:
            rate = search(layout, top * 1.015 or 10, or_more=bool(top))
            top, winner = (rate, layout) if rate > top else (top, winner)
        return top, winner

    split = best({"prefill": p, "decode": 6 - p} for p in (3, 4, 2))
    direct = best([DIRECT])
    counts = ((2, 1, 3), (3, 1, 2), (2, 2, 2), (3, 2, 1), (1, 1, 4))
    both = best(dict(zip(("prefill", "decode", "direct"), each, strict=True)) for each in counts)
    shown = "; ".join(f"{layout} {rate:.3g}/s" for rate, layout in (both, split, direct))
    return f"short-and-long: {shown}; {mark(both[0] / max(split[0], direct[0]), 1.2)}"


def in_virtual_time(options, folder):
    scenarios = dict(SCENARIOS)
    for name in TRACES if options.traces else ():
        scenarios[name] = of_trace(reader.read(options.traces / name), name, folder)
    names = [name for name in scenarios if name in (options.only or scenarios)]
    cases = {
        "rates": [(rates, n, scenarios[n], label) for n in names for label in LAYOUTS],
        "overload": [(overload, n, label) for n in names if n in OVERLOADED for label in LAYOUTS],
        "mixed": [(mixed,)],
    }
    print(f"Simulated, in virtual time, seed {options.seed}. Stock policies are modelled.")
    with ProcessPoolExecutor(options.processes) as pool:
        chosen = [case for part in options.parts or cases for case in cases[part]]
        for result in [pool.submit(*case, options.seed) for case in chosen]:
            print(result.result(), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("clock", choices=("virtual", "wall"))
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--seed", type=int, default=FIRST_REPORTED_SEED)
    parser.add_argument("--traces", type=Path, help=f"a folder with {', '.join(TRACES)}")
    parser.add_argument("--only", nargs="+", metavar="WORKLOAD")
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=24, help="of a trial on the wall clock")
    options = parser.parse_args()
    if options.clock == "wall":
        asyncio.run(goodput_wall.measure(options.parts, options.seed, options.seconds))
        return
    with tempfile.TemporaryDirectory(prefix="pdserve-bench-") as folder:
        in_virtual_time(options, folder)


if __name__ == "__main__":
    main()
