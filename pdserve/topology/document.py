"""A topology as the keys of a file, and back: to send it, to store it or to edit it."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from pdserve.errors import ConflictError, Problem, TopologyError
from pdserve.topology.model import (
    DEFAULT_PORT_BASES,
    LOOPBACK,
    Health,
    MultiModelTopology,
    Role,
    SingleNodeTopology,
    Timeouts,
    Topology,
)
from pdserve.topology.rules import Violation
from pdserve.topology.validate import validate
from pdserve.topology.yaml_file import dotted

Keys = dict[str, Any]

_TRANSFER = {"backend": "auto", "force_rdma": False, "ib_device": None, "role_switch": True}
_ROUTER = {"host": LOOPBACK, "port": 8000, "implementation": "auto", "args": []}


def to_document(topology: Topology) -> Keys:
    """What is at its default is left out. Secrets in `env` are not."""
    if isinstance(topology, MultiModelTopology):
        items = [model_keys(model, topology) for model in topology.models]
        return {"models": items} | shared_keys(topology) | host_keys(topology)
    return model_keys(topology) | host_keys(topology)


def from_document(document: Mapping[str, Any]) -> Topology:
    """Raises `ConflictError` if all that is wrong is a lack of room, else `TopologyError`."""
    no_room = []

    def locate(violation: Violation) -> Problem:
        no_room.append(violation.no_room)
        return Problem(dotted(violation.path), violation.message, violation.fix)

    try:
        return validate(dict(document), locate)
    except TopologyError as error:
        if all(no_room):
            raise ConflictError(str(error)) from None
        raise


def model_keys(model: SingleNodeTopology, defaults: Topology | None = None) -> Keys:
    keys: Keys = {"model": model.model_path, "name": model.model_name}
    keys |= _given(revision=model.revision)
    for role in Role:
        workers = model.workers_of(role)
        section = _given(
            gpus=[gpu for worker in workers if worker.pinned for gpu in worker.gpu_ids],
            ep=None if model.ep_for(role) == "auto" else model.ep_for(role),
            args=list(getattr(model, f"{role}_extra_server_args")),
            env=dict(getattr(model, f"{role}_env")),
        )
        if workers:
            keys[str(role)] = {"count": len(workers), "tp": workers[0].tp_size} | section
        elif section:
            keys[str(role)] = (
                {"count": 0} | section | ({"tp": section["ep"]} if "ep" in section else {})
            )
    if model.rebalance:
        keys["rebalance"] = asdict(model.rebalance)
    return keys | shared_keys(model, defaults)


def shared_keys(topology: Topology, defaults: Topology | None = None) -> Keys:
    """Those that a model can take from the top of a file, less what `defaults` gives it."""
    keys = _given(
        transfer=_other_than(_transfer(defaults) if defaults else _TRANSFER, _transfer(topology)),
        args=list(topology.extra_server_args[len(defaults.extra_server_args) if defaults else 0 :]),
        env=_other_than(dict(defaults.env if defaults else ()), dict(topology.env)),
    )
    if topology.trust_remote_code != bool(defaults and defaults.trust_remote_code):
        keys["trust_remote_code"] = topology.trust_remote_code
    return keys


def host_keys(topology: Topology) -> Keys:
    router = {
        "host": topology.router_host,
        "port": topology.router_port,
        "implementation": topology.router_implementation if topology.router_pinned else "auto",
        "args": list(topology.router_args),
    } | _given(
        api_key=topology.api_key_variable and f"${topology.api_key_variable}",
        allow_unauthenticated=topology.allow_unauthenticated,
    )
    could_fork = topology.device == "cpu" and topology.engine == "sglang"
    return _given(
        device=topology.device != "cuda" and topology.device,
        engine=topology.engine != "sglang" and topology.engine,
        launcher=could_fork and topology.launcher != "fork" and topology.launcher,
        spare=topology.spare,
        gpu_budget=topology.total_gpu_budget,
        share_gpus=topology.share_gpus,
        waive=list(topology.waive),
        router=_other_than(_ROUTER, router),
        admin=_given(port=topology.admin_port),
        ports=_other_than(DEFAULT_PORT_BASES, dict(topology.port_bases)),
        timeouts=_other_than(asdict(Timeouts()), asdict(topology.timeouts)),
        health=_other_than(asdict(Health()), asdict(topology.health)),
    )


def _transfer(topology: Topology) -> Keys:
    values = (topology.transfer_backend, topology.force_rdma, topology.ib_device)
    return dict(zip(_TRANSFER, (*values, topology.role_switch), strict=True))


def _given(**keys: Any) -> Keys:
    return {key: value for key, value in keys.items() if value}


def _other_than(defaults: Mapping[str, Any], keys: Mapping[str, Any]) -> Keys:
    return {key: value for key, value in keys.items() if (key, value) not in defaults.items()}
