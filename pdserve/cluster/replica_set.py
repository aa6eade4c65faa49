"""Replicas on a Ray cluster. Each is a placement group, with an actor on each of its hosts."""

import asyncio
import collections
import contextlib
import math
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NoReturn

from pdserve.batch.feed import Feed
from pdserve.batch.rows import Chunk, RowResult, Weights
from pdserve.batch.sender import Policy
from pdserve.cluster import documents, rank
from pdserve.cluster.connection import require_ray
from pdserve.cluster.documents import Document, ModelRequest
from pdserve.cluster.replica import Replica
from pdserve.cluster.resources import ReplicaResources, resources_for
from pdserve.errors import PdserveError, UsageError
from pdserve.process.tasks import first_of
from pdserve.topology.model import http_url

try:
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
except ImportError:
    require_ray()
    raise

_LIVES = 3  # times that one replica is made again
_GOODBYE = 30.0


class LostError(PdserveError):
    """An actor died, most often with its node."""


async def _result(reference: Any) -> Any:
    try:
        return await reference
    except ray.exceptions.RayTaskError as error:
        known = isinstance(error.cause, PdserveError)
        raise (error.cause if known else PdserveError(str(error))) from None
    except ray.exceptions.RayError as error:
        raise LostError(f"{type(error).__name__}: {' '.join(str(error).split())[:200]}") from None


@dataclass(frozen=True, eq=False)
class _Lane:
    actor: Any

    async def begin(self, chunk: Chunk) -> None:
        await _result(self.actor.begin.remote(chunk))

    async def finish(self, first: int) -> list[RowResult]:
        return list(await _result(self.actor.finish.remote(first)))

    async def tally(self) -> tuple[int, int]:
        ended, failed = await _result(self.actor.tally.remote())
        return ended, failed

    async def weights(self, models: Collection[str | None]) -> Weights:
        return dict(await _result(self.actor.weights.remote(models)))


def _plan_here(request: ModelRequest, nodes: int | None, most: int) -> tuple[Document, str]:
    return asyncio.run(documents.planned(request, nodes=nodes, most_nodes=most))


@dataclass
class ReplicaSet:
    """Needs a connection to Ray."""

    topology: Document | ModelRequest
    policy: Policy
    say: Callable[[str], object]
    replicas: int | None = None  # None: as many as fit
    nodes: int | None = None  # for each replica. None: as few as hold it.

    def __post_init__(self) -> None:
        self._placed = 0
        self._fetching: dict[str, asyncio.Lock] = collections.defaultdict(asyncio.Lock)

    async def run(self, feed: Feed) -> None:
        hosts = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        document = await self._document(hosts)
        resources = resources_for(document, hosts, self.replicas, self.nodes)
        if resources.nodes == 1:
            document = document | {"gpu_budget": documents.gpus_of(document)}
        self.say(f"starting {resources}")
        slots = [
            asyncio.create_task(self._keep(f"replica {number}", document, resources, feed))
            for number in range(resources.replicas)
        ]
        try:
            await first_of(feed.completed(), self._despair(slots))
        finally:
            for slot in slots:
                slot.cancel()
            await asyncio.gather(*slots, return_exceptions=True)

    async def _document(self, hosts: list[dict[str, float]]) -> Document:
        if not isinstance(request := self.topology, ModelRequest):
            return request
        gpus = max(int(host.get("GPU", 0)) for host in hosts)
        wanted = gpus if documents.on_gpus(request.device, request.engine) else 0
        planning = ray.remote(_plan_here).options(num_cpus=0, num_gpus=wanted)
        most = sum(host.get("GPU", 0) == gpus for host in hosts)
        document, why = await _result(planning.remote(request, self.nodes, most))
        self.say(why)
        return dict(document)

    async def _despair(self, slots: list[asyncio.Task[None]]) -> NoReturn:
        hopeful = time.monotonic()
        while True:
            await asyncio.sleep(0.2)
            errors = [error for slot in slots if slot.done() and (error := slot.exception())]
            if len(errors) == len(slots):
                raise errors[0]
            if self._placed:
                hopeful = time.monotonic()
            elif time.monotonic() - hopeful > self.policy.patience:
                raise PdserveError(
                    f"Ray has had no room for a replica for {self.policy.patience:g} s\n"
                    "  `ray status` shows its nodes, and what holds their resources."
                )

    async def _keep(
        self, name: str, document: Document, resources: ReplicaResources, feed: Feed
    ) -> None:
        """A replica that is lost asks for a place again, and so takes a node that comes back."""
        for life in range(_LIVES + 1):
            served: list[bool] = []
            try:
                return await self._live(name, document, resources, feed, served)
            except PdserveError as error:
                hopeless = not served and not isinstance(error, LostError)
                if hopeless or life == _LIVES or isinstance(error, UsageError):
                    self.say(f"{name} failed: {error}")
                    raise
                self.say(f"{name} was lost, and its chunks go to the others: {error}")
        return None

    async def _live(
        self,
        name: str,
        document: Document,
        resources: ReplicaResources,
        feed: Feed,
        served: list[bool],
    ) -> None:
        async with contextlib.AsyncExitStack() as stack:
            group = ray.util.placement_group([resources.bundle] * resources.nodes, "STRICT_SPREAD")
            stack.callback(ray.util.remove_placement_group, group)  # which kills its actors
            await _result(group.ready())
            self._placed += 1
            stack.callback(lambda: setattr(self, "_placed", self._placed - 1))
            actors = [self._actor(group, index, resources) for index in range(resources.nodes)]
            stack.push_async_callback(_dismiss, actors)
            table = ray.util.placement_group_table(group)["bundles_to_node_id"]
            known = {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes()}
            nodes = [table[index] for index in range(resources.nodes)]
            if not all(node in known for node in nodes):
                raise LostError("its node left")
            addresses = [known[node] for node in nodes]
            await asyncio.gather(*map(self._fetch, actors, nodes, [document] * resources.nodes))
            await _start(actors, addresses)
            served.append(True)
            self.say(f"{name} is ready on {', '.join(addresses)}")
            await first_of(feed.through(_Lane(actors[0])), *map(_watch, actors))

    def _actor(self, group: Any, index: int, resources: ReplicaResources) -> Any:
        options = {
            "num_cpus": 0,
            "num_gpus": math.floor(resources.bundle.get("GPU", 0)),
            "max_concurrency": 100_000,  # each chunk in flight waits in a call of its own
            "scheduling_strategy": PlacementGroupSchedulingStrategy(group, index),
        }
        return ray.remote(Replica).options(**options).remote(self.policy)

    async def _fetch(self, actor: Any, node: str, document: Document) -> None:
        async with self._fetching[node]:  # so that the second on a host finds the files there
            await _result(actor.fetch.remote(document))


async def _watch(actor: Any) -> None:
    await _result(actor.watch.remote())


async def _start(actors: list[Any], addresses: list[str]) -> None:
    if len(actors) == 1:
        await _result(actors[0].start.remote())
        return
    port = await _result(actors[0].reserve_ports.remote())
    leader = http_url(addresses[0], port).removeprefix("http://")

    async def start(number: int) -> None:
        place = rank.RankInfo(number, len(actors), addresses[number], leader)
        await _result(actors[number].start.remote(place))
        if number:  # rank 0 would wait long for one that has died
            await _watch(actors[number])

    await first_of(*map(start, range(len(actors))))


async def _dismiss(actors: list[Any]) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_GOODBYE):
            stopping = (_result(actor.stop.remote()) for actor in actors)
            await asyncio.gather(*stopping, return_exceptions=True)
