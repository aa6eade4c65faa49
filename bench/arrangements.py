"""Simulated deployments with and without the gateway, several at a time, for use from asyncio."""

import asyncio
import contextlib
import itertools

import harness

import pdserve
from pdserve.admin.client import AdminClient
from pdserve.service import remote
from pdserve.store import Store

_POLICY = ["--policy", "round_robin"]  # a policy is what sends requests through the router
ARRANGEMENTS = {
    "gateway": {},
    "gateway+smg": {"router": {"implementation": "smg", "args": _POLICY}},
    "gateway+sglang-router": {"router": {"implementation": "sglang-router", "args": _POLICY}},
    "sglang-router": {"gateway": False},
    "smg": {"gateway": False, "router": {"implementation": "smg"}},
}

_numbers = itertools.count()


def has_gateway(arrangement):
    return ARRANGEMENTS[arrangement].get("gateway", True)


def split(prefill, decode):
    return {"prefill": {"count": prefill}, "decode": {"count": decode}}


class Deployment:
    """Its supervisor is a process of its own, as after `pdserve up --detach`."""

    def __init__(self, folder, arrangement, keys):
        self.name = f"bench-{next(_numbers)}"
        self.arrangement = arrangement
        self.path = folder / f"{self.name}.yaml"
        self._keys = keys

    def write(self, **changed):
        """A key that is None is left out. `router_args` come after the arrangement's own."""
        keys = {"model": "m", "engine": "simulated", "gpu_budget": 16}
        keys |= ARRANGEMENTS[self.arrangement] | self._keys | changed
        router = keys["router"] = {"port": 0} | keys.get("router", {})
        router["args"] = [*router.get("args", ()), *keys.pop("router_args", ())]
        kept = {key: value for key, value in keys.items() if value is not None}
        return harness.write_topology(self.path.parent, self.path.stem, **kept)

    async def admin(self, verb, *args, **keys):
        return await asyncio.to_thread(getattr(AdminClient(self.name), verb), *args, **keys)

    async def apply(self, **changed):
        await self.admin("apply", pdserve.load_topology(self.write(**changed)))
        self._keys = self._keys | changed

    async def status(self):
        """It waits for the next supervisor, if there is none."""
        return await asyncio.to_thread(remote.status, Store(self.name))

    async def whole(self):
        """Waits until every process is ready, and returns the status."""
        async with asyncio.timeout(120):
            while True:
                status = await self.status()
                if status.state == "ready" and all(p.state == "ready" for p in status.processes):
                    return status
                await asyncio.sleep(0.1)


@contextlib.asynccontextmanager
async def deployed(folder, arrangement, **keys):
    up = Deployment(folder, arrangement, keys)
    try:
        status = await asyncio.to_thread(harness.pdserve, "up", up.write(), "--detach")
        up.url = status["router_url"]
        yield up
    finally:
        await asyncio.to_thread(harness.pdserve, "down", "--name", up.name, "--force")
