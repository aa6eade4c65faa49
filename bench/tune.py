"""`tune` against exhaustive search, on three simulated workloads for 8 GPUs.

python bench/tune.py [--only NAME] [--seed N] [--live]

Both searches run in virtual time (virtual_cluster.py). --live also runs the real command, with
processes, the router and the clock, and looks its choice up in the exhaustive search.
"""

import argparse
import time

import virtual_cluster
from harness import pdserve, scratch, verdict, write_topology

from pdserve.bench.tuning import candidates, search
from pdserve.bench.tuning.trials import at_rate
from pdserve.bench.workload.lengths import Lengths
from pdserve.bench.workload.spec import Workload
from pdserve.planner import slo

GPUS, TRIAL_SECONDS = 8, 15
ENGINE = "--sim-step-ms 20 --sim-prefill-ms 0.15 --sim-decode-ms 1"
WORKLOADS = {
    "long-prompts": ("lognormal:3000,1500", "40-80", "ttft=1500,tpot=35"),
    "long-replies": ("500-1500", "100-200", "ttft=600,tpot=32"),
    "loose-tpot": ("1000-2000", "20-60", "ttft=500,tpot=200"),
}


def explore(layouts, workload, limits):
    """Every search begins at a request a second for each GPU."""
    trials = []
    while step := search.next_step(layouts, trials):
        rate = step.rate or GPUS
        trials.append(virtual_cluster.trial(step.layout, at_rate(workload, rate), limits, ENGINE))
    return trials


def measure(name, options):
    inputs, outputs, limits = WORKLOADS[name]
    lengths = Lengths.parse(inputs, ""), Lengths.parse(outputs, "")
    workload = Workload(
        input_len=lengths[0], output_len=lengths[1], duration=TRIAL_SECONDS, seed=options.seed
    )
    means = candidates.mean_lengths(workload)
    layouts = candidates.by_rule_of_thumb(candidates.filling(GPUS, candidates.TP_SIZES), *means)
    each = {layout: explore([layout], workload, slo.parse(limits)) for layout in layouts}
    tops = {str(k): top.per_gpu if (top := search.best(v)) else 0 for k, v in each.items()}
    exhaustive, most = sum(map(len, each.values())), max(tops.values())
    print(f"--- {name}: {inputs} in, {outputs} out, {limits}")
    print(f"exhaustive: {exhaustive} trials of {len(layouts)} layouts")
    for split in (True, False):
        top = max((str(layout) for layout in layouts if layout.split == split), key=tops.get)
        print(f"  best {'split' if split else 'undivided'}: {top}, {tops[top]:.3f}/s per GPU")

    def judge(who, chosen, rate, trials, started):
        print(f"{who}: {chosen}, {rate:.3f}/s per GPU, in {trials} trials of {started} layouts")
        verdict("  short of the best by", 100 * (1 - tops[chosen] / most), 5, "%")
        verdict("  share of the trials", 100 * trials / exhaustive, 33.3, "%")

    trials = explore(layouts, workload, slo.parse(limits))
    top = search.best(trials)
    judge("tune", str(top.layout), top.per_gpu, len(trials), len({t.layout for t in trials}))
    if options.live:
        with scratch() as folder:
            keys = {"model": "m", "engine": "simulated", "direct": {}, "args": ENGINE}
            keys["router"] = {"args": "--policy round_robin"}  # as in virtual time
            path, began = write_topology(folder, gpu_budget=GPUS, **keys), time.monotonic()
            flags = f"--input-len {inputs} --output-len {outputs} --slo {limits}"
            flags += f" --duration {TRIAL_SECONDS} --seed {options.seed}"
            found = pdserve("bench", "tune", path, "--out", options.out or folder, *flags.split())
        won, started = found["winner"], len({t["layout"] for t in found["trials"]})
        judge("live", won["layout"], won["rate_per_gpu"], len(found["trials"]), started)
        minutes = (time.monotonic() - began) / 60
        print(f"  {found['starts']} starts, {found['reshapes']} reshapes, {minutes:.1f} minutes")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=WORKLOADS, nargs="+", default=list(WORKLOADS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--live", action="store_true")
    parser.add_argument("--out", help="keep the live search's report here")
    given = parser.parse_args()
    for chosen in given.only:
        measure(chosen, given)
