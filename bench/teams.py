"""A quiet team's p95 time to the first token, beside a flood and beside a batch. Simulated.

The gateway's own priorities and admission run before the simulated engine's scheduler, in virtual
time, so the figures do not depend on the machine.
"""

import argparse
import asyncio
import statistics

import virtual_gateway
from goodput_workloads import DIRECT, FIRST_REPORTED_SEED, SCENARIOS, SPLIT, Scenario

from pdserve.gateway.priorities import Priorities
from pdserve.status.gateway import Team
from pdserve.tables import aligned

QUIET, OTHER = Team(name="quiet"), Team(name="other")
QUIET_LOAD, OTHER_LOAD = 0.1, 2  # of the sustainable rate
LAYOUTS = {"split": SPLIT, "direct": DIRECT}


class Clients:
    """Classifies each request as it arrives. The first part of a scenario is the quiet team's."""

    def __init__(self, *, batch):
        self._priorities, self._batch = Priorities(), batch

    def __getitem__(self, part):
        now, batch = asyncio.get_running_loop().time(), bool(part and self._batch)
        return self._priorities.classify(OTHER if part else QUIET, "m", now, batch=batch)


def measure(scenario, layout, rate, seeds, seconds, other=None, policy="ours"):
    """The quiet team's p95. Its requests are the same, whoever the other is."""
    workload = scenario.parts[0][1]
    parts = ((QUIET_LOAD, workload), (OTHER_LOAD, workload))[: 2 if other else 1]
    both, times = Scenario(parts, scenario.ttft, scenario.tpot), []
    for seed in seeds:
        clients = Clients(batch=other == "batch")
        how = {"seed": seed, "seconds": seconds, "clients": clients, "policy": policy}
        calls = virtual_gateway.run(both, layout, rate, **how)
        times += [call.ttft for call in calls if call.client.name == QUIET.name]
    return statistics.quantiles(times, n=20)[-1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", default=["chat", "summaries"], choices=SCENARIOS)
    parser.add_argument("--layouts", nargs="+", default=list(LAYOUTS), choices=LAYOUTS)
    parser.add_argument("--first-seed", type=int, default=FIRST_REPORTED_SEED)
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=60, help="of virtual time, for each run")
    given = parser.parse_args()
    seeds = range(given.first_seed, given.first_seed + given.seeds)
    rows = [["WORKLOAD", "LAYOUT", "RATE", "ALONE", "FLOOD", "BATCH", "FLOOD, NO GATEWAY"]]
    for name in given.workloads:
        for shape in given.layouts:
            scenario, layout = SCENARIOS[name], LAYOUTS[shape]
            rate = virtual_gateway.sustainable(scenario, layout, 10, seconds=20, seed=seeds[0])
            run = (scenario, layout, rate, seeds, given.seconds)
            alone = measure(*run)
            beside = (
                measure(*run, "flood"),
                measure(*run, "batch"),
                measure(*run, "flood", "round_robin"),
            )
            ratios = (f"{each / alone:.2f}x" for each in beside)
            rows.append([name, shape, f"{rate:.1f}/s", f"{alone:.3f}s", *ratios])
    print("simulated", *aligned(rows), sep="\n")


if __name__ == "__main__":
    main()
