"""The Batch API on a deployment's admin port, through the official client."""

import os
from pathlib import Path

import openai
import psutil
import pytest
from batch_support import DIRECT, jsonl, parsed, row, simulated_texts, texts
from support import FRONTS, http, serve, steady_load, wait_for, worker

from pdserve.batch import upload

pytestmark = pytest.mark.slow

ENDED = ("completed", "failed", "expired", "cancelled")
FEW_AT_ONCE = DIRECT | {"args": ["--max-running-requests", "32"]}


def client_for(status):
    token = Path(status.admin_token_file).read_text()
    client = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{status.admin_url}/v1", api_key=token, http_client=client)


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    router = {"port": 0, "api_key": "$TEST_ROUTER_KEY"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TEST_ROUTER_KEY", "the-router-key")
        with serve(tmp_path_factory.mktemp("api"), router=router) as deployment:
            yield deployment


@pytest.fixture
def client(deployment):
    with client_for(deployment.status()) as client:
        yield client


def submit(client, content, **options):
    file = client.files.create(file=("in.jsonl", content.encode()), purpose="batch")
    options = {"endpoint": "/v1/completions", "completion_window": "24h"} | options
    return client.batches.create(input_file_id=file.id, **options)


def until(client, batch, condition=lambda batch: batch.status in ENDED):
    return wait_for(lambda: condition(now := client.batches.retrieve(batch.id)) and now, 180)


def completed(client, batch):
    return client.batches.retrieve(batch.id).request_counts.completed


def test_a_batch_gives_answers_in_one_file_and_failures_in_another(client):
    content = jsonl([*map(row, range(40)), row(40, prompt="")])
    batch = submit(client, content, metadata={"team": "search"})
    assert client.files.content(batch.input_file_id).text == content
    assert client.files.delete(batch.input_file_id).deleted
    batch = until(client, batch)
    openai.types.Batch.model_validate(batch.to_dict(), strict=True)
    assert (batch.status, batch.metadata, batch.model) == ("completed", {"team": "search"}, "tiny")
    assert batch.request_counts.to_dict() == {"total": 41, "completed": 40, "failed": 1}
    assert batch.usage.output_tokens == 160
    assert texts(client.files.content(batch.output_file_id).text) == simulated_texts(40)
    (failure,) = parsed(client.files.content(batch.error_file_id).text)
    assert (failure["custom_id"], failure["response"]["status_code"]) == ("r40", 400)
    listed = [file.id for file in client.files.list(purpose="batch_output", limit=1)]
    assert {batch.output_file_id, batch.error_file_id} <= set(listed)
    with pytest.raises(openai.ConflictError):
        client.batches.cancel(batch.id)


def test_a_bad_input_fails_its_batch_with_the_lines(client):
    rows = [row(0), row(0), row(2) | {"url": "/v1/embeddings"}]
    batches = [submit(client, jsonl(rows) + "{\n"), submit(client, jsonl([row(0, model="x")]))]
    malformed, unknown = (until(client, batch) for batch in batches)
    assert (malformed.status, [each.line for each in malformed.errors.data]) == (
        "failed",
        [2, 3, 4],
    )
    assert unknown.errors.data[0].code == "model_not_found"
    assert [batch.id for batch in client.batches.list(limit=1)][:2] == [unknown.id, malformed.id]


def test_cancelling_keeps_the_answers_and_accounts_for_the_rest(client):
    batch = submit(client, jsonl([row(0), row(1, max_tokens=200_000)]))
    waiting = submit(client, jsonl([row(0)]), completion_window="1s")
    until(client, batch, lambda batch: batch.request_counts.completed)
    waiting = until(client, waiting)
    assert client.batches.cancel(batch.id).status == "cancelling"
    batch = until(client, batch)
    assert (batch.status, waiting.status) == ("cancelled", "expired")
    assert texts(client.files.content(batch.output_file_id).text) == simulated_texts(1)
    for each, code in ((batch, "batch_cancelled"), (waiting, "batch_expired")):
        (failure,) = parsed(client.files.content(each.error_file_id).text)
        assert failure["error"]["code"] == code


def test_bad_requests_get_openai_s_errors(client, deployment, monkeypatch):
    for options, param in [
        ({"endpoint": "/workers"}, "endpoint"),
        ({"completion_window": "soon"}, "completion_window"),
        ({"metadata": {"a": 1}}, "metadata"),
    ]:
        with pytest.raises(openai.BadRequestError) as caught:
            submit(client, "x", **options)
        assert caught.value.param == param
    before = sorted(Path(deployment.status().admin_token_file).parent.glob("batch/files/*"))
    with pytest.raises(openai.BadRequestError, match="purpose"):
        client.files.create(file=b"x", purpose="fine-tune")
    for find in (client.files.content, client.files.delete, client.batches.cancel):
        with pytest.raises(openai.NotFoundError):
            find("file-" + "0" * 24)
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").batches.list()
    monkeypatch.setattr(upload, "LARGEST", 100)
    form = {"Content-Type": "multipart/form-data; boundary=b", **client.auth_headers}
    head = b'--b\r\nContent-Disposition: form-data; name="file"\r\n\r\n'
    for body, status in (
        (b"nonsense", 400),
        (head + b"cut", 400),
        (iter([head, b"x" * 20000]), 413),
    ):
        assert (
            http.post(f"{client.base_url}files", content=body, headers=form).status_code == status
        )
    assert sorted(before[0].parent.iterdir()) == before


def test_an_upload_may_be_larger_than_other_bodies(client):
    content = os.urandom(3 << 20)
    file = client.files.create(file=("été.jsonl", content), purpose="batch")
    assert (file.bytes, client.files.retrieve(file.id).filename) == (len(content), "été.jsonl")
    assert client.files.content(file.id).content == content


def test_a_job_survives_its_deployment_being_killed(cli):
    init, status = cli.up(**FEW_AT_ONCE)
    rows = [row(number, max_tokens=60) for number in range(400)]
    with client_for(status) as client:
        batch = submit(client, jsonl(rows))
        wait_for(lambda: any(cli.folder.glob("home/sim/batch/batches/*/output.chunks/rows-*")))
    children = psutil.Process(status.supervisor_pid).children()
    (runner,) = (child for child in children if "pdserve.batch.background" in child.cmdline())
    init.kill()
    init.wait()
    wait_for(lambda: not runner.is_running() or runner.status() == psutil.STATUS_ZOMBIE)
    with client_for(cli.up(**DIRECT)[1]) as client:
        batch = until(client, batch)
        assert texts(client.files.content(batch.output_file_id).text) == simulated_texts(400, 60)


def test_a_batch_takes_idle_workers_and_yields_to_users(tmp_path):
    with serve(tmp_path, **FEW_AT_ONCE) as deployment, client_for(deployment.status()) as client:
        url = worker(deployment, "direct-0").url

        def running():
            return http.get(f"{url}/v1/loads").json()["loads"][0]["num_running_reqs"]

        batch = submit(client, jsonl(row(number, max_tokens=80) for number in range(20000)))
        wait_for(lambda: running() >= 20)
        with steady_load(deployment.router_url, clients=1):
            wait_for(lambda: running() < 10)
            before = completed(client, batch)
            wait_for(lambda: completed(client, batch) > before + 1)
            assert running() < 10
        wait_for(lambda: running() >= 20)


def test_a_model_that_restarts_behind_smg_costs_no_row_and_a_mistyped_one_only_its_own(tmp_path):
    with serve(tmp_path, **FEW_AT_ONCE, **FRONTS["smg"]) as up, client_for(up.status()) as client:
        rows = [*(row(number, 30) for number in range(300)), row(300, model="tnyi")]
        batch = submit(client, jsonl(rows))
        wait_for(lambda: completed(client, batch))
        psutil.Process(worker(up, "direct-0").pid).kill()
        batch = until(client, batch)
        assert texts(client.files.content(batch.output_file_id).text) == simulated_texts(300, 30)
        assert (batch.request_counts.failed, worker(up, "direct-0").restarts) == (1, 1)
        up.admin.stop(force=True)  # smg would take seconds to drain
