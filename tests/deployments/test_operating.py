"""What an operator counts on: retries, history, reserved GPUs, and secrets that stay secret."""

import json
import os
import signal
import socket
import stat
import tarfile
import urllib.parse

import openai
import psutil
import pytest
from support import (
    ROOT,
    causes,
    complete,
    http,
    serve,
    steady_load,
    streaming,
    wait_for,
    worker,
    write_topology,
)

import pdserve
from pdserve.store import Store
from pdserve.supervisor.diagnoser import Diagnoser
from pdserve.testing import inject_fault

pytestmark = pytest.mark.slow

ONE_WORKER = {"prefill": {"count": 0}, "decode": {"count": 0}, "direct": {}}
KEY = "ZQ7X9K2M4P8W1R5T"


def topology(folder, **keys):
    return pdserve.load_topology(write_topology(folder, "next.yaml", **keys))


def test_a_failed_worker_is_tried_by_a_command_and_by_the_clock_and_on_another_port(tmp_path):
    def fail():
        fault.write_text("crash")
        inject_fault(up, "direct-0", "crash")
        wait_for(lambda: up.status().state == "failed")

    fault = tmp_path / "fault"
    keys = ONE_WORKER | {"args": ["--sim-fault-file", str(fault)]}
    with serve(tmp_path, **keys, health={"max_restarts": 0, "retry": "never"}) as up:
        fail()
        reply = http.post(f"{up.router_url}/v1/completions", json={"prompt": "a"})
        assert reply.status_code == 503
        assert up.admin.scale(direct=1, dry_run=True).steps == ["try direct-0 again"]
        with pytest.raises(pdserve.PdserveError, match=r"direct-0 did not come back.*simulated"):
            up.admin.scale(direct=1)
        fault.unlink()
        port = urllib.parse.urlsplit(worker(up, "direct-0").url).port
        with socket.create_server(("127.0.0.1", port)):
            up.apply(topology(tmp_path, **keys, health={"max_restarts": 0, "retry": 0.5}))
        assert complete(up.router_url)
        assert not worker(up, "direct-0").url.endswith(f":{port}")

        fail()
        fault.unlink()
        wait_for(lambda: up.status().state == "ready")
        assert "trying again" in causes(up, "direct-0")


def test_history_lists_what_was_proved_and_rollback_goes_back(cli):
    def entries():
        return [(e["number"], e["command"]) for e in cli.json("history")["entries"]]

    keys = ONE_WORKER | {"revision": "v1", "env": {"MY_TOKEN": KEY}}
    cli.up(**keys)
    assert "no earlier state" in cli.run("rollback", code=2).stderr
    cli.run("scale", "--direct", 2)
    cli.run("scale", "--direct", 2)
    cli.run("restart", "supervisor")
    cli.run("apply", cli.topology(**keys | {"revision": "v2", "env": {"MY_TOKEN": "other"}}))
    assert "org/tiny at v2" in cli.run("status").stdout
    assert entries() == [(1, "up"), (2, "scale"), (3, "apply")]

    said = cli.run("rollback").stdout
    status = cli.status()
    assert [(w.state, w.revision) for w in status.workers] == [("ready", "v1")] * 2
    assert psutil.Process(status.workers[0].pid).environ()["MY_TOKEN"] == KEY
    assert cli.json("rollback", 1)["differences"] == ["~ tiny: direct.count 2 -> 1"]
    assert "no entry 9" in cli.run("rollback", 9, code=2).stderr

    cli.run("down")
    assert entries()[3:] == [(4, "rollback"), (5, "rollback")]
    assert KEY not in said + cli.run("history").stdout + cli.run("history", "--json").stdout
    file = Store("sim").history_file
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    file.write_text('{"format": 2}')
    assert "newer pdserve" in cli.run("history", code=1).stderr
    cli.up(**keys)
    assert entries() == [(1, "up")]
    assert file.with_suffix(".unreadable").read_text() == '{"format": 2}'


