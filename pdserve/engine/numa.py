"""Keeps each rank on the NUMA node of its GPU."""

from collections.abc import Sequence


def numa_flags(nodes_in_mask_order: Sequence[int | None]) -> dict[str, list[str]]:
    """Takes the node of every GPU in the worker's mask, not only of its own.

    SGLang's help says that `--numa-node` is indexed by subprocess, but its code indexes it by
    the rank's position in the mask.
    """
    if None in nodes_in_mask_order or len(set(nodes_in_mask_order)) < 2:
        return {}
    return {"--numa-node": [str(node) for node in nodes_in_mask_order]}


def numa_env(*, has_numactl: bool) -> dict[str, str]:
    """SGLang binds by numactl, and not at all without it, unless told to bind from within."""
    return {} if has_numactl else {"SGLANG_NUMA_BIND_V2": "0"}
