"""Many faults in a row, and a long overload. Both with the gateway."""

import collections
import os
import signal
import time

import harness
import psutil
from injection import INJECTORS, leave_a_stray_child
from load import Load

FAULTS = 200
OVERLOAD_SECONDS = 600


def _descriptors(supervisor):
    """Probes come and go, so take the least over a while. Pooled connections count."""
    counts = []
    for _ in range(40):
        counts.append(supervisor.num_fds() - len(supervisor.net_connections("tcp")))
        time.sleep(0.05)
    return min(counts), len(supervisor.net_connections("tcp"))


def _strike_at_random(rng):
    status = harness.status()
    if rng.random() < 0.1:
        os.kill(status.router.pid, rng.choice([signal.SIGKILL, signal.SIGSTOP]))
        return ["router"]
    victims, names = rng.sample(status.workers, rng.choice([1, 1, 1, 2])), []
    for victim in victims:
        leave_a_stray_child(victim.pid, victim.url, None)
    for victim in victims:
        peer = rng.choice([worker for worker in status.workers if worker.role != victim.role])
        names.append(rng.choice(list(INJECTORS)))
        INJECTORS[names[-1]](victim.pid, victim.url, peer.url)
    return names


def _serves_correctly(url):
    with Load(url, rate=200, timeout=2) as load:
        harness.wait_for(lambda: len(load.results) >= 30)
    return not load.failed


def chaos(folder, rng):
    health = {"interval": 0.3, "hang": 1.5, "stable": 0.001}
    path = harness.simulated(folder, health=health, timeouts={"proof": 3, "drain": 2})
    done, stuck = collections.Counter(), 0
    os.chdir(folder)
    with harness.supervised(path) as status:
        init, supervisor = (psutil.Process(status[key]) for key in ("pid", "supervisor_pid"))
        before = _descriptors(supervisor)
        with Load(status["router_url"], rate=10, timeout=2):
            while done.total() < FAULTS and not stuck:
                count = harness.restarts()
                done.update(_strike_at_random(rng))
                try:
                    harness.wait_for(lambda count=count: harness.restarts() > count, 60)
                    harness.wait_for(
                        lambda: (
                            harness.status().state == "ready"
                            and _serves_correctly(status["router_url"])
                            and harness.status().state == "ready"
                        ),
                        60,
                    )
                except TimeoutError:
                    stuck += 1
                    harness.keep_evidence()
        after = _descriptors(supervisor)
        orphans = harness.working_in(folder) - {init, *init.children(recursive=True)}
        print(f"Simulated engine, 2P2D, gateway: {dict(done)}; {harness.restarts()} restarts")
    os.chdir(harness.ROOT)
    print(f"descriptors, and TCP connections beside them: {before} before, {after} after")
    harness.verdict(f"not back to ready, of {done.total()}", stuck, 0, "")
    harness.verdict("orphans", len(orphans | harness.working_in(folder)), 0, "")
    harness.verdict("leaked descriptors", after[0] - before[0], 0, "")


def overload(folder, _rng):
    with harness.supervised(harness.real(folder)) as status:
        shape = {"words": 300, "count": 48, "timeout": 600, "check_text": False}
        with Load(status["router_url"], clients=48, **shape) as load:
            began, unready = time.monotonic(), 0
            while time.monotonic() - began < OVERLOAD_SECONDS:
                time.sleep(1)
                unready += harness.status().state != "ready"
        waits = sorted(result.done - result.sent for result in load.results)
        print(
            f"Real SGLang, 1P1D, 48 clients: {len(waits)} requests, {len(load.failed)} failed, "
            f"median {waits[len(waits) // 2]:.0f} s each; not ready for {unready} s"
        )
        if harness.restarts():
            harness.keep_evidence()
        harness.verdict("false restarts", harness.restarts(), 0, "")