def test_a_batch_stops_when_its_model_changes_and_resumes_after_a_rollback(cli):
    keys = ONE_WORKER | {"revision": "v1"}
    cli.up(**keys)
    rows, output = cli.folder / "in.jsonl", cli.folder / "out.jsonl"
    rows.write_text('{"prompt": "go", "max_tokens": 30, "ignore_eos": true}\n' * 600)
    command = ("batch", "run", rows, "--output", output)
    job = cli.start(*command, "--concurrency", 1, "--chunk-size", 1)
    wait_for(lambda: list(cli.folder.glob("out.jsonl.chunks/rows-*")))
    cli.run("apply", cli.topology(**keys | {"revision": "v2"}))
    for said in (job.communicate()[1], cli.run(*command, code=2).stderr):
        assert "began on v1 of tiny, which is now served from v2" in said
    cli.run("rollback")
    cli.run(*command)
    assert len(output.read_text().splitlines()) == 600


def test_mistyped_router_arguments_are_refused_while_the_good_router_serves(cli):
    _, before = cli.up(**ONE_WORKER, gateway=False)
    for args, why in (
        (["--polcy", "random"], "Did you mean --policy?"),
        (["--cache-threshold", 7], "between 0.0 and 1.0"),
    ):
        file = cli.topology(
            "bad.yaml", **ONE_WORKER, gateway=False, router={"port": 0, "args": args}
        )
        assert why in cli.run("apply", file, code=1).stderr
    assert "between 0.0 and 1.0" in cli.run("doctor", file, code=1).stdout
    assert cli.status().router.pid == before.router.pid

    cli.run("apply", cli.topology(**ONE_WORKER, gateway=False, timeouts={"drain": 0.3}))
    with streaming(before.router_url, 200_000), steady_load(before.router_url, clients=1):
        said = cli.run("restart", "direct-0").stderr
    assert "requests were refused" in said
    assert "killed at the drain deadline" in said


def test_a_command_says_how_many_requests_it_cut(cli):
    _, status = cli.up(**ONE_WORKER, timeouts={"drain": 0.3})
    with streaming(status.router_url, 200_000):
        assert cli.json("restart", "direct-0")["harm"] == {"cut": 0, "refused": 0, "notes": []}
        assert "1 request was cut" in cli.run("assign", "tiny", "--direct", 0).stderr
    cli.run("rollback")
    with streaming(status.router_url, 200_000):
        assert "1 request was cut" in cli.run("down", "--force").stderr


def test_deployments_that_start_together_get_different_gpus(cli):
    def cards(name):
        return {gpu for each in cli.status(name).workers for gpu in each.gpu_ids}

    def up(name, **keys):
        file = cli.topology(f"{name}.yaml", **ONE_WORKER | {"gpu_budget": 2} | keys)
        return cli.start("up", file, "--host-file", host)

    def refusal(**keys):
        return up("c", **keys).communicate()[1]

    host = cli.folder / "host.json"
    host.write_bytes((ROOT / "tests/hosts/nvswitch.json").read_bytes())
    both = [up("a"), up("b", share_gpus=True)]
    assert all(each.stdout.readline().startswith("ready:") for each in both)
    assert cards("a") | cards("b") == {0, 1}
    cli.run("restart", "supervisor", "--name", "a")
    assert "GPU 0, 1 is reserved by another pdserve deployment" in refusal(share_gpus=True)
    assert "is reserved" in refusal(direct={"gpus": [1]}, gpu_budget=8)
    assert "or deployment" in cli.run("scale", "--direct", 2, "--name", "a", code=2).stderr

    os.kill(both[1].pid, signal.SIGKILL)
    wait_for(lambda: cli.start("scale", "--direct", 2, "--name", "a").wait() == 0)
    assert cards("a") == {0, 1}
    cli.run("scale", "--direct", 1, "--name", "a")
    assert up("c").stdout.readline().startswith("ready:")


def test_assignments_are_stored_once_there_is_room_again(tmp_path):
    with serve(tmp_path, **ONE_WORKER) as up:
        store = Store(up.name)
        full = store.folder / ".assignments.json.new"
        full.mkdir()
        up.admin.scale(direct=2)
        wait_for(lambda: "cannot store the assignments" in causes(up, "deployment"))
        full.rmdir()
        wait_for(lambda: store.assignments()[0])


