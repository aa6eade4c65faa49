"""Named keys in a whole deployment, as teams and their operator meet them."""

import json
import tarfile
from pathlib import Path

import openai
import psutil
import pytest
from support import Cli, http, wait_for

import pdserve
from pdserve.topology.document import to_document

pytestmark = pytest.mark.slow

RED, BLUE, NEXT, SHARED = (f"secret-{word}-1234" for word in ("red", "blue", "next", "shared"))
TEAMS = [
    {"name": "red", "key": "$TEAM_RED", "priority": 1},
    {"name": "blue", "key": "file:blue.txt", "models": ["small"]},
]


def write(cli, teams=TEAMS, **router):
    file = cli.folder / "teams.yaml"
    models = [{"model": name, "direct": {}} for name in ("small", "large")]
    document = {"engine": "simulated", "models": models, "router": {"port": 0} | router}
    file.write_text(json.dumps(document | {"gateway": {"keys": teams}}))
    return file


@pytest.fixture(scope="module")
def cli(tmp_path_factory):
    cli = Cli(tmp_path_factory.mktemp("teams"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PDSERVE_HOME", str(cli.folder / "home"))
        patch.setenv("TEAM_RED", RED)
        (cli.folder / "blue.txt").write_text(BLUE)
        try:
            cli.run("up", write(cli), "--detach")
            patch.delenv("TEAM_RED")
            yield cli
        finally:
            cli.close()


@pytest.fixture
def admin(cli):
    """Each test begins with `TEAMS`."""
    admin = pdserve.AdminClient("teams")
    (cli.folder / "blue.txt").write_text(BLUE)
    admin.apply(pdserve.load_topology(write(cli)))
    return admin


def call(admin, key, path="/v1/completions", model="small", **more):
    headers, url = {"Authorization": f"Bearer {key}"} if key else {}, admin.status().router_url
    if path != "/v1/completions":
        return http.get(url + path, headers=headers)
    body = {"model": model, "prompt": "a b c", "max_tokens": 4, "ignore_eos": True} | more
    return http.post(url + path, json=body, headers=headers)


def codes(admin, *keys):
    return [call(admin, key).status_code for key in keys]


def token(admin):
    return Path(admin.status().admin_token_file).read_text()


def on_port(admin, method, path, **more):
    headers = {"Authorization": f"Bearer {token(admin)}"}
    return http.request(method, admin.status().admin_url + path, headers=headers, **more).text


def test_every_route_but_health_needs_a_key(admin):
    for path in ("/v1/completions", "/v1/models", "/get_server_info", "/loads", "/arrivals"):
        assert [call(admin, key, path).status_code for key in (None, "wrong")] == [401, 401]
        assert call(admin, RED, path).status_code not in (401, 403)
    assert call(admin, None, "/health").is_success
    assert call(admin, None, "/ready").json() == {"status": "ready", "models": {}}


def test_a_key_sees_and_uses_only_its_models(admin):
    assert [card["id"] for card in call(admin, BLUE, "/v1/models").json()["data"]] == ["small"]
    assert call(admin, BLUE, "/v1/models/large").status_code == 404
    assert call(admin, BLUE, "/get_server_info").status_code == 403
    assert "large" not in call(admin, BLUE, model="absent").text
    assert [call(admin, key, model="large").status_code for key in (RED, BLUE)] == [200, 404]


def test_limits_and_usage_are_by_key(cli, admin, monkeypatch):
    monkeypatch.setenv("FEW", NEXT)
    monkeypatch.setenv("BRIEF", SHARED)
    few = {"name": "few", "key": "$FEW", "requests_per_minute": 1}
    brief = {"name": "brief", "key": "$BRIEF", "tokens_per_minute": 100}
    admin.apply(pdserve.load_topology(write(cli, [*TEAMS, few, brief])))
    assert call(admin, SHARED, max_tokens=200, stream=True).is_success
    assert codes(admin, NEXT, NEXT, SHARED, RED) == [200, 429, 429, 200]
    assert 1 <= int(call(admin, NEXT).headers["retry-after"]) <= 60
    assert [record.status for record in admin.requests(key="few")] == [429, 429, 200]
    assert "3+200" in cli.run("requests", "--key", "brief").stdout
    counted = 'key="brief",model="small",kind="completion"} 200'
    assert counted in on_port(admin, "GET", "/metrics")


def test_a_rotated_key_outlives_the_supervisor_and_a_removed_one_stays_out(cli, admin, monkeypatch):
    (cli.folder / "blue.txt").write_text(f"{BLUE}\n{NEXT}\n")
    monkeypatch.setenv("ALL", SHARED)
    file = write(cli, api_key="$ALL")
    assert "blue has a new key" in cli.run("apply", file).stdout
    assert codes(admin, RED, BLUE, NEXT, SHARED) == [200] * 4
    (cli.folder / "blue.txt").write_text(NEXT)
    monkeypatch.setenv("ALL", SHARED + "b")
    admin.apply(pdserve.load_topology(file))
    (cli.folder / "blue.txt").unlink()
    admin.restart("supervisor")
    wait_for(lambda: admin.status().state == "ready")
    admin.restart("gateway")
    assert codes(admin, RED, BLUE, NEXT, SHARED, SHARED + "b") == [200, 401, 200, 401, 200]
    admin.apply(pdserve.load_topology(write(cli, TEAMS[:1])))
    with pytest.raises(pdserve.UsageError, match="is not set"):
        admin.rollback()
    assert codes(admin, RED, NEXT, SHARED + "b") == [200, 401, 401]


def test_the_port_reads_no_file_and_no_variable(cli, admin):
    remote = pdserve.AdminClient(url=admin.status().admin_url, token=token(admin))
    (cli.folder / "other.txt").write_text(NEXT)
    for source in ("$PDSERVE_HOME", "file:other.txt"):
        topology = pdserve.load_topology(write(cli, [*TEAMS, {"name": "new", "key": source}]))
        with pytest.raises(pdserve.UsageError, match="on the host"):
            remote.apply(topology)
    body = {"topology": to_document(topology), "keyring": {"$TEAM_RED": NEXT}}
    assert "through the port" in on_port(admin, "POST", "/admin/apply", json=body)
    remote.apply(pdserve.load_topology(write(cli, [TEAMS[0] | {"models": "large"}])))
    assert codes(admin, RED, NEXT) == [404, 401]


def test_our_own_clients_need_no_team(cli, admin):
    row = {"custom_id": "1", "method": "POST", "url": "/v1/completions"}
    rows = cli.folder / "rows.jsonl"
    rows.write_text(json.dumps(row | {"body": {"model": "large", "prompt": "a", "max_tokens": 2}}))
    with openai.OpenAI(base_url=f"{admin.status().admin_url}/v1", api_key=token(admin)) as api:
        file = api.files.create(file=rows, purpose="batch")
        job = api.batches.create(
            input_file_id=file.id, endpoint="/v1/completions", completion_window="24h"
        )
        wait_for(lambda: api.batches.retrieve(job.id).request_counts.completed == 1)
    cli.run("batch", "run", rows, "-o", cli.folder / "answers")
    sizes = ("--input-len", 8, "--output-len", 2, "--requests", 2)
    assert cli.json("bench", "--model", "small", *sizes)["requests"]["ok"] == 2
    assert {r.status for r in admin.requests(key="pdserve") if r.model} == {200}


def test_no_secret_is_shown_stored_or_inherited(cli, admin, monkeypatch):
    for process in admin.status().processes:
        assert RED not in psutil.Process(process.pid).environ().values()
    monkeypatch.setenv("TEAM_RED", RED)
    bundle = cli.folder / "bundle.tar.gz"
    cli.run("doctor", "--bundle", "-o", bundle)
    with tarfile.open(bundle) as archive:
        shown = [archive.extractfile(each).read() for each in archive if each.isfile()]
    shown += [path.read_bytes() for path in (cli.folder / "home").rglob("*") if path.is_file()]
    shown.append(cli.run("up", write(cli), "--dry-run").stdout.encode())
    assert not [text for text in shown if b"secret-" in text]
