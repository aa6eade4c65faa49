"""pytest fixtures. pytest finds them by itself wherever pdserve is installed."""

from collections.abc import Iterator

import pytest

import pdserve
from pdserve.testing import simulated_topology


@pytest.fixture
def pdserve_topology() -> "pdserve.SingleNodeTopology":
    """One simulated prefill and one decode. Override it for another shape."""
    return simulated_topology()


@pytest.fixture
def pdserve_deployment(
    pdserve_topology: "pdserve.SingleNodeTopology",
) -> "Iterator[pdserve.Deployment]":
    """A ready deployment of `pdserve_topology`."""
    with pdserve.serve(pdserve_topology) as deployment:
        yield deployment
