"""How many replicas a cluster holds, and what each asks Ray for. Pure."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pdserve.cluster import documents, rank
from pdserve.cluster.documents import Document
from pdserve.errors import UsageError


@dataclass(frozen=True)
class ReplicaResources:
    replicas: int
    nodes: int  # in each
    bundle: dict[str, float]  # on each of those

    def __str__(self) -> str:
        gpus = f" of {self.bundle['GPU'] * self.nodes:g} GPUs" if "GPU" in self.bundle else ""
        hosts = f", each across {self.nodes} hosts" if self.nodes > 1 else ""
        return f"{self.replicas} replica{'s' * (self.replicas > 1)}{gpus}{hosts}"


def resources_for(
    document: Document,
    hosts: Sequence[Mapping[str, float]],
    replicas: int | None,
    nodes: int | None,
) -> ReplicaResources:
    on_gpus = documents.on_gpus(document.get("device"), document.get("engine"))
    resource = "GPU" if on_gpus else "CPU"
    sizes = [host[resource] for host in hosts if host.get(resource)]
    if not sizes:
        raise UsageError(f"the Ray cluster has no {resource}s\n  `ray status` shows what it has.")
    needed = documents.gpus_of(document)
    if nodes is None:
        fewest = math.ceil(needed / max(sizes)) if on_gpus else 1
        nodes = next(count for count in range(fewest, needed + 1) if needed % count == 0)
    share = needed if nodes == 1 else rank.share_of(document, nodes)
    # Without GPUs a replica takes a whole host, unless more replicas than that were asked for.
    crowd = math.ceil((replicas or 1) * nodes / len(sizes))
    places = [int(size // share) if on_gpus else crowd for size in sizes]
    # A replica takes no two places on one host.
    fitting = (n for n in range(sum(places), 0, -1) if sum(min(p, n) for p in places) >= n * nodes)
    most = next(fitting, 0)
    if (replicas or 1) > most:
        each = f" with {share} GPUs" if on_gpus else ""
        raise UsageError(
            f"the Ray cluster has room for {most} replicas, not {replicas or 1}: each needs "
            f"{nodes} host{'s' * (nodes > 1)}{each}\n"
            f"  Its hosts have these {resource}s: {', '.join(f'{size:g}' for size in sizes)}."
        )
    amount = share if on_gpus else math.floor(min(sizes) / crowd * 1000) / 1000
    return ReplicaResources(
        replicas or most, nodes, {resource: amount if amount < 1 else int(amount)}
    )
