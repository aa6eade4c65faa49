"""The gateway as a server: keys, routes, limits, TLS, its records, and its own stop."""

import signal
import socket
import ssl
import stat

import httpx
import psutil
import pytest
from clients import Asking, client_of, completion, dial, make_certificate, raw_post, read_all
from rig import MODEL, Rig, until

from pdserve.admin.metrics.exposition import samples
from pdserve.status import gateway as wire

FAST = ["--sim-step-ms", "1"]


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rig") / ("long" * 30)  # too long for a socket's address
    folder.mkdir()
    with Rig(folder, direct=1, args=FAST) as rig:
        yield rig


@pytest.fixture
def rig(shared):
    shared.publish(api_key=None, any_name=False, tls=None, limits=wire.Limits(), origins=("*",))
    yield shared
    assert "Traceback" not in (shared.folder / "gateway.log").read_text()


@pytest.fixture
def client(rig):
    with client_of(rig) as client:
        yield client


def status_of(reply):
    return int(reply.split()[1])


def test_the_key_guards_inference_and_can_change_while_serving(rig, client):
    def status(**headers):
        return client.post("/v1/completions", json=completion(count=1), headers=headers).status_code

    rig.publish(api_key="first")
    assert [status(), status(authorization="Bearer wrong")] == [401, 401]
    assert [status(authorization="bearer first"), status(**{"x-api-key": "first"})] == [200, 200]
    assert {client.get(path).status_code for path in ("/health", "/ready", "/v1/models")} == {200}
    rig.publish(api_key="second")
    assert status(authorization="Bearer first") == 401
    assert "second" not in repr(rig.document)


def test_names_of_models(rig, client):
    wrong = client.post("/v1/completions", json=completion(model="gpt"))
    assert (wrong.status_code, wrong.json()["error"]["code"]) == (404, "model_not_found")
    assert MODEL in wrong.json()["error"]["message"]
    assert client.get("/v1/models/gpt").status_code == 404
    assert client.get(f"/v1/models/{MODEL}").json()["id"] == MODEL
    assert client.post("/v1/completions", json=completion(model=["a"])).status_code == 400
    assert client.post("/generate", json={"text": "no name"}).status_code == 200
    rig.publish(any_name=True)
    assert client.post("/v1/completions", json=completion(model="gpt")).status_code == 200


@pytest.mark.parametrize(
    "path", ["/simulate/fault", "/v1/completions/../../simulate/fault", "//workers", "/%77orkers"]
)
def test_management_routes_do_not_exist(rig, path):
    reply = read_all(dial(rig, f"POST {path} HTTP/1.1\r\nHost: a\r\n\r\n".encode()))
    assert status_of(reply) == 404
    assert b"unknown_route" in reply


def test_a_refused_body_is_never_read_as_a_request(rig):
    inner = b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n"
    outer = b"POST /nowhere HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n" % len(inner)
    assert read_all(dial(rig, outer + inner)).count(b"HTTP/1.1 ") == 1


def test_pipelining_expect_and_http_1_0(rig):
    first = raw_post(completion(stream=True), "X-Request-Id: one")
    second = raw_post(completion(), "X-Request-Id: two", "Connection: close")
    replies = read_all(dial(rig, first + b"HEAD /health HTTP/1.1\r\n\r\n" + second))
    assert replies.count(b"HTTP/1.1 200") == 3
    assert replies.index(b": one") < replies.index(b"[DONE]") < replies.index(b": two")

    head, _, body = raw_post(completion(), "Expect: 100-continue").partition(b"\r\n\r\n")
    with dial(rig, head + b"\r\n\r\n") as connection:
        assert status_of(connection.recv(100)) == 100
        connection.sendall(body)
        assert status_of(connection.recv(100)) == 200

    old = read_all(dial(rig, raw_post(completion(stream=True), version="1.0")))
    assert old.endswith(b"data: [DONE]\n\n")


def test_a_web_page_may_call_only_from_an_allowed_origin(rig, client):
    asking = {"origin": "https://a.test", "access-control-request-method": "POST"}
    rig.publish(api_key="key", origins=("https://a.test",))
    allowed = client.options("/v1/chat/completions", headers=asking)
    assert allowed.status_code == 204
    assert allowed.headers["access-control-allow-origin"] == "https://a.test"
    other = client.options("/v1/chat/completions", headers=asking | {"origin": "https://b.test"})
    assert "access-control-allow-origin" not in other.headers


def test_limits_on_bodies(rig, client):
    rig.publish(limits=wire.Limits(body=1 << 20, bodies=300_000))
    assert client.post("/v1/completions", content=b" " * (8 << 20)).status_code == 413
    assert client.request("GET", "/health", content=b"needs no key").status_code == 400
    crowded = client.post("/v1/completions", content=b" " * 400_000)
    assert (crowded.status_code, "retry-after" in crowded.headers) == (503, True)
    for _ in range(3):  # each gives its share back
        assert client.post("/v1/completions", content=b" " * 200_000).status_code == 400


def test_slow_senders_are_cut_off(rig):
    rig.publish(limits=wire.Limits(slow=0.2))
    mute, in_head = dial(rig), dial(rig, b"POST /v1/completions HTTP/1.1\r\n")
    in_body = dial(rig, raw_post(completion())[:-1])
    assert read_all(mute) == b""
    assert [status_of(read_all(each)) for each in (in_head, in_body)] == [408, 408]


