"""The command, against scripted servers and simulated deployments."""

import csv
import json
import shlex
import signal
import ssl
import subprocess
import sys
import threading
import time

import psutil
import pytest
import support
from scripted import HEAD, answer, chunked, refusal, serving, token

import pdserve
from pdserve.bench.deployer import Deployer
from pdserve.bench.report.progress import BenchProgress

pytestmark = pytest.mark.slow

BENCH = [sys.executable, "-m", "pdserve.bench"]
SHORT = "--input-len 40 --output-len 3"
KEY = "sk-very-secret"


def start(flags, *more):
    argv = [*BENCH, *map(str, more), *shlex.split(flags), "--json"]
    return subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def finish(process, code=0):
    """The result, or the message if there is none."""
    out, errors = process.communicate(timeout=600)
    assert process.returncode == code, errors
    assert "Traceback" not in errors
    assert KEY not in out + errors
    return json.loads(out) if out else errors


def bench(flags, *more, code=0):
    return finish(start(flags, *more), code)


def test_it_learns_what_a_strict_chat_server_wants(tmp_path, monkeypatch):
    def strict(request):
        if request.headers["Authorization"] != f"Bearer {KEY}":
            return refusal(401, "wrong key")
        if request.path != "/v1/chat/completions":
            return refusal(404, "no such route")
        for name, said in [("ignore_eos", "ignore_eos"), ("max_tokens", "max_completion_tokens")]:
            if name in request.body:
                return refusal(400, f"unsupported; see {said}")
        return refusal(500, f"oops with {KEY}") if request.index == 7 else answer(request, 7)

    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    with serving(strict) as (url, seen):
        assert "OPENAI_API_KEY" in bench(f"--url {url}", code=1)
        flags = f"--url {url} --api-key {KEY} --requests 6 --concurrency 1 {SHORT}"
        result = bench(flags, "--out", tmp_path)
    assert (result["api"], result["requests"]) == ("chat", {"ok": 5, "failed": 1})
    assert (result["input_tokens"], result["output_tokens"]) == (200, 15)
    assert result["error_examples"] == {"http_500": "oops with ***"}
    assert all(said in str(result["warnings"]) for said in ("ignore_eos", "no tokenizer"))
    assert len({request.client_address for request in seen[-6:]}) == 1
    assert json.loads((tmp_path / "result.json").read_text()) == result
    assert not [file for file in tmp_path.iterdir() if KEY in file.read_text()]


def test_an_open_loop_sends_on_though_nothing_is_answered_and_shards_cover_it_once():
    everyone = threading.Barrier(30, timeout=120)

    def slow(request):
        everyone.wait()
        return answer(request)

    with serving(slow) as (url, seen):
        flags = f"--url {url} --rate 100 --burstiness inf --requests 30 --processes 2 --warmup 0"
        result = bench(f"{flags} {SHORT}")
    assert result["requests"] == {"ok": 30, "failed": 0}
    assert len({request.body["prompt"] for request in seen}) == 30
    assert result["ttft_ms"]["max"] >= 285  # the first waited for the last to be due


def test_a_client_that_is_held_up_counts_the_delay_and_says_so():
    with serving() as (url, seen):
        process = start(f"--url {url} --rate 20 --requests 40 --warmup 0 {SHORT}")
        support.wait_for(lambda: seen)
        [child] = psutil.Process(process.pid).children()
        child.suspend()
        time.sleep(2.5)  # the fault itself, which outlasts the schedule
        sent = len(seen)
        child.resume()
        result = finish(process)
    assert result["requests"]["ok"] == 40
    assert sent > 30 or result["ttft_ms"]["p90"] > 400
    assert sent > 30 or "the client was a bottleneck" in str(result["warnings"])


def test_each_kind_of_failure_is_counted_and_a_stale_connection_is_not_one():
    over = threading.Event()

    def faulty(request):
        if request.index == 4:
            over.wait(120)
        return {1: None, 3: HEAD + chunked(token())}.get(request.index, answer(request))

    with serving(faulty) as (url, _):
        result = bench(f"--url {url} --requests 5 --concurrency 1 --warmup 0 --timeout 3 {SHORT}")
        over.set()
    assert result["errors"] == {"cut_short": 1, "timeout": 1}
    assert (result["requests"]["ok"], result["client"]["resent"]) == (3, 1)


