"""Reading from a hub, against one on loopback."""

import socket
import threading

import pytest
from model_files import COMMIT, F16, Q4_K, Q8_0, FakeHub, File, llama_gguf, safetensors, save, text
from published_models import MODELS

from pdserve.errors import UsageError
from pdserve.sizing import errors
from pdserve.sizing.source import read_model, read_shape

CONFIG = {"config.json": text(MODELS["Llama-3.1-8B"].config)}
SMALL = CONFIG | {"model.safetensors": safetensors({"w": ("BF16", 1000, 1000)})}
LIMIT = 20_000_000


@pytest.fixture(scope="module")
def _hub():
    with FakeHub().running() as hub:
        yield hub


@pytest.fixture
def hub(_hub, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    _hub.reset()
    _hub.files = dict(SMALL)
    _hub.env = {"HF_ENDPOINT": _hub.url, "HF_HOME": str(tmp_path)}
    return _hub


def put_in_cache(folder, files):
    root = folder / "hub/models--org--model"
    save(root, {"refs/main": File(COMMIT.encode(), 40)})
    save(root / "snapshots" / COMMIT, files)


@pytest.mark.parametrize("sizes", [True, False])
def test_a_repository(hub, sizes):
    hub.sizes = sizes
    hub.files["pytorch_model.bin"] = File(b"", 10**9)
    shape = read_shape("org/model", env=hub.env)
    assert (shape.params, shape.weight_bytes, shape.licence) == (10**6, 2 * 10**6, "mit")
    assert shape.download_bytes == sum(file.size for file in SMALL.values())
    assert sum(hub.sent) < 50_000


def test_revisions(hub):
    assert read_shape("org/model@refs/pr/1", env=hub.env).revision == "refs/pr/1"
    assert (
        read_shape("https://huggingface.co/org/model/tree/main", env=hub.env).source == "org/model"
    )
    with pytest.raises(errors.ModelMissingError, match="no revision 'v9'"):
        read_shape("org/model", revision="v9", env=hub.env)


@pytest.mark.parametrize(("tensors", "counted_from"), [(150, "headers"), (1300, "file sizes")])
def test_160_shards_stay_under_the_limit(hub, tensors, counted_from):
    names = (f"model.layers.0.mlp.experts.{number}.gate_proj.weight" for number in range(tensors))
    shard = safetensors(dict.fromkeys(names, ("BF16", 2048, 1024)))
    hub.files = CONFIG | {f"model-{n:05}-of-00160.safetensors": shard for n in range(1, 161)}
    hub.files["model.safetensors.index.json"] = File(b"{", 30 << 20)
    shape = read_shape("org/model", env=hub.env)
    assert shape.counted_from == counted_from
    assert shape.weight_bytes == pytest.approx(160 * tensors * (4 << 20), rel=0.001)
    assert sum(hub.sent) < LIMIT


def test_gguf_quantisations_share_one_reading_of_the_tokenizer(hub):
    tokens = ["x" * 1000] * 8000
    hub.files = {f"m-Q4_{n}.gguf": llama_gguf(Q4_K, tokens=tokens)[0] for n in "01"}
    hub.files["m-Q8_0.gguf"] = llama_gguf(Q8_0, tokens=tokens)[0]
    parts = llama_gguf(F16, parts=3, tokens=tokens)
    hub.files |= {f"F16/m-0000{n}-of-00003.gguf": part for n, part in enumerate(parts, 1)}
    hub.files["mmproj-m-f16.gguf"] = File(b"", 10**8)
    model = read_model("org/model", env=hub.env)
    bits = [shape.weight_bytes * 8 / shape.params for shape in model.variants]
    assert bits == pytest.approx([4.5, 4.5, 8.5, 16], rel=0.001)
    assert list(model.projectors) == ["mmproj-m-f16.gguf"]
    assert sum(hub.sent) < LIMIT / 2
    assert read_shape("org/model:q8_0", env=hub.env).source == "org/model/m-Q8_0.gguf"
    with pytest.raises(errors.ModelMissingError, match="Q4_0, Q4_1, Q8_0"):
        read_shape("org/model/absent.gguf", env=hub.env)


def test_a_gguf_header_beyond_the_limit_still_gives_its_dimensions(hub):
    hub.files = {"m.gguf": llama_gguf(Q8_0, tokens=["x" * 5000] * 5000)[0]}
    shape = read_shape("org/model", env=hub.env)
    assert (shape.params, shape.kv_bytes_per_token) == (None, 131_072)
    assert shape.weight_bytes == hub.files["m.gguf"].size
    assert sum(hub.sent) < LIMIT


def test_a_server_that_ignores_ranges_is_not_read_to_the_end(hub):
    hub.ranges = False
    hub.files["model.safetensors"] = safetensors({f"w{n}": ("BF16", 10**7) for n in range(500)})
    assert read_shape("org/model", env=hub.env).params == 5 * 10**9


def test_the_token_follows_a_redirect_only_within_the_hub(hub, tmp_path):
    hub.token = "hf_secret"
    with pytest.raises(errors.ModelGatedError, match=r"gated\n.*licence.*HF_TOKEN"):
        read_shape("org/model", env=hub.env)
    with pytest.raises(errors.ModelGatedError, match="account of your token") as caught:
        read_shape("org/model", env=hub.env | {"HF_TOKEN": "hf_wrong"})
    assert "hf_wrong" not in str(caught.value)

    (tmp_path / "token").write_text("hf_secret\n")
    hub.storage = hub.url
    assert read_shape("org/model", env=hub.env).gated
    assert {token for path, token in hub.seen if "stored" in path} == {"Bearer hf_secret"}
    with FakeHub().running() as storage:
        hub.storage, storage.files = storage.url, hub.files
        assert read_shape("org/model", env=hub.env).params == 10**6
    assert {token for _, token in storage.seen} == {None}


@pytest.mark.parametrize(
    ("failure", "said"),
    [
        ((429, b"", {"Retry-After": 30}), r"rate-limiting.*\n.*in 30 s.*HF_TOKEN"),
        ((429, b"", {"RateLimit": '"api";r=0;t=55'}), "in 55 s"),
        ((503, b"busy"), "answers 503"),
        ((200, b"<html>Sign in to the network"), "not the hub's JSON"),
        ((302, b"", {"Location": "/again"}), "in a circle"),
    ],
)
def test_a_failing_hub(hub, failure, said):
    hub.failure = failure
    with pytest.raises(errors.HubUnreachableError, match=said) as caught:
        read_shape("org/model", env=hub.env)
    assert not isinstance(caught.value, UsageError)


def test_a_hub_that_is_down_or_silent(hub):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        down = {"HF_ENDPOINT": f"http://user:secret@127.0.0.1:{closed.getsockname()[1]}"}
        with pytest.raises(errors.HubUnreachableError, match="cannot reach the hub") as caught:
            read_shape("org/model", env=hub.env | down)
    assert "secret" not in str(caught.value)
    hub.stall = threading.Event()
    try:
        with pytest.raises(errors.HubUnreachableError, match="no full answer within"):
            read_shape("org/model", env=hub.env, timeout=0.2)
    finally:
        hub.stall.set()


def test_what_is_missing_or_damaged(hub):
    with pytest.raises(errors.ModelMissingError, match="not found"):
        read_shape("org/absent", env=hub.env)
    for file, said in (
        (SMALL["model.safetensors"]._replace(size=50), "truncated"),
        (File(b"\xff" * 8, 10**9), "header claims"),
    ):
        hub.files["model.safetensors"] = file
        with pytest.raises(errors.UnreadableModelError, match=said):
            read_shape("org/model", env=hub.env)
    hub.files = {"config.json": File(b"{", 10**9)}
    with pytest.raises(errors.UnreadableModelError, match="over 8 MiB"):
        read_shape("org/model", env=hub.env)
    assert sum(hub.sent) < 100_000


def test_quick_and_offline_reads_use_the_cache(hub, tmp_path):
    offline = hub.env | {"HF_HUB_OFFLINE": "1"}
    with pytest.raises(errors.HubUnreachableError, match="HF_HUB_OFFLINE"):
        read_shape("org/model", env=offline)
    assert read_shape("org/model", env=hub.env, quick=True).counted_from == "file sizes"
    assert len(hub.seen) == 2

    put_in_cache(tmp_path, SMALL)
    assert read_shape("org/model", env=hub.env, quick=True).download_bytes == 0
    assert read_shape("org/model", env=offline).params == 10**6
    assert len(hub.seen) == 2
    hub.failure = (503,)
    assert "from the cache" in read_shape("org/model", env=hub.env).notes[0]
