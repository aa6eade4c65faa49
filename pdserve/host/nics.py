"""Gives each GPU an RDMA device."""

from collections import Counter, defaultdict
from collections.abc import Collection

from pdserve.host.inventory import Gpu, Inventory, Link, RdmaDevice
from pdserve.host.placement_search import DISTANCE


def nearest_nics(inventory: Inventory, gpu_ids: Collection[int]) -> dict[int, str]:
    """Each GPU's nearest active device. Equally near ones are shared out by their speed.

    All the host's GPUs take part, so that the answer for one does not change as workers come
    and go.
    """
    rates = _network(inventory)
    users: Counter[str] = Counter()
    chosen = {}
    for gpu in inventory.gpus if rates else ():
        _, _, _, name = min(
            (_distance(gpu, nic), (users[nic.name] + 1) / rate, index, nic.name)
            for index, (nic, rate) in enumerate(rates.items())
        )
        users[name] += 1
        chosen[gpu.id] = name
    return {id_: name for id_, name in chosen.items() if id_ in gpu_ids}


def _network(inventory: Inventory) -> dict[RdmaDevice, float]:
    """InfiniBand cannot reach RoCE, so only the link layer with the most bandwidth is used."""
    ports = [(nic, port) for nic in inventory.rdma for port in nic.ports if port.state == "ACTIVE"]
    layers: defaultdict[str, dict[RdmaDevice, float]] = defaultdict(dict)
    for nic, port in [(nic, port) for nic, port in ports if port.gids] or ports:
        layers[port.link_layer].setdefault(nic, port.rate_gbps or 1)
    return max(layers.values(), key=lambda rates: sum(rates.values()), default={})


def _distance(gpu: Gpu, nic: RdmaDevice) -> int:
    link = gpu.nics.get(nic.name, Link.UNKNOWN)
    if link is Link.UNKNOWN and None not in (gpu.numa_node, nic.numa_node):
        link = Link.NODE if gpu.numa_node == nic.numa_node else Link.SYS
    return DISTANCE[link]
