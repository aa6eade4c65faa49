"""The deployments that this host can be tested with, and why not the others."""

import contextlib
import difflib
import importlib.util
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pdserve.engine import install
from pdserve.errors import UsageError
from pdserve.host.extras import install_command
from pdserve.host.inventory import Inventory
from pdserve.sizing.errors import HubUnreachableError, UnreadableModelError
from pdserve.sizing.source import read_shape
from pdserve.topology import reserved
from pdserve.topology.document import from_document, to_document
from pdserve.topology.model import SingleNodeTopology, Topology

RDMA = "mooncake-rdma"
BACKENDS = ("nixl", "mooncake", RDMA)
REFERENCE = "direct"
UNEQUAL = "unequal-tp"
MODELS = {"cuda": "Qwen/Qwen3-0.6B", "cpu": "HuggingFaceTB/SmolLM2-135M-Instruct"}
CHUNKS = {"cuda": 2048, "cpu": 512}  # tokens to a prefill step, of which a long prompt takes three


@dataclass(frozen=True)
class Order:
    """What the user asked for."""

    model: str | None = None
    device: str = "cuda"
    engine: str = "sglang"
    backends: Sequence[str] = BACKENDS
    args: str | None = None

    def __post_init__(self) -> None:
        if self.device not in MODELS:
            raise UsageError(f"no device is named {self.device}\n  There are: {', '.join(MODELS)}.")


@dataclass(frozen=True)
class Case:
    name: str
    topology: Topology
    obstacle: str | None = None  # why it cannot run here


def reference(order: Order, host: Inventory) -> Case:
    """The undivided worker that judges the others' text."""
    return _case(REFERENCE, order, host, {"direct": 1}, {})


def split(order: Order, host: Inventory) -> list[Case]:
    cases = []
    for name in dict.fromkeys(map(_known, order.backends)):
        transfer: dict[str, Any] = {"backend": name.partition("-")[0]}
        if name == RDMA:
            transfer |= {"force_rdma": True, "ib_device": "auto"}
        # Only Mooncake can switch a role, and that takes a worker that can be spared.
        decodes = 2 if name != "nixl" and _seats(order, host) > 2 else 1
        cases.append(_case(name, order, host, {"prefill": 1, "decode": decodes}, transfer))
    return cases


def unequal(order: Order, host: Inventory) -> Case:
    """A prefill of one rank and a decode of two, over the first backend that can run. The KV of
    each token is then divided between ranks, which is other code and NCCL's first use.
    """
    cases = split(order, host)
    like = next((case for case in cases if not case.obstacle), cases[0])
    keys = to_document(like.topology) | {"share_gpus": False}
    keys |= {"prefill": {"count": 1}, "decode": {"count": 1, "tp": 2}}
    kinds = Counter(gpu.name for gpu in host.gpus if not gpu.busy and not gpu.mig)
    if order.engine == "sglang" and (
        order.device == "cpu" or kinds.total() < 3 or max(kinds.values()) < 2
    ):
        obstacle = like.obstacle or "it takes three free GPUs, two of them alike"
        return replace(like, name=UNEQUAL, obstacle=obstacle)
    return Case(UNEQUAL, from_document(keys), like.obstacle)


def context(case: Case) -> int | None:
    """The most tokens that a request may have. Raises `UsageError` if there is no such model."""
    model = case.topology.models[0]
    limits = [int(reserved.number_of(model.extra_server_args, "--context-length") or 0)]
    if model.engine == "sglang" and not case.obstacle:
        with contextlib.suppress(HubUnreachableError, UnreadableModelError):  # a start will say
            limits.append(read_shape(model.model_path, quick=True).context or 0)
    return min(filter(None, limits), default=None)


def _known(given: str) -> str:
    if (name := given.lower().replace("_", "-")) in BACKENDS:
        return name
    hint = "".join(f"Did you mean {n}? " for n in difflib.get_close_matches(name, BACKENDS, 1))
    raise UsageError(f"no backend is named {given}\n  {hint}There are: {', '.join(BACKENDS)}.")


def _needs_cards(order: Order) -> bool:
    return order.device == "cuda" and order.engine == "sglang"


def _seats(order: Order, host: Inventory) -> int:
    """How many workers there is room for, up to the three that any case takes."""
    idle = [gpu for gpu in host.gpus if not gpu.busy]
    can_share = bool(idle) and not any(gpu.exclusive for gpu in idle)
    return 3 if can_share or not _needs_cards(order) else len(idle)


def _case(
    name: str, order: Order, host: Inventory, counts: Mapping[str, int], transfer: dict[str, Any]
) -> Case:
    workers = sum(counts.values())
    keys: dict[str, Any] = {
        "model": order.model or MODELS[order.device],
        "device": order.device,
        "engine": order.engine,
        "transfer": transfer,
        "args": f"--chunked-prefill-size {CHUNKS[order.device]} {order.args or ''}",
        "router": {"port": 0},
        "health": {"max_restarts": 2},
    }
    if order.device == "cpu":  # where one honest prefill step can outlast the usual patience
        keys["health"] |= {"hang": 60}
    keys |= {role: {"count": count} for role, count in counts.items()}
    if _needs_cards(order) and host.gpus:
        idle = sum(not gpu.busy for gpu in host.gpus)
        keys |= {"gpu_budget": len(host.gpus), "share_gpus": idle < workers}
    topology = from_document(keys)
    return Case(name, topology, _obstacle(order, host, topology))


def _obstacle(order: Order, host: Inventory, topology: Topology) -> str | None:
    model = topology.models[0]
    if _needs_cards(order) and not host.gpus:
        why = f" ({host.driver_error})" if host.driver_error else ""
        return f"no GPU is visible{why}; `--device cpu` tests what a CPU can"
    if not (seats := _seats(order, host)):
        return "every GPU is in use"
    if seats < len(topology.workers):
        return "the one free GPU is in exclusive mode, so two workers cannot share it"
    if model.force_rdma and order.engine == "simulated":
        return "the simulated engine has no RDMA"
    if model.force_rdma and not any(device.active for device in host.rdma):
        return "no RDMA device is active"
    return _not_installed(model) if order.engine == "sglang" else None


def _not_installed(model: SingleNodeTopology) -> str | None:
    """One that is installed and does not load is a failure, which the start will explain."""
    on_cpu, backend = model.device == "cpu", model.transfer_backend
    if install.engine_version() is None:
        # On CUDA, an SGLang of another Python will do. Nothing is known of its backends.
        elsewhere = not on_cpu and install.executable() != "sglang"
        return None if elsewhere else f"SGLang is not installed. Run: {install_command('sglang')}"
    if not model.prefill_workers or importlib.util.find_spec(backend):
        return None
    extra = "mooncake-cpu" if on_cpu and backend == "mooncake" else backend
    return f"{backend} is not installed. Run: {install_command(extra)}"
