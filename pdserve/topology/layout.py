"""Gives each worker its GPUs and ports. It accepts a layout that `rules` will go on to refuse."""

import itertools

from pdserve.topology.model import LOOPBACK, Role, WorkerSpec
from pdserve.topology.schema import TopologyFile


def lay_out(file: TopologyFile) -> list[WorkerSpec]:
    """Default GPUs go in order to prefill, decode and direct, skipping those given explicitly."""
    explicit = {gpu for role in Role for gpu in file.role(role).gpus or ()}
    free = (gpu for gpu in itertools.count() if gpu not in explicit)
    # Workers have no authentication, so they never follow the router beyond loopback.
    host = file.router.host if _is_ipv4_loopback(file.router.host) else LOOPBACK
    workers = []
    for role in Role:
        section = file.role(role)
        gpus = free if section.gpus is None else iter(section.gpus)
        for ordinal in range(section.count):
            workers.append(
                WorkerSpec(
                    role=role,
                    ordinal=ordinal,
                    gpu_ids=tuple(itertools.islice(gpus, section.tp)),
                    host=host,
                    port=getattr(file.ports, role) + ordinal,
                    bootstrap_port=file.ports.bootstrap + ordinal if role is Role.PREFILL else None,
                )
            )
    return workers


def _is_ipv4_loopback(host: str) -> bool:
    return host.startswith("127.") and host.replace(".", "").isdigit()
