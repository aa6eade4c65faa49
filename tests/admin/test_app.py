"""The admin API over HTTP, and what guards it and the router."""

import os
import stat
from pathlib import Path

import psutil
import pytest
from support import complete, http, serve, wait_for, with_and_without_gateway

import pdserve
from pdserve.store import Store

KEY = "inference-key-123"


@pytest.fixture(scope="module")
def up(tmp_path_factory):
    router = {"port": 0, "implementation": "smg", "api_key": "$MY_KEY"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MY_KEY", KEY)
        deployment = serve(tmp_path_factory.mktemp("admin"), gpu_budget=4, router=router)
        deployment.__enter__()
    yield deployment
    deployment.admin.stop(force=True)
    deployment.__exit__(None)


@pytest.fixture(scope="module")
def call(up):
    status = up.status()
    token = {"Authorization": f"Bearer {Path(status.admin_token_file).read_text()}"}

    def call(path, body=None, **options):
        options["headers"] = token | options.get("headers", {})
        method = "GET" if body is None and "content" not in options else "POST"
        return http.request(method, status.admin_url + path, json=body, **options)

    return call


def assign(call, *items, query=""):
    return call(f"/admin/assign-models{query}", {"assignments": items})


@pytest.mark.parametrize(
    ("headers", "code"),
    [
        ({}, 200),
        ({"Host": "localhost:9999", "Origin": "http://localhost:9999"}, 200),  # an SSH tunnel
        ({"Authorization": ""}, 401),
        ({"Authorization": "Bearer wrong"}, 401),
        ({"Authorization": f"Bearer {KEY}"}, 401),
        ({"Host": "rebound.example"}, 403),
        ({"Host": "127.0.0.1.example:80"}, 403),
        ({"Origin": "http://localhost:1"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_the_port_checks_token_host_and_origin(call, headers, code):
    assert call("/admin/status", headers=headers).status_code == code


def test_bodies_are_bounded_whether_or_not_they_state_their_length(call):
    for content in (b" " * (2 << 20), (b" " * 1024 for _ in range(1100))):
        assert call("/admin/apply", content=content).status_code == 413


def test_only_the_owner_can_reach_the_socket_and_the_token(up):
    store = Store(up.name)
    for path in (store.folder / "admin.sock", store.token_file):
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
    token = store.token_file.read_text()
    assert token not in store.status_file.read_text()
    assert pdserve.AdminClient(url=up.status().admin_url, token=token).status().name == up.name
    with pytest.raises(pdserve.PdserveError, match="Bearer"):
        pdserve.AdminClient(url=up.status().admin_url, token="wrong").status()


def test_the_openapi_page_needs_no_token(up):
    url = up.status().admin_url
    assert "/admin/assign-models" in http.get(f"{url}/openapi.json").json()["paths"]
    assert http.get(f"{url}/docs").status_code == 200


@pytest.mark.parametrize(
    ("item", "said"),
    [
        ({"num_nodes": -1}, "num_nodes"),
        ({"num_nodes": True}, "num_nodes"),
        ({}, "either num_nodes"),
        ({"num_nodes": 1, "direct": {}}, "either num_nodes"),
        ({"num_nodes": 1, "source_type": "ftp"}, "source_type"),
        ({"num_nodes": 1, "source_type": "local"}, "no such folder"),
        ({"num_nodes": 1, "model_name": "../x"}, "not a hub id"),
        ({"num_nodes": 1, "model_name": "--x"}, "does not start with"),
        ({"num_nodes": 1, "model_name": "fine"}, "named twice"),
        ({"num_nodes": 1, "trust_remote_code": True}, "cannot turn on"),
        ({"direct": {"args": ["--trust-remote"]}}, "owned by pdserve"),
        ({"prefill": {}}, "without a decode"),
        ({"direct": {"env": {"A B": "hunter2"}}}, "write NAME"),
    ],
)
def test_a_malformed_request_changes_nothing(up, call, item, said):
    reply = assign(call, {"model_name": "fine", "num_nodes": 1}, {"model_name": "x"} | item)
    assert (reply.status_code, said in reply.json()["detail"]) == (422, True), reply.text
    assert "hunter2" not in reply.text
    assert [model.name for model in up.status().models] == ["tiny"]


@pytest.mark.parametrize("content", [b"{", b"[" * 100_000, b"\xff", b'{"assignments": "\\ud800"}'])
def test_a_body_that_is_not_json_is_refused(call, content):
    headers = {"Content-Type": "application/json"}
    assert call("/admin/assign-models", content=content, headers=headers).status_code in (400, 422)


def test_what_does_not_fit_gets_the_arithmetic_and_changes_nothing(up, call):
    reply = assign(call, {"model_name": "a", "num_nodes": 1}, {"model_name": "b", "num_nodes": 999})
    assert reply.status_code == 409
    assert "2 for tiny + 1 for a + 999 for b = 1002 GPUs, but the budget is 4" in reply.text
    assert [model.name for model in up.status().models] == ["tiny"]


def test_trust_cannot_be_turned_on_by_apply_through_the_port(call):
    topology = {"model": "x", "direct": {}, "trust_remote_code": True}
    reply = call("/admin/apply", {"topology": topology})
    assert (reply.status_code, "through the port" in reply.text) == (422, True)


def test_a_model_is_loaded_and_unloaded_by_name(up, call):
    def listed():
        found = call("/admin/assignments").json()["assignments"]
        return [(a["node_id"], a["model_name"], a["status"], a["gpu_ids"]) for a in found[2:]]

    idle = [("gpu-2", None, "idle", [2]), ("gpu-3", None, "idle", [3])]
    item = {"model_name": "org/new", "num_nodes": 1, "source_type": "huggingface"}
    assert listed() == idle
    with up.admin.follow() as events:
        assert assign(call, item).json()["assignments"][2]["status"] == "loading"
        next(e for e in events if (e.subject, e.state) == ("org/new/direct-0", "ready"))
    wait_for(lambda: listed() == [("org/new/direct-0", "org/new", "active", [2]), idle[1]])

    body, url = {"model": "org/new", "prompt": "a"}, f"{up.router_url}/v1/completions"
    assert http.post(url, json=body).status_code == 401
    reply = http.post(url, json=body, headers={"Authorization": f"Bearer {KEY}"})
    assert reply.json()["model"] == "org/new"
    assert "serving org/new" in up.admin.logs("org/new/direct-0")[-1]
    assert call("/admin/logs/..%2Fadmin-token").status_code == 422

    assert assign(call, item | {"num_nodes": 0}, query="?wait=true").status_code == 200
    assert listed() == idle
    wait_for(lambda: up.admin.events(1)[0].cause == "every change is done")


@with_and_without_gateway
@pytest.mark.parametrize("implementation", ["sglang-router", "smg"])
@pytest.mark.slow
def test_either_router_takes_the_key_and_it_shows_nowhere(
    tmp_path, monkeypatch, implementation, front
):
    monkeypatch.setenv("MINE", KEY)
    monkeypatch.setenv("PDSERVE_ADMIN_TOKEN", "chosen")
    router = {"port": 0, "api_key": "MINE", "implementation": implementation}
    with serve(tmp_path, **front, router=router) as up:
        status = up.status()
        with pytest.raises(AssertionError):
            complete(up.router_url)
        body, headers = {"model": "tiny", "prompt": "a"}, {"Authorization": f"Bearer {KEY}"}
        assert http.post(f"{up.router_url}/v1/completions", json=body, headers=headers).is_success
        managing = f"{status.router.internal_url}/workers"
        assert http.get(managing, headers=headers).status_code in (401, 403)
        if status.gateway:
            assert http.get(f"{up.router_url}/workers", headers=headers).status_code == 404
        assert KEY not in str([p.cmdline() for p in psutil.Process(os.getpid()).children(True)])
        assert KEY not in status.model_dump_json() + "".join(
            line for each in status.processes for line in up.admin.logs(each.id)
        )
        assert pdserve.AdminClient(url=status.admin_url, token="chosen").status()


@pytest.mark.parametrize(
    ("router", "said"),
    [
        ({"host": "0.0.0.0"}, "allow_unauthenticated"),
        ({"api_key": "UNSET_1"}, "that it names is not set"),
    ],
)
def test_a_router_is_not_left_open_by_accident(tmp_path, router, said):
    with pytest.raises(pdserve.UsageError, match=said), serve(tmp_path, router=router):
        pass


def test_a_mistyped_dry_run_changes_nothing(up, call):
    reply = call("/admin/scale?dry-run=true", {"model_name": "tiny", "decode": 2})
    assert (reply.status_code, "wait, dry_run" in reply.text) == (422, True)
    assert up.status().changes == []
    for slip in (lambda: up.admin.apply("file.yaml"), lambda: up.admin.assign({"num_nodes": 1})):
        with pytest.raises(pdserve.UsageError, match="takes a"):
            slip()
