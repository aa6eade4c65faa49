"""Each fault under steady load, on pdserve and at the same moment on a hand-started twin.

With `gateway: false`, since the gateway would hide how long the supervisor takes to heal.
"""

import contextlib
import json
import time

import harness
from injection import INJECTORS
from load import Load

RATE = 20
WINDOW = 40  # seconds of traffic after the fault
LONGEST = 120  # if it is not ready again by then
CASES = [
    ("SIGKILL", "prefill"),
    ("SIGKILL", "decode"),
    *((name, None) for name in list(INJECTORS)[1:]),
]


@contextlib.contextmanager
def twins(path):
    with harness.ByHand(path) as script:
        script.start_workers()
        script.start_router(skip_sglang_import=True)
        harness.first_token(script.url, "m")
        with harness.supervised(path) as status:
            yield status, script


def _listed_by_hand(script, url):
    workers = json.loads(harness.request(f"{script.url}/workers"))["workers"]
    return any(each["url"] == url and each["is_healthy"] for each in workers)


def _run_case(path, name, role, rng):
    with twins(path) as (status, script):
        victim = rng.choice([w for w in status["workers"] if role in (None, w["role"])])
        peer = rng.choice([w for w in status["workers"] if w["role"] != victim["role"]])
        urls = {worker["id"]: script.worker_url(worker) for worker in script.workers}
        with Load(status["router_url"], rate=RATE) as ours, Load(script.url, rate=RATE) as theirs:
            time.sleep(rng.uniform(1, 11))  # anywhere in a round of probes
            INJECTORS[name](
                script.processes[victim["id"]].pid, urls[victim["id"]], urls[peer["id"]]
            )
            struck = time.monotonic()
            INJECTORS[name](victim["pid"], victim["url"], peer["url"])
            out = ready = None
            while (elapsed := time.monotonic() - struck) < (WINDOW if ready else LONGEST):
                now = harness.status()
                if out is None and not all(worker.in_router for worker in now.workers):
                    out = time.monotonic() - struck
                if out is not None and now.state != "ready":
                    ready = None
                elif out is not None and ready is None:
                    ready = elapsed
                time.sleep(0.01 if elapsed < 1 else 0.1)
            still_listed = _listed_by_hand(script, urls[victim["id"]])

        def seconds(value):
            return f"over {LONGEST} s" if value is None else f"{value:.2f} s"

        def failures(load):
            return sum(result.sent < struck + WINDOW for result in load.failed)

        row = [f"{name}, {victim['role']}", seconds(out), seconds(ready), harness.restarts()]
        row += [failures(ours), "still listed" if still_listed else "dropped", failures(theirs)]
        print("|", " | ".join(map(str, row)), "|", flush=True)
        late = [result for result in ours.failed if result.sent > struck + 0.5]
        return LONGEST if out is None else out, len(late)


def matrix(folder, rng):
    path = harness.simulated(folder, gateway=False)
    print(f"Simulated engine, 2P2D, no gateway, {RATE} requests/s for {WINDOW} s after it")
    print(
        "| fault | out of the router | ready again | restarts | failed | by hand | failed by hand |"
    )
    results = [(name, *_run_case(path, name, role, rng)) for name, role in CASES]
    exits = [(out, late) for name, out, late in results if "kill" in name.lower()]
    others = [out for name, out, _ in results if "kill" not in name.lower() and "pair" not in name]
    harness.verdict("exit to out of the router", max(out for out, _ in exits), 0.5, " s")
    harness.verdict("failed, of those sent later than 0.5 s", sum(late for _, late in exits), 0, "")
    harness.verdict("hang or broken KV path to out of the router", max(others), 30, " s")


def rolling(folder, _rng):
    with harness.supervised(harness.simulated(folder, gateway=False)) as status:
        with Load(status["router_url"], rate=100, count=50) as load:
            for _ in range(5):
                harness.pdserve("restart", "--all")
        done = f"{harness.restarts()} restarts, {len(load.results)} requests"
        print(f"Simulated engine, 2P2D, no gateway: {done}")
    harness.verdict("failed in rolling restarts", len(load.failed), 0, "")
