"""What a rollback aims at."""

from pdserve.control import history
from pdserve.engine import model
from pdserve.topology.assignments import DeploymentSpec
from pdserve.topology.document import from_document, to_document

OLD, NEW = "a" * 40, "b" * 40
KEYS = {"model": "org/m", "prefill": {"tp": 2, "ep": 2, "gpus": [2, 3]}, "decode": {"args": ["-x"]}}


def test_a_branch_that_has_moved_is_pinned_and_nothing_else_changes():
    spec = DeploymentSpec(from_document(KEYS))
    assert history.pinned(spec, {"m": OLD}, lambda _: OLD) is spec
    for now in (NEW, None):
        goal = history.pinned(spec, {"m": OLD}, lambda _, now=now: now)
        assert to_document(goal.topology) == to_document(spec.topology) | {"revision": OLD}
        again, _ = DeploymentSpec.restore(spec.file, goal.record())
        assert again.topology.revision == OLD


def test_a_revision_is_the_commit_in_the_hubs_cache():
    topology = from_document(KEYS | {"revision": "main"})
    assert model.revision_in(topology, f"/c/models--org--m/snapshots/{OLD}") == OLD
    assert model.revision_in(topology, "/models/mine") is None
