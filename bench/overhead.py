"""What init, the supervisor and the gateway cost when nothing is wrong."""

import statistics
import time

import harness
import psutil
from fault_matrix import twins
from load import Load

IDLE_SECONDS = 60


def _idle(folder, each):
    with harness.supervised(harness.simulated(folder, each, each)) as status:
        init, supervisor = (psutil.Process(status[key]) for key in ("pid", "supervisor_pid"))
        keepers = supervisor.children()
        gateway = psutil.Process(status["gateway"]["pid"])

        def cpu():
            return sum(
                sum(process.cpu_times()[:2]) for process in (init, supervisor, gateway, *keepers)
            )

        time.sleep(5)
        before = cpu()
        time.sleep(IDLE_SECONDS)
        share = 100 * (cpu() - before) / IDLE_SECONDS
        root, own, front = (each.memory_info().rss / 1e6 for each in (init, supervisor, gateway))
        kept = sum(keeper.memory_full_info().pss for keeper in keepers) / 1e6
        assert harness.restarts() == 0
    print(
        f"{2 * each} simulated workers: {share:.2f}% of a core; "
        f"init {root:.0f} MB, supervisor {own:.0f} MB, "
        f"gateway {front:.0f} MB, keepers {kept:.0f} MB"
    )
    return share, root + own + front + kept


def idle(folder, _rng):
    (cpu, memory), (cpu_80, memory_80) = _idle(folder, 4), _idle(folder, 40)
    harness.verdict("idle CPU, 8 workers", cpu, 1, "%")
    harness.verdict("memory, 8 workers", memory, 200, " MB")
    harness.verdict("CPU, 80 workers to 8", cpu_80 / cpu, 10)
    harness.verdict("memory, 80 workers to 8", memory_80 / memory, 10)


def _rate(url):
    with Load(url, clients=32, count=4, check_text=False) as load:
        time.sleep(0.3)
    assert not load.failed
    return len(load.results) / (load.results[-1].done - min(r.sent for r in load.results))


def throughput(folder, _rng):
    """With steps that take no time, so that the CPU is the limit and any overhead shows.

    The turns are short and many, because a shared host's speed drifts from second to second.
    """
    path = harness.simulated(folder, args="--sim-step-ms 0 --sim-decode-ms 0")
    with twins(path) as (status, script):
        ours, theirs = [], []
        for number in range(250):
            turns = [(ours, status["router_url"]), (theirs, script.url)]
            for rates, url in turns[:: 1 if number % 2 else -1]:
                rates.append(_rate(url))
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    ratio, error = statistics.fmean(ratios), 2 * statistics.stdev(ratios) / len(ratios) ** 0.5
    result = "met" if ratio >= 0.98 else "MISSED"
    means = statistics.fmean(ours), statistics.fmean(theirs)
    print("Simulated: gateway {:.0f} requests/s, sglang-router by hand {:.0f}".format(*means))
    print(f"throughput: {ratio:.3f}x +- {error:.3f} (target >= 0.98x): {result}")
