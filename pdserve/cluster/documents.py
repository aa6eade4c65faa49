"""The topology of a batch's own deployment, as the keys of a file, which can cross hosts."""

import copy
from dataclasses import dataclass
from typing import Any

from pdserve.batch.locations import is_url
from pdserve.cluster import fetching
from pdserve.errors import UsageError
from pdserve.host.discovery import discover
from pdserve.host.inventory import Inventory
from pdserve.planner.choose import topology_for
from pdserve.sizing.fit import fit, tp_problem
from pdserve.sizing.shape import Shape
from pdserve.sizing.source import read_shape
from pdserve.topology.document import from_document

Document = dict[str, Any]


@dataclass(frozen=True)
class ModelRequest:
    """A model for which the planner is to choose the topology."""

    model: str
    device: str | None = None
    engine: str | None = None


def private(document: Document) -> Document:
    """Only the batch will use it, so it listens on loopback, on whichever ports are free."""
    kept = {key: value for key, value in document.items() if key not in ("ports", "admin")}
    router = document.get("router") or {}
    if isinstance(gateway := kept.get("gateway"), dict):
        kept["gateway"] = {key: value for key, value in gateway.items() if key != "tls"}
    return kept | {
        "router": {key: router[key] for key in ("implementation", "args") if key in router}
        | {"port": 0}
    }


async def with_local_models(document: Document, *, hub_too: bool) -> Document:
    """Fetches each model to this host, and names its folder instead."""
    local = copy.deepcopy(document)
    for keys, model in zip(local.get("models", [local]), from_document(local).models, strict=True):
        if folder := await fetching.fetch(model, hub_too=hub_too):
            keys |= {"model": folder, "name": model.model_name}
            keys.pop("revision", None)
    return local


def gpus_of(document: Document) -> int:
    return 1 + max(gpu for worker in from_document(document).workers for gpu in worker.gpu_ids)


def on_gpus(device: str | None, engine: str | None) -> bool:
    return device != "cpu" and engine != "simulated"


async def planned(
    request: ModelRequest, *, nodes: int | None = 1, most_nodes: int = 1
) -> tuple[Document, str]:
    """For hosts like this one, with the reason. With `nodes` None, as few as hold the model."""
    model = await fetching.stage(request.model) if is_url(request.model) else request.model
    inventory = discover()
    if nodes in (None, 1):
        try:
            document, why = topology_for(model, inventory, device=request.device)
        except UsageError:
            if nodes == 1 or not inventory.gpus:
                raise
            nodes = hosts_needed(read_shape(model), inventory, most_nodes)
            if nodes in (None, 1):  # then room was not what it lacked, or there is none
                raise
    if nodes not in (None, 1):
        cards = len(inventory.gpus) if on_gpus(request.device, request.engine) else 0
        tp, device = nodes * (cards or 1), "cuda" if cards else "cpu"
        document = {"direct": {"count": 1, "tp": tp}, "gpu_budget": tp, "device": device}
        why = f"one worker of tp {tp} across {nodes} hosts, on {device}"
    given = {"model": request.model, "device": request.device, "engine": request.engine}
    return document | {key: value for key, value in given.items() if value}, why


def hosts_needed(shape: Shape, inventory: Inventory, most: int) -> int | None:
    cards, card_bytes = len(inventory.gpus), min(gpu.memory_bytes for gpu in inventory.gpus)
    for hosts in range(1, most + 1):
        tp = hosts * cards
        if fit(shape, card_bytes=card_bytes, tp=tp).fits and (
            hosts == 1 or not tp_problem(shape, tp)
        ):
            return hosts
    return None
