"""`make test-gpu`. With REHEARSE=1, what can be tried in host memory is."""

import contextlib
import importlib.util
import itertools
import os

import pytest
from gpu_rig import Card, Peer, Rehearsal, survey


@pytest.fixture(scope="session")
def card():
    if os.environ.get("REHEARSE"):
        return Rehearsal()
    gpus = survey().gpus
    if not gpus:
        pytest.skip("no GPU is visible")
    if os.environ.get("PYTEST_XDIST_WORKER"):
        pytest.skip("these need the card to themselves: run `make test-gpu`")
    assert importlib.util.find_spec("torch"), "these tests need torch: run `make test-gpu`"
    for gpu in gpus:
        if gpu.memory_bytes >= 4 * Card.pool and not (gpu.busy or gpu.mig or gpu.exclusive):
            return Card(gpu.uuid)
    pytest.skip("no whole GPU of 8 GiB is free for two processes to share")


@pytest.fixture
def start(card, tmp_path):
    """Starts a peer. The next test begins only once the card is as this one found it."""
    before, numbers = card.used(), itertools.count()
    with contextlib.ExitStack() as stack:

        def start(**env):
            peer = Peer(card.device, card.env() | env, tmp_path / f"peer-{next(numbers)}.log")
            stack.callback(peer.kill)
            return peer

        yield start
    assert card.frees(before), "memory is still taken, though every process has ended"
