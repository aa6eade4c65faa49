"""What live changes cost clients, on the simulated engine, under 100 requests a second."""

import time

import harness
from load import Load

import pdserve


def under_load(url, name, change):
    with Load(url, rate=100, timeout=30) as load:
        harness.wait_for(lambda: len(load.results) > 50)
        began = time.monotonic()
        change()
        took, seen = time.monotonic() - began, len(load.results)
        harness.wait_for(lambda: len(load.results) > seen + 50)
    failed = [result.sent for result in load.failed]
    gap = f", all within {max(failed) - min(failed):.2f} s" if failed else ""
    print(f"{name}: {took:.1f} s; {len(failed)} of {len(load.results)} failed{gap}", flush=True)


def changes(folder, router):
    def topology(**keys):
        host = {"gpu_budget": 6, "router": {"port": 0, "implementation": router}}
        split = {"prefill": {"count": 2}, "decode": {"count": 2}}
        shared = {"model": "m", "engine": "simulated", "transfer": {"backend": "mooncake"}}
        return pdserve.load_topology(harness.write_topology(folder, **shared | split | host | keys))

    with pdserve.serve(topology()) as up:
        admin = up.admin
        for name, change in {
            "scale up": lambda: admin.scale(prefill=3, decode=3),
            "scale down": lambda: admin.scale(prefill=2, decode=2),
            "role switch": lambda: admin.scale(prefill=3, decode=1),
            "apply, new arguments": lambda: up.apply(topology(args="--max-running-requests 99")),
            "apply, new page size": lambda: up.apply(topology(args="--page-size 2")),
            "a second model": lambda: admin.assign([{"model_name": "n", "num_nodes": 1}]),
        }.items():
            under_load(up.router_url, f"{router}, {name}", change)


if __name__ == "__main__":
    with harness.scratch() as folder:
        for router in ("auto", "smg"):
            changes(folder, router)