def test_no_child_inherits_a_key(cli, monkeypatch):
    token = "an-admin-token-that-is-long-enough-to-be-taken"
    for name, value in (("MINE", KEY), ("OPENAI_API_KEY", KEY), ("PDSERVE_ADMIN_TOKEN", token)):
        monkeypatch.setenv(name, value)
    _, status = cli.up(router={"port": 0, "api_key": "$MINE"})
    for each in (*status.workers, status.gateway):
        assert not {KEY, token} & set(psutil.Process(each.pid).environ().values())


def test_a_diagnosis_leaves_out_what_came_before_the_fault(cli):
    store = Store("sim")
    store.logs.mkdir(parents=True)
    diagnoser, log, old = Diagnoser(store), store.log("decode-0"), "torch.OutOfMemoryError: CUDA\n"
    log.write_text(old)
    diagnoser.note_sound(["decode-0"])
    assert diagnoser.recent("decode-0", old) == old
    log.write_text(f"{old}new\n")
    diagnoser.note_sound(["decode-0"])
    assert diagnoser.recent("decode-0", log.read_text()) == "new\n"


def test_a_second_fault_does_not_quote_the_first(tmp_path):
    with serve(tmp_path, decode={"count": 2}) as up:
        with Store(up.name).log("prefill-0").open("a") as log:
            log.write("torch.OutOfMemoryError: CUDA out of memory.\n")
        up.restart("decode-1")
        os.kill(worker(up, "decode-0").pid, signal.SIGKILL)
        wait_for(lambda: worker(up, "decode-0").restarts and up.status().state == "ready")
        assert "CUDA out of memory" not in causes(up, "decode-0")


@pytest.mark.parametrize(
    "router",
    [
        f"\n  api_key: {KEY}",
        f"\n  api_key: *{KEY}",
        f"\n  api_key: !{KEY}",
        f"\n  api_key:{KEY}",
        f"\n  api_key {KEY}",
        f" {{port: 0, api_key:{KEY}}}",
        f"\n  api_key = {KEY}",
    ],
)
def test_a_key_typed_into_the_file_is_never_printed(tmp_path, router):
    (file := tmp_path / "t.yaml").write_text(
        f"model: m\nengine: simulated\ndirect: {{}}\nrouter:{router}"
    )
    with pytest.raises(pdserve.UsageError) as refusal, pdserve.serve(pdserve.load_topology(file)):
        pass
    assert KEY not in f"{refusal.value} {refusal.value!r}"


def test_a_key_that_passes_for_a_name_is_in_no_report(cli):
    file, bundle = cli.topology(router={"port": 0, "api_key": KEY}), cli.folder / "b.tar.gz"
    done = [
        cli.run("up", file, "--dry-run", "--json"),
        cli.run("doctor", file, "--json", code=1),
        cli.start("doctor", file, "--bundle", "--output", bundle),
    ]
    done.pop().wait()
    with tarfile.open(bundle) as tar:
        packed = b"".join(tar.extractfile(each).read() for each in tar if each.isfile())
    assert KEY not in "".join(each.stdout + each.stderr for each in done) + packed.decode()


def test_a_job_of_the_batch_api_ends_when_its_model_changes(tmp_path):
    body = {"model": "tiny", "prompt": "go", "max_tokens": 200_000, "ignore_eos": True}
    row = json.dumps({"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": body})
    with serve(tmp_path, **ONE_WORKER, revision="v1") as up:
        store = Store(up.name)
        url, token = f"{up.status().admin_url}/v1", store.token_file.read_text()
        api = openai.OpenAI(base_url=url, api_key=token, http_client=http)
        file = api.files.create(file=("in.jsonl", row.encode()), purpose="batch")
        job = api.batches.create(
            input_file_id=file.id, endpoint="/v1/completions", completion_window="24h"
        )
        wait_for(lambda: any("v1" in x.read_text() for x in store.folder.rglob("job.json")))
        up.apply(topology(tmp_path, **ONE_WORKER, revision="v2"))
        errors = wait_for(lambda: api.batches.retrieve(job.id).error_file_id)
        assert api.files.content(errors).json()["error"]["code"] == "model_changed"
