"""What is asked of the host itself, before any deployment. They end as `checks` do."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path

from pdserve.allocation.allocator import dry_run
from pdserve.diagnosis.catalogue import finding
from pdserve.engine import install, toolkit
from pdserve.errors import PdserveError
from pdserve.host import cuda_order
from pdserve.host.inventory import Inventory
from pdserve.selftest.checks import SkipError
from pdserve.topology.document import from_document
from pdserve.topology.model import Topology


def _require_cuda(host: Inventory, topology: Topology) -> None:
    if topology.device != "cuda" or topology.engine == "simulated" or not host.gpus:
        raise SkipError("no GPU is used")


def compiler(host: Inventory, topology: Topology, env: Mapping[str, str] = os.environ) -> str:
    """Kernels in a cache can hide a broken compiler until a user's request needs another."""
    _require_cuda(host, topology)
    if not install.torch_cuda():
        raise SkipError("this Python has no PyTorch for CUDA, so workers bring their own")
    env = {**env, **toolkit.environment(env)}
    home = toolkit.home_of(env)
    if defect := toolkit.defect(home) or toolkit.trial(env):
        raise PdserveError(f"{defect.evidence}. {finding(defect.code, defect.evidence).fix}")
    return f"nvcc {'.'.join(map(str, toolkit.release(home) or ()))} in {home} builds a kernel"


def mixed_cards(
    host: Inventory,
    topology: Topology,
    ask: Callable[[Mapping[str, str]], list[str] | None] = cuda_order.ask,
    host_file: Path | None = None,
) -> str:
    """SGLang compiles for device 0 of a worker's mask, whichever card it runs on. So CUDA is asked
    what that device is, with the variables that a worker on each kind of card would get.
    """
    _require_cuda(host, topology)
    kinds = {gpu.name: gpu for gpu in host.gpus}
    if len(kinds) == 1:
        raise SkipError("all GPUs are alike")
    names = {(gpu.uuid or "")[4:]: gpu.name for gpu in host.gpus}
    for gpu in kinds.values():
        keys = {"model": topology.models[0].model_path, "gpu_budget": len(host.gpus)}
        pinned = from_document(keys | {"direct": {"gpus": [gpu.id]}, "router": {"port": 0}})
        seen = ask(dry_run(pinned, host_file).process(pinned.workers[0].worker_id).environment())
        if not seen:
            raise PdserveError(f"CUDA shows no device to a worker on GPU {gpu.id}")
        if (first := names.get(seen[0], "an unknown card")) != gpu.name:
            raise PdserveError(f"a worker on GPU {gpu.id} ({gpu.name}) would compile for {first}")
    return f"a worker's first device is of its own kind on {', '.join(kinds)}"
