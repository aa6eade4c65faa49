"""Turn one GPU host into a disaggregated prefill/decode LLM service."""

import importlib
from typing import TYPE_CHECKING

from pdserve._version import __version__

if TYPE_CHECKING:
    from pdserve.admin.client import AdminClient
    from pdserve.deployment import Deployment, serve
    from pdserve.errors import (
        AlreadyRunningError,
        ChangeError,
        ConflictError,
        NotRunningError,
        PdserveError,
        StartError,
        TopologyError,
        UsageError,
    )
    from pdserve.status.schema import Status
    from pdserve.topology.builder import build_single_node_topology
    from pdserve.topology.loader import load_topology
    from pdserve.topology.model import MultiModelTopology, SingleNodeTopology, WorkerSpec

__all__ = [
    "AdminClient",
    "AlreadyRunningError",
    "ChangeError",
    "ConflictError",
    "Deployment",
    "MultiModelTopology",
    "NotRunningError",
    "PdserveError",
    "SingleNodeTopology",
    "StartError",
    "Status",
    "TopologyError",
    "UsageError",
    "WorkerSpec",
    "__version__",
    "build_single_node_topology",
    "load_topology",
    "serve",
]

# Imported on first use: SGLang imports this package, for its plugin, in every process.
_HOMES = {
    "AdminClient": "admin.client",
    "MultiModelTopology": "topology.model",
    "Deployment": "deployment",
    "serve": "deployment",
    "Status": "status.schema",
    "build_single_node_topology": "topology.builder",
    "load_topology": "topology.loader",
    "SingleNodeTopology": "topology.model",
    "WorkerSpec": "topology.model",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'pdserve' has no attribute {name!r}")
        return getattr(importlib.import_module(f"pdserve.{_HOMES.get(name, 'errors')}"), name)

    def __dir__() -> list[str]:
        return __all__
