"""A host, for a person to read."""

from pdserve.host.inventory import Gpu, Inventory, Link
from pdserve.preflight.workers import size
from pdserve.tables import aligned


def describe(inventory: Inventory) -> str:
    limit = inventory.memlock_bytes
    facts = [
        inventory.cpus and f"{inventory.cpus} CPUs",
        inventory.memory_bytes and f"{size(inventory.memory_bytes)} of memory",
        len(inventory.numa) > 1 and f"{len(inventory.numa)} NUMA nodes",
        inventory.shm_bytes is not None and f"{size(inventory.shm_bytes)} free in /dev/shm",
    ]
    lines = [f"Host: {', '.join(map(str, filter(None, facts))) or 'not described'}"]
    cuda = f" (CUDA {inventory.cuda})" if inventory.cuda else ""
    driver = f", driver {inventory.driver}{cuda}" if inventory.driver else ""
    lines.append(f"GPUs: {len(inventory.gpus) or 'none'}{driver}")
    lines += _columns([_gpu(gpu, len(inventory.gpus)) for gpu in inventory.gpus])
    lines.append(f"RDMA devices: {len(inventory.rdma) or 'none'}")
    if inventory.rdma:
        ways = {"nvidia_peermem": inventory.peermem, "dma-buf": inventory.dmabuf}
        lines[-1] += f", GPUDirect by {' or '.join(w for w in ways if ways[w]) or 'no known way'}"
        if limit is not None:
            lines[-1] += f", locked memory {'unlimited' if limit < 0 else size(limit)}"
    rates = "{:g} Gb/s".format
    lines += _columns(
        [
            [
                f"{d.name}:{p.number}",
                p.state,
                p.link_layer,
                rates(p.rate_gbps) if p.rate_gbps else "",
            ]
            for d in inventory.rdma
            for p in d.ports
        ]
    )
    return "\n".join([*lines, *(f"Note: {note}" for note in inventory.notes)])


def _gpu(gpu: Gpu, count: int) -> list[str]:
    peers = [str(other) for other, link in sorted(gpu.links.items()) if link is Link.NVLINK]
    everyone = len(peers) == count - 1 > 1
    nic = min(gpu.nics, key=lambda name: list(Link).index(gpu.nics[name]), default=None)
    return [
        str(gpu.id),
        gpu.name + (" (MIG)" if gpu.mig else ""),
        size(gpu.memory_bytes),
        "" if gpu.numa_node is None else f"NUMA {gpu.numa_node}",
        f"NVLink to {'all' if everyone else ','.join(peers)}" if peers else "",
        f"nearest NIC {nic} ({gpu.nics[nic]})" if nic else "",
        f"{size(gpu.used_bytes)} in use" if gpu.busy else "",
    ]


def _columns(rows: list[list[str]]) -> list[str]:
    """Indented, and without the columns that are empty."""
    filled = filter(any, zip(*rows, strict=True))
    return [f"  {line}" for line in aligned(list(zip(*filled, strict=True)))]
