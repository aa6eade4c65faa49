"""The deployment that `compare` and `tune` measure, one topology at a time."""

import asyncio
import contextlib
import time
from pathlib import Path
from typing import Any, Self

from pdserve.bench import target
from pdserve.bench.report.progress import BenchProgress
from pdserve.bench.target import Target
from pdserve.deployment import Deployment
from pdserve.engine.client import WorkerClient
from pdserve.errors import PdserveError, UsageError
from pdserve.host import gpus, http
from pdserve.planner.layout import Layout
from pdserve.status.load import Load
from pdserve.topology.document import from_document
from pdserve.topology.loader import load
from pdserve.topology.model import SingleNodeTopology

Keys = dict[str, Any]
_SETTLE_SECONDS = 120


def read(file: Path, device: str | None, engine: str | None) -> SingleNodeTopology:
    topology = load(
        file, device=device, engine=engine, env={}, count_gpus=lambda: len(gpus.visible())
    )
    if not isinstance(topology, SingleNodeTopology):
        raise UsageError(f"{file}: it lists `models`\n  Measure one model at a time.")
    return topology


def reshapes_sooner(old: Layout, new: Layout) -> bool:
    """A reshape saves the start of the workers that stay. With none, it only adds a handover."""
    return any(a.workers and b.workers and a.tp == b.tp for a, b in zip(old, new, strict=True))


class Deployer:
    def __init__(self, progress: BenchProgress) -> None:
        self.starts = self.reshapes = 0
        self._progress = progress
        self._stack = contextlib.ExitStack()
        self._deployment: Deployment | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        self._deployment = None
        self._stack.close()

    def healthy(self) -> bool:
        return self._deployment is not None and self._deployment.status().state == "ready"

    def serve(self, keys: Keys, label: str, *, reshape: bool = False) -> Target:
        """On free ports of this host only. Raises `PdserveError` if it will not start."""
        private = {key: value for key, value in keys.items() if key not in ("ports", "admin")}
        private["router"] = keys.get("router", {}) | {"host": "127.0.0.1", "port": 0}
        if isinstance(gateway := private.get("gateway"), dict):
            private["gateway"] = {key: value for key, value in gateway.items() if key != "tls"}
        topology = from_document(private)
        if reshape and self._deployment:
            old = Layout.of(self._deployment.status().workers)
            if reshapes_sooner(old, Layout.of(topology.workers)):
                # If it fails, a fresh start settles whether the layout or the change was at fault.
                with (
                    contextlib.suppress(PdserveError),
                    self._progress.step(f"reshaping to {label}"),
                ):
                    self._deployment.apply(topology)
                    self.reshapes += 1
                    return target.deployed(self._deployment.status())
        self.stop()
        with self._progress.step(f"starting {label}"):
            self._deployment = self._stack.enter_context(Deployment(topology))
        self.starts += 1
        return target.deployed(self._deployment.status())


def loads(served: Target) -> list[tuple[str, Load]]:
    """By role. A worker that does not answer at once is left out."""

    async def promptly(client: WorkerClient) -> Load:
        async with asyncio.timeout(2):
            return await client.load()

    async def ask() -> list[Load | BaseException]:
        async with http.local_session() as session:
            asking = (promptly(WorkerClient(session, worker.url)) for worker in served.workers)
            return await asyncio.gather(*asking, return_exceptions=True)

    answers = zip(served.workers, asyncio.run(ask()), strict=True)
    return [(worker.role, load) for worker, load in answers if isinstance(load, Load)]


def settle(served: Target) -> bool:
    """Waits until the requests of a trial that was cut short have left the workers."""
    deadline = time.monotonic() + _SETTLE_SECONDS
    while any(load.running or load.queued or load.sending for _, load in loads(served)):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.2)
    return True
