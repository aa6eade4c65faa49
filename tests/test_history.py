import pytest

from pdserve import UsageError, history
from pdserve.store import Store
from pdserve.topology.assignments import DeploymentSpec
from pdserve.topology.document import from_document, to_document


def spec(**tokens):
    models = [
        {
            "model": name,
            "direct": {"env": {"MAX_TOKENS": "12345678"} | ({"HF_TOKEN": token} if token else {})},
        }
        for name, token in tokens.items()
    ]
    return DeploymentSpec(from_document({"engine": "simulated", "models": models}), {})


def test_secrets_are_not_stored_and_each_model_gets_its_present_one_back(tmp_path, monkeypatch):
    monkeypatch.setenv("PDSERVE_HOME", str(tmp_path))
    old = to_document(spec(a="old-secret-a", b="old-secret-b").file)
    facts = {"number": 1, "time": 0, "command": "up", "differences": [], "models": []}
    with (store := Store("sim")).own():
        history.write(store, [history.StoredEntry(**facts, id="1", file=old, assigned={})])
    assert "secret" not in store.history_file.read_text()
    assert "12345678" in store.history_file.read_text()
    [entry] = history.read(store)
    back = entry.spec(spec(b="new-secret-b", a="new-secret-a"))
    assert to_document(back.file) == to_document(spec(a="new-secret-a", b="new-secret-b").file)
    with pytest.raises(UsageError, match="needs HF_TOKEN"):
        entry.spec(spec(a="new-secret-a", b=None))
