"""A topology as the keys of a file, and back: to send it, to store it or to edit it."""

from collections.abc import Mapping
from typing import Any

from pdserve.errors import ConflictError, Problem, TopologyError
from pdserve.topology import keys
from pdserve.topology.keys import Keys as Keys
from pdserve.topology.keys import Tree
from pdserve.topology.model import AUTO, MultiModelTopology, RoleSpec, SingleNodeTopology, Topology
from pdserve.topology.roles import Role
from pdserve.topology.rules import Violation
from pdserve.topology.validate import validate
from pdserve.topology.yaml_file import dotted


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
    found = _written(keys.OWN, vars(model))
    for role in Role:
        spec = RoleSpec.of(model, role)
        if spec.count:
            section = {"count": spec.count, "tp": spec.tp} | _written(keys.ROLE, vars(spec))
        else:  # an `ep` needs a `tp` that it divides
            section = _written(keys.ROLE, vars(spec)) | ({} if spec.ep == AUTO else {"tp": spec.ep})
        if section != {"count": 0}:
            found[str(role)] = section
    return {name: found[name] for name in keys.MODEL if name in found} | shared_keys(
        model, defaults
    )


def shared_keys(topology: Topology, defaults: Topology | None = None) -> Keys:
    """Those that a model can take from the top of a file, less what `defaults` gives it."""
    if defaults is None:
        return _written(keys.SHARED, vars(topology))
    inherited, found = (keys.from_attributes(keys.SHARED, vars(t)) for t in (defaults, topology))
    del found["args"][: len(inherited["args"])]
    return _other_than(inherited | {"args": []}, found)


def host_keys(topology: Topology) -> Keys:
    held = dict(vars(topology))
    # What was settled on loading is left to be settled again.
    if not topology.router_pinned:
        held["router_implementation"] = AUTO
    if topology.launcher == "fork" or (topology.device, topology.engine) != ("cpu", "sglang"):
        held["launcher"] = None
    # A budget that is left out would be that of whichever host reads the document.
    return _written(keys.HOST, held, always="gpu_budget")


def _written(tree: Tree, attributes: Mapping[str, Any], always: str = "") -> Keys:
    defaults = keys.from_attributes(tree, keys.to_attributes(tree, {}))
    defaults.pop(always, None)
    return _other_than(defaults, keys.from_attributes(tree, attributes))


def _other_than(defaults: Keys, given: Keys) -> Keys:
    return {
        key: _other_than(usual, value) if isinstance(usual, dict) and value else value
        for key, value in given.items()
        if (usual := defaults.get(key)) != value
    }
