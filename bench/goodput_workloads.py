"""The workloads, workers and SLOs of the goodput benchmark.

The gateway's constants were chosen on seeds below 100, and on no trace. The overload of seed 100
served to find a fault, so overload is reported on 101.
"""

import dataclasses
import heapq
import tempfile
from dataclasses import dataclass
from pathlib import Path

from pdserve.bench.workload import spool
from pdserve.bench.workload.lengths import Lengths
from pdserve.bench.workload.sessions import sessions
from pdserve.bench.workload.spec import Workload

ENGINE = "--sim-step-ms 20 --sim-prefill-ms 0.15 --sim-decode-ms 1"
SPLIT = {"prefill": 3, "decode": 3}
DIRECT = {"direct": 6}
FIRST_REPORTED_SEED = 100
PATIENCE = 10.0


@dataclass(frozen=True)
class Scenario:
    parts: tuple[tuple[float, Workload], ...]  # each with its share of the requests
    ttft: float
    tpot: float
    engine: str = ENGINE

    def sessions(self, rate, seconds, seed):
        found = []
        for place, (share, workload) in enumerate(self.parts):
            sized = dataclasses.replace(
                workload, rate=rate * share, duration=seconds, seed=seed * 10 + place, repeat=True
            )
            found.append([(each.at, place, each) for each in sessions(sized)])
        return list(heapq.merge(*found, key=lambda entry: entry[:2]))


def _lengths(prompt, output, **more):
    return Workload(
        input_len=Lengths.parse(prompt, "in"), output_len=Lengths.parse(output, "out"), **more
    )


def _only(workload, ttft, tpot):
    return Scenario(((1, workload),), ttft, tpot)


SCENARIOS = {
    "chat": _only(_lengths("500-1500", "100-200"), 1, 0.05),
    "summaries": _only(_lengths("1000-4000", "20-60"), 2, 0.1),
    "one-prefix": _only(_lengths("2100-2600", "40-120", prefix_len=2000), 1, 0.05),
    "many-prefixes": _only(_lengths("4100-4600", "20-60", prefix_len=4000, prefixes=100), 2, 0.05),
    "short-and-long": Scenario(
        ((0.85, _lengths("50-300", "50-150")), (0.15, _lengths("4000-8000", "50-150"))), 2, 0.05
    ),
    # A system prompt, and then turns that each add about as much again.
    "conversations": _only(
        _lengths("600-1200", "30-70", prefix_len=500, prefixes=8, turns=8), 1.5, 0.05
    ),
}
# By the name of the file. Mooncake's prompts are ten times as long, and so is its SLO.
TRACES = {
    "azure-conv.csv": (2, 0.05),
    "azure-code.csv": (3, 0.1),
    "mooncake-conversation.jsonl": (30, 0.1),
}


def of_trace(requests, name, folder=None):
    """Its lengths and shared prefixes in their order, arriving at random at the rate asked for."""
    path = Path(folder or tempfile.gettempdir()) / f"{name}.spool"
    spool.write(path, requests)
    return _only(Workload(spool=str(path)), *TRACES[name])
