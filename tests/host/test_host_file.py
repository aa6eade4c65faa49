import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pdserve.errors import UsageError
from pdserve.host import host_file
from pdserve.host.inventory import Link

HOSTS = Path(__file__).parent.parent / "hosts"
CARD = {"name": "H100", "memory": "80GB"}


@pytest.fixture
def read(tmp_path):
    def run(content):
        path = tmp_path / "host.json"
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return host_file.read(path)

    return run


@pytest.mark.parametrize("path", sorted(HOSTS.glob("*.json")), ids=lambda path: path.stem)
def test_an_example_reads_back_bare_or_inside_a_report(read, path):
    document = json.loads(path.read_text())
    inventory = host_file.read(path)
    assert host_file.to_json(inventory) == document
    assert read({"findings": [], "inventory": document}) == inventory


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_a_file_saved_on_windows(read, encoding):
    path = HOSTS / "busy-card.json"
    assert read(path.read_text().replace("\n", "\r\n").encode(encoding)) == host_file.read(path)


def test_a_short_one_written_by_hand(read):
    last = {"Name": "T4", "memory": "15360 MiB", "links": {"0": "nv4"}, "uuid": None}
    first, second, third = read({"GPUs": [CARD | {"count": "2"}, last]}).gpus
    assert (second.id, second.cuda_name, second.memory_bytes) == (1, "1", 80 << 30)
    assert (third.id, third.memory_bytes, first.links) == (2, 15 << 30, {2: Link.NVLINK})
    assert second.links == {}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "line 1: not valid JSON"),
        (b'{"gpus": "\xe9"}', "not UTF-8"),
        (b'{"gpus": [], "gpus": []}', "given twice"),
        pytest.param(b"[" * 100_000, "nested too deeply", id="deep"),
        pytest.param(b" " * (host_file.MAX_BYTES + 1), "limit of 4 MiB", id="large"),
        ([], "expected an object"),
        ({"findings": []}, "gpus: expected a list"),
        ({"format": 2, "gpus": []}, "format: is 2"),
        ({"gpus": [{"memory": "80GB"}]}, "gpus[0]: `name` is missing"),
        ({"gpus": [{"name": "A", "memory": 80}]}, "gpus[0].memory: expected a size with its unit"),
        ({"gpus": [{"name": "A", "memory_bytes": 80}]}, "too few"),
        ({"gpus": [CARD | {"name": "\x1b[2J"}]}, "gpus[0].name: expected text"),
        ({"gpus": [CARD | {"numanode": 0}]}, "did you mean `numa_node`"),
        ({"gpus": [CARD | {"used_bytes": -1}]}, "out of range"),
        ({"gpus": [CARD | {"count": 10**9}]}, "at most 256"),
        ({"gpus": [CARD | {"id": 1}]}, "ids must run from 0"),
        ({"gpus": [CARD | {"links": {"1": "NV"}}]}, "link to 1"),
        ({"gpus": [CARD | {"links": {"1": "fast"}}, CARD]}, "expected one of NV"),
        ({"gpus": [CARD | {"links": {"1": "NV"}}, CARD | {"links": {"0": "SYS"}}]}, "disagree"),
        ({"gpus": [CARD | {"nics": {"mlx5_0": "PIX"}}]}, "not under `rdma`"),
    ],
)
def test_a_wrong_file_is_refused_with_its_cause(read, content, message):
    with pytest.raises(UsageError, match=r"host\.json: ") as error:
        read(content)
    assert message in str(error.value)


def test_a_missing_file(tmp_path):
    with pytest.raises(UsageError, match="No such file"):
        host_file.read(tmp_path / "absent")


KEYS = st.sampled_from(["id", "count", "links", "nics", "holders", "mig", "memory", "pid", "0"])
JUNK = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["1", "NV", ""]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=4,
)


@settings(max_examples=80)
@given(key=KEYS, junk=JUNK)
def test_junk_is_refused_or_reads_back(read, key, junk):
    try:
        inventory = read({"gpus": [CARD, CARD | {key: junk}]})
    except UsageError:
        return
    assert read(host_file.to_json(inventory)) == inventory
