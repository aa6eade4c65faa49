"""The real hub client against a small hub on loopback."""

import asyncio
import hashlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest.mock import Mock

import pytest
from support import write_topology

import pdserve
from pdserve.child.fetch import second_copy
from pdserve.engine import model
from pdserve.process.tasks import TroubleError
from pdserve.store import Store
from pdserve.supervisor.preparation.download import fetch
from pdserve.supervisor.preparation.preparer import Preparer

COMMIT = "c" * 40
MB = 1 << 20
FILES = {
    "config.json": b"{}",
    "model.safetensors": bytes(60 * MB),
    "pytorch_model.bin": b"twice",
    "consolidated.safetensors": b"again",
    "onnx/model.onnx": b"thrice",
}


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        if "/org/tiny" not in self.path:
            return self.reply(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        if "/tree/" in self.path:
            tree = [
                {"type": "file", "path": n, "size": len(d), "oid": self.etag(n)}
                for n, d in FILES.items()
            ]
            return self.reply(200, json.dumps(tree).encode())
        if self.path.startswith("/api/"):
            info = {"id": "org/tiny", "sha": COMMIT, "siblings": [{"rfilename": n} for n in FILES]}
            return self.reply(200, json.dumps(info).encode())
        name = self.path.split("/", 5)[5]
        return self.reply(200, FILES[name], {"X-Repo-Commit": COMMIT, "ETag": self.etag(name)})

    def etag(self, name):
        return hashlib.sha1(name.encode()).hexdigest()

    def reply(self, status, data, headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        for start in range(0, len(data) if self.command == "GET" else 0, MB):
            if start and self.server.stuck:
                self.server.over.wait()
                return
            self.wfile.write(data[start : start + MB])
            time.sleep(self.server.seconds_per_mb if start else 0)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.stuck, server.seconds_per_mb, server.over = False, 0, threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        yield server
        server.over.set()
        server.shutdown()


@pytest.fixture
def download(hub, tmp_path):
    def download(model="org/tiny", stall=60, on_bytes=max, **env):
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "no_proxy": "*"}
        env |= {"HF_HOME": str(tmp_path / "hf"), "HF_HUB_CACHE": str(tmp_path / "hf/hub")}
        path = write_topology(tmp_path, model=model, env=env, timeouts={"stall": stall})
        with (store := Store("fetch")).own():
            return Path(asyncio.run(fetch(pdserve.load_topology(path), store, on_bytes)))

    return download


def test_a_slow_download_outlasts_the_time_out_and_is_then_found_offline(hub, download):
    hub.seconds_per_mb, seen = 0.08, []
    folder = download(stall=3, on_bytes=lambda done, total: seen.append(done / total))
    assert sorted(path.name for path in folder.iterdir()) == ["config.json", "model.safetensors"]
    assert any(0.1 < share < 0.9 for share in seen)
    assert download(HF_HUB_OFFLINE="1") == folder


def test_a_download_that_stops_is_given_up(hub, download):
    hub.stuck = True
    with pytest.raises(TroubleError, match="download of org/tiny made no progress"):
        download(stall=1)


def test_an_unknown_model_is_explained(download):
    with pytest.raises(TroubleError, match="cannot fetch org/nope: no such folder or hub model"):
        download("org/nope")


@pytest.mark.parametrize(
    ("name", "files", "left"),
    [
        ("Mistral-7B", "params.json consolidated.safetensors model-1-of-3.safetensors", "consol"),
        ("Mistral-Small-4", "params.json consolidated-1.safetensors model.safetensors", "model"),
        ("Mistral-Small-4", "consolidated.safetensors model.safetensors", "consol"),
        ("Pixtral", "params.json consolidated.safetensors model.safetensors.index.json", ""),
        ("Qwen3", "model.safetensors", ""),
    ],
)
def test_of_two_formats_the_one_that_sglang_reads_is_fetched(name, files, left):
    patterns = second_copy(f"org/{name}", files.split())
    assert [pattern[: len(left)] for pattern in patterns] == ([left] if left else [])


def test_both_are_fetched_for_a_user_who_chooses(tmp_path):
    topology = pdserve.load_topology(write_topology(tmp_path, args="--load-format mistral"))
    assert model.fetch_process(topology).argv[-1] == "--every-format"


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        ("--speculative-draft-model org/d", [("org/d", None)]),
        (
            "--speculative-draft-model=org/d --speculative-draft-model-revision v2",
            [("org/d", "v2")],
        ),
        ("--speculative-draft-model-path /a/folder", []),
    ],
)
def test_a_draft_model_on_the_hub_is_one_more_to_fetch(tmp_path, args, expected):
    path = write_topology(tmp_path, engine="sglang", revision="v1", args=args)
    drafts = model.drafts(pdserve.load_topology(path))
    assert [(each.model_path, each.revision) for each in drafts] == expected


def test_a_draft_is_fetched_though_its_model_is_a_local_folder(hub, tmp_path):
    env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "no_proxy": "*"}
    env |= {"HF_HOME": str(tmp_path / "hf"), "HF_HUB_CACHE": str(tmp_path / "hf/hub")}
    keys = {"model": str(tmp_path), "args": "--speculative-draft-model org/tiny", "env": env}
    topology = pdserve.load_topology(write_topology(tmp_path, engine="sglang", **keys))
    with (store := Store("fetch")).own():
        preparer = Preparer(Mock(allocation=Mock(folder=model.local_folder)), store, *[Mock()] * 4)
        asyncio.run(preparer._fetch(topology))
    assert list(tmp_path.glob("hf/hub/models--org--tiny/snapshots/*/model.safetensors"))
