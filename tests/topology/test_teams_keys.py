"""`gateway.keys` as it is written, and the keys as they are read."""

import json

import pytest

import pdserve
from pdserve.allocation import exposure
from pdserve.host import keyring
from pdserve.topology.document import from_document, to_document

SECRET = "SK_HUNTER2_HUNTER2"


@pytest.fixture
def load(tmp_path):
    def load(*teams, **router):
        document = {"model": "org/m", "direct": {}, "gateway": {"keys": teams}, "router": router}
        (tmp_path / "t.yaml").write_text(json.dumps(document))
        return pdserve.load_topology(tmp_path / "t.yaml")

    return load


@pytest.mark.parametrize(
    "team",
    [
        {"name": "a", "key": SECRET},
        {"name": "a", "key": {"value": SECRET}},
        {"name": "a", "key": "$A", "priority": SECRET},
        {"name": "a", "key": "$A", "models": []},
        {"name": "a", "key": "$A", "tokens_per_minute": 0},
        {"name": "pdserve", "key": "$A"},
        {SECRET: "a"},
        SECRET,
    ],
)
def test_a_bad_item_is_refused_and_not_quoted(load, team):
    with pytest.raises(pdserve.TopologyError, match="item 2") as refused:
        load({"name": "first", "key": "$FIRST"}, team)
    assert SECRET.lower() not in str(refused.value).lower()


def test_sources_have_one_form_and_survive_a_round_trip(load, tmp_path):
    spelt = ("${A}", {"env": "A"}, "file:k", {"file": "k"})
    topology = load(*({"Name": f"t{n}", "key": key, "models": "m"} for n, key in enumerate(spelt)))
    assert [team.key for team in topology.teams] == ["$A"] * 2 + [f"file:{tmp_path}/k"] * 2
    assert from_document(to_document(topology)) == topology


@pytest.mark.parametrize("saved", ["{}\n{}", "\ufeff{}\r\n\r\n {} \r\n"])
def test_a_key_file_is_read_however_it_was_saved(load, tmp_path, saved):
    (tmp_path / "k").write_bytes(saved.format("old-key-1", "new-key-2").encode())
    topology = load({"name": "a", "key": "file:k"})
    assert keyring.readable(topology.key_sources) == {"old-key-1", "new-key-2"}


@pytest.mark.parametrize(
    ("keys", "said"),
    [({}, "not set"), ({"$A": "short"}, "8 or more"), ({"$A": SECRET, "$B": SECRET}, "same key")],
)
def test_unusable_keys_are_refused(load, keys, said):
    topology = load({"name": "a", "key": "$A"}, {"name": "b", "key": "$B"})
    assert said in exposure.refusal(topology, "127.0.0.1", keys)


def test_only_named_keys_close_every_route(load):
    named, shared = load({"name": "a", "key": "$A"}), load(api_key="$A")
    assert exposure.refusal(load(), "0.0.0.0", {})
    assert not exposure.refusal(named, "0.0.0.0", {"$A": SECRET})
    assert exposure.warnings(named, "0.0.0.0") == exposure.warnings(shared, "127.0.0.1") == []
    assert "/get_server_info" in exposure.warnings(shared, "0.0.0.0")[0]
