"""Gives each worker its GPUs and ports. It accepts a layout that `rules` will go on to refuse."""

import itertools
from collections.abc import Iterator, Sequence

from pdserve.topology.model import LOOPBACK, Role, WorkerSpec
from pdserve.topology.schema import ModelSection, TopologyFile


def lay_out(
    host: TopologyFile, models: Sequence[ModelSection], *, prefixed: bool
) -> list[list[WorkerSpec]]:
    """The workers of each model. Each role's ports run on from one model to the next."""
    free = _default_gpus(host, models)
    ports = {key: itertools.count(base) for key, base in host.ports}

    def workers(model: ModelSection) -> Iterator[WorkerSpec]:
        for role in Role:
            section = model.role(role)
            gpus = free if section.gpus is None else iter(section.gpus)
            for ordinal in range(section.count):
                yield WorkerSpec(
                    role=role,
                    ordinal=ordinal,
                    gpu_ids=tuple(itertools.islice(gpus, section.tp)),
                    host=worker_host(host.router.host),
                    port=next(ports[role]),
                    bootstrap_port=next(ports["bootstrap"]) if role is Role.PREFILL else None,
                    prefix=f"{model.served_name}/" if prefixed else "",
                    pinned=section.gpus is not None,
                )

    return [list(workers(model)) for model in models]


def explicit_gpus(models: Sequence[ModelSection]) -> set[int]:
    return {gpu for model in models for role in Role for gpu in model.role(role).gpus or ()}


def _default_gpus(host: TopologyFile, models: Sequence[ModelSection]) -> Iterator[int]:
    """In order, skipping those given explicitly. Shared ones come round again."""
    explicit = explicit_gpus(models)
    if host.share_gpus:
        return itertools.cycle(sorted(range(host.gpu_budget), key=explicit.__contains__))
    return (gpu for gpu in itertools.count() if gpu not in explicit)


def worker_host(router_host: str) -> str:
    """Workers have no authentication, so they never follow the router beyond loopback."""
    is_loopback = router_host.startswith("127.") and router_host.replace(".", "").isdigit()
    return router_host if is_loopback else LOOPBACK
