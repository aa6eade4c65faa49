"""The gateway in a whole deployment, over HTTPS and with a key, as an operator meets it."""

import json
import os
import signal
import ssl
import subprocess
from types import SimpleNamespace

import httpx
import openai
import pytest
from clients import Asking, completion, make_certificate
from support import PDSERVE, causes, serve, wait_for, worker, write_topology

import pdserve
from pdserve.admin.metrics.exposition import samples

pytestmark = pytest.mark.slow

LONG = 600
KEYS = {
    "router": {"port": 0, "api_key": "$GATEWAY_TEST_KEY"},
    "gateway": {"tls": {"cert": "cert.pem", "key": "key.pem"}},
}


def view(deployment):
    """What `Asking` needs."""
    return SimpleNamespace(record=lambda id_: next(iter(deployment.admin.requests(id_)), None))


def command(*args, code=0):
    done = subprocess.run([PDSERVE, *map(str, args)], capture_output=True, text=True, timeout=120)
    assert done.returncode == code, done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deployed")
    make_certificate(folder / "cert.pem", folder / "key.pem")
    return folder


@pytest.fixture(scope="module")
def up(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GATEWAY_TEST_KEY", "a key")
        with serve(folder, **KEYS) as deployment:
            yield deployment
            deployment.admin.stop(force=True)


@pytest.fixture
def client(up, folder):
    wait_for(lambda: up.status().state == "ready")
    trust = ssl.create_default_context(cafile=folder / "cert.pem")
    options = {"headers": {"x-api-key": "a key"}, "timeout": 120, "trust_env": False}
    with httpx.Client(base_url=up.router_url, verify=trust, **options) as client:
        yield client


def begun(up, client, count=LONG):
    asking = Asking(view(up), client, count=count, stream=True)
    assert asking.begun.wait(60)
    return asking


def test_the_only_decode_is_killed_and_the_pause_is_explained(up, client):
    assert up.admin.requests() == []  # the supervisor's proof is no client's request
    asking = begun(up, client)
    os.kill(worker(up, "decode-0").pid, signal.SIGKILL)
    assert asking.text() == Asking(view(up), client, count=LONG).text()
    told = command("requests", asking.id, "--name", up.name)
    assert "prefill-0 > decode-0" in told
    assert told.index("broken") < told.rindex("answered")
    [slowest] = json.loads(command("requests", "--slowest", "-n1", "--json", "--name", up.name))[
        "requests"
    ]
    assert (slowest["id"], slowest["outcome"], slowest["held"] > 0) == (asking.id, "ok", True)
    assert "no recent request" in command("requests", "unheard-of", "--name", up.name, code=1)
    token = {"Authorization": f"Bearer {command('token', '--name', up.name).strip()}"}
    page = httpx.get(up.status().admin_url + "/metrics", headers=token, trust_env=False).text
    retried = samples(page, "pdserve_gateway_retries_total")
    assert [n for labels, n in retried if labels["reason"] == "broken"] == [1]


def test_restarts_of_the_router_and_the_gateway_cut_nothing(up, client):
    asking = begun(up, client)
    up.restart("router", "gateway")
    assert Asking(view(up), client, count=LONG).text() == asking.text()


def test_a_stream_that_outlasts_a_drain_goes_on(up, client):
    body = completion(count=100_000, stream=True)
    with client.stream("POST", "/v1/completions", json=body) as reply:
        events = (line for line in reply.iter_lines() if line.startswith("data: "))
        first, before = json.loads(next(events)[6:]), worker(up, "decode-0").pid
        up.restart("decode-0")
        assert worker(up, "decode-0").pid != before
        for number, line in enumerate(events):
            assert json.loads(line[6:])["id"] == first["id"]
            if number % 200 == 0:
                attempts = view(up).record(reply.headers["x-request-id"]).attempts
                if attempts[-1].ending == "open" and len(attempts) > 1 and attempts[-1].first_byte:
                    break
    assert attempts[0].ending == "drained"


def test_a_poison_request_is_named_and_leaves_no_crash_loop(up, client):
    neighbour = begun(up, client, 300)
    poison = Asking(view(up), client, "please <crash> now")
    assert poison.response().status_code == 422
    assert neighbour.text() == Asking(view(up), client, count=300).text()
    wait_for(lambda: up.status().state == "ready")
    assert any(poison.id in event.cause for event in up.admin.events())


def test_our_own_clients_speak_https(up, folder):
    rows = folder / "rows.jsonl"
    row = {"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": completion()}
    rows.write_text(json.dumps(row) + "\n")
    token = command("token", "--name", up.name).strip()
    with openai.OpenAI(base_url=up.status().admin_url + "/v1", api_key=token) as api:
        file = api.files.create(file=("in.jsonl", rows.read_bytes()), purpose="batch")
        batch = api.batches.create(
            input_file_id=file.id, endpoint="/v1/completions", completion_window="24h"
        )
        wait_for(lambda: api.batches.retrieve(batch.id).request_counts.completed == 1)


def test_a_bad_certificate_is_refused_before_anything_changes(up, client, folder):
    swapped = KEYS | {"gateway": {"tls": {"cert": "key.pem", "key": "cert.pem"}}}
    file = write_topology(folder, "bad.yaml", **swapped)
    with pytest.raises(pdserve.UsageError, match=r"gateway\.tls: cannot load"):
        up.apply(pdserve.load_topology(file))
    assert "gateway.tls: cannot load" in command("up", file, code=2)
    assert "bad-certificate" in command("doctor", file, code=1)
    assert client.get("/readiness").status_code == 200


def test_a_model_whose_worker_has_failed_for_good_answers_503(tmp_path):
    fault = tmp_path / "fault"
    keys = {"args": ["--sim-fault-file", str(fault)], "health": {"max_restarts": 1}}
    with serve(tmp_path, prefill=None, decode=None, direct={}, name="tiny", **keys) as up:
        fault.write_text("crash")
        os.kill(worker(up, "direct-0").pid, signal.SIGKILL)
        url = up.router_url + "/v1/completions"
        reply = httpx.post(url, json=completion(), trust_env=False, timeout=120)
        assert (reply.status_code, "retry-after" in reply.headers) == (503, True)
        assert "direct-0 failed" in reply.json()["error"]["message"], causes(up, "direct-0")