def test_conversations_carry_the_replies_over_tls(tmp_path, monkeypatch):
    make = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=test"
    make += " -addext subjectAltName=IP:127.0.0.1 -keyout key -out cert"
    subprocess.run(make.split(), cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    turns = [("human", "one \ud83d"), ("gpt", "two"), ("human", "three"), ("gpt", "x y")]
    talk = {"conversations": [{"from": who, "value": said} for who, said in turns]}
    (tmp_path / "trace").write_text(json.dumps([talk]))
    with serving(tls=tls) as (url, seen):
        assert "SSL_CERT_FILE" in bench(f"--url {url} --model m", code=1)
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert"))
        assert bench(f"--url {url}", "--trace", tmp_path / "trace")["output_tokens"] == 3
    first, *rest = [message["content"] for message in seen[-1].body["messages"]]
    assert (first.split()[4:], rest) == (["one", "?"], [" a", "three"])


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupt_gives_what_had_finished_and_leaves_no_process(how):
    over = threading.Event()

    def stalling(request):
        return over.wait(120) and None if request.index >= 5 else answer(request)

    with serving(stalling) as (url, seen):
        process = start(f"--url {url} --duration 1h --concurrency 1 --warmup 0 {SHORT}")
        support.wait_for(lambda: len(seen) == 6)
        family = support.family(process.pid)
        process.send_signal(how)
        result = finish(process, 130 if how == signal.SIGINT else -how)
        support.wait_until_gone(family)
        over.set()
    if how == signal.SIGINT:
        assert (result["requests"], result["abandoned"]) == ({"ok": 5, "failed": 0}, 1)


def test_it_finds_the_running_deployment_and_its_key(cli, monkeypatch):
    assert "no deployment is running" in bench("", code=1)
    monkeypatch.setenv("MY_KEY", KEY)
    with support.serve(cli.folder, router={"port": 0, "api_key": "$MY_KEY"}):
        result = bench(f"--requests 8 {SHORT}")
    assert (result["requests"]["ok"], result["input_tokens"]) == (8, 320)
    assert (result["simulated"], result["gpus"]) == (True, 2)


def test_compare_builds_the_baseline_and_finds_the_winner(cli):
    split = cli.topology(args=["--sim-transfer-ms", 15])  # 600 ms more for every request
    flags = f"--rounds 4 --passes 1 --requests 4 --warmup 1 {SHORT} --rate 50"
    result = bench(flags, "compare", split, "--out", cli.folder / "out")
    assert result["winner"] == "undivided"
    assert [each["gpu_ids"] for each in result["layouts"]] == [[0, 1], [0, 1]]
    assert len({one["salt"] for each in result["layouts"] for one in each["rounds"]}) == 8
    assert len(pdserve.load_topology(cli.folder / "out/undivided.yaml").direct_workers) == 2
    assert len(list(csv.reader((cli.folder / "out/requests.csv").read_text().splitlines()))) == 33


def test_a_reshape_keeps_the_workers_that_it_can():
    with Deployer(BenchProgress()) as stage:
        before = stage.serve(support.SIMULATED, "", reshape=True)
        after = stage.serve(support.SIMULATED | {"decode": {"count": 2}}, "", reshape=True)
    assert (stage.starts, stage.reshapes, after.gpus) == (1, 1, 3)
    assert {worker.pid for worker in before.workers} < {worker.pid for worker in after.workers}


def test_tune_survives_a_broken_layout_and_resumes(cli):
    # One request at a time, each for 0.1 s, so every layout has a limit on any machine.
    slow = ["--sim-step-ms", 100, "--max-running-requests", 1]
    path = cli.topology(gpu_budget=3, args=slow, direct={"count": 0, "args": ["--sim-typo"]})
    out = cli.folder / "out"
    flags = (
        f"--tp 1 --slo ttft=1500 --requests 20 --rate 12 --input-len 8 --output-len 1 --out {out}"
    )

    def trials():
        file = out / "journal.json"
        return json.loads(file.read_text())["trials"] if file.exists() else []

    process = start(flags, "tune", path)
    support.wait_for(lambda: len(trials()) >= 2)
    process.terminate()
    before = finish(process, 130)
    result = bench(flags, "tune", path)
    assert result["trials"][: len(before["trials"])] == before["trials"]
    states = {each["layout"]: each["state"] for each in result["layouts"]}
    assert (states["3 direct"], result["ending"]) == ("would not run", "finished")
    best = pdserve.load_topology(result["topology"])
    assert [len(best.decode_workers), 1] == result["winner"]["decode"]