def test_idle_connections_make_room_and_busy_ones_do_not(rig):
    until(lambda: "pdserve_gateway_connections 0" in rig.ask("metrics").metrics)
    rig.publish(limits=wire.Limits(connections=2))
    idle, endless = dial(rig), raw_post(completion(count=100_000, stream=True))
    with dial(rig, endless) as first, dial(rig, endless) as second:
        assert [status_of(each.recv(100)) for each in (first, second)] == [200, 200]
        assert read_all(idle) == b""
        assert status_of(read_all(dial(rig, endless))) == 503


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_aborts_its_work(rig, stream):
    until(lambda: rig.running("direct-0") == 0)
    body = completion(count=200_000, stream=stream)
    with dial(rig, raw_post(body, f"X-Request-Id: leaves-{stream}")):
        until(lambda: rig.running("direct-0") == 1)
    until(lambda: rig.running("direct-0") == 0)
    assert rig.record(f"leaves-{stream}").outcome == "abandoned"


def test_a_client_that_stops_reading_costs_no_memory_and_is_cut_off(rig):
    """Each event of /generate repeats all the text before it, so this reply has gigabytes."""
    rig.publish(limits=wire.Limits(slow=1))
    gateway = psutil.Process(rig.processes["gateway"].pid)
    before = gateway.memory_info().rss
    sampling = {"max_new_tokens": 50_000, "ignore_eos": True}
    body = {"text": "a", "stream": True, "return_logprob": True, "sampling_params": sampling}
    request = raw_post(body, "X-Request-Id: stuck").replace(b"/v1/completions", b"/generate")
    with dial(rig, request):
        until(lambda: (record := rig.record("stuck")) and record.outcome == "abandoned")
    assert gateway.memory_info().rss < before + (16 << 20)


def test_requests_are_explained_without_their_text(rig, client):
    reply = client.post("/v1/completions", json=completion("a secret prompt", stream=True))
    record = rig.record(reply.headers["x-request-id"])
    assert (record.model, record.outcome, record.status) == (MODEL, "ok", 200)
    assert [(a.workers, a.ending) for a in record.attempts] == [(("direct-0",), "answered")]
    assert 0 < record.attempts[0].first_byte <= record.first_byte <= record.duration
    everything = rig.ask("requests", slowest=True, limit=1000).requests
    assert [r.duration for r in everything] == sorted(
        (r.duration for r in everything), reverse=True
    )
    assert "secret" not in repr(everything) + (rig.folder / "gateway.log").read_text()

    def answered():
        found = samples(rig.ask("metrics").metrics, "pdserve_gateway_requests_total")
        return sum(value for labels, value in found if labels["outcome"] == "ok")

    before = answered()
    odd = client.post("/v1/completions", json=completion(), headers={"x-request-id": "a b"})
    assert odd.headers["x-request-id"].startswith("req-")
    assert answered() == before + 1


def test_tls_is_taken_up_while_serving_and_a_bad_certificate_changes_nothing(rig, tmp_path):
    tls = wire.TlsFiles(cert=str(tmp_path / "cert.pem"), key=str(tmp_path / "key.pem"))

    def streams():
        trust = ssl.create_default_context(cafile=tls.cert)
        url, body = f"https://127.0.0.1:{rig.port}/v1/completions", completion(stream=True)
        return httpx.post(url, json=body, verify=trust, trust_env=False).text.endswith("[DONE]\n\n")

    for _ in range(2):  # the second is a renewal, at the same paths
        make_certificate(tls.cert, tls.key)
        assert rig.publish(tls=tls).error is None
        assert streams()
    assert "gateway.tls" in rig.publish(tls=wire.TlsFiles(cert=tls.key, key=tls.key)).error
    assert streams()


def test_it_serves_without_a_supervisor_and_skips_what_it_cannot_read(rig, client, monkeypatch):
    rig.disconnect()
    assert client.post("/v1/completions", json=completion()).status_code == 200
    assert stat.S_IMODE((rig.folder / "gateway.sock").stat().st_mode) == 0o600
    monkeypatch.chdir(rig.folder)
    with socket.socket(socket.AF_UNIX) as control, control.makefile("rb") as lines:
        control.connect("gateway.sock")
        control.sendall(b'{\n{"type": "document", "format": 2, "sequence": 1}\n')
        control.sendall(b'{"type": "query", "number": 7, "about": "ping", "newer": true}\n')
        assert wire.decode_from_gateway(lines.readline()).number == 7
    rig.connect()
    assert client.post("/v1/completions", json=completion()).status_code == 200


def test_a_stopping_gateway_finishes_its_streams_and_leaves_new_ones_to_the_next(rig, client):
    rig.signal("direct-0", signal.SIGSTOP)
    asking = Asking(rig, client, stream=True)
    asking.workers()
    old = rig.processes["gateway"]
    old.terminate()
    until(lambda: "stopping" in (rig.folder / "gateway.log").read_text())
    queued = dial(rig, raw_post(completion(), "Connection: close"))
    rig.start_gateway()
    assert "pdserve_gateway_connections 0" in rig.ask("metrics").metrics  # it has no document yet
    rig.publish()
    until(lambda: rig.ask("ping").open == 1)
    rig.signal("direct-0", signal.SIGCONT)
    assert status_of(read_all(queued)) == 200
    assert asking.text() == Asking(rig, client).text()
    assert old.wait(30) == 0
