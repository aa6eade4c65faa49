import json
import os
import signal
import socket

import psutil
import pytest
from support import FRONTS, ROOT, complete, family, streaming, survivors, wait_for

import pdserve

pytestmark = pytest.mark.slow


def test_version_schema_and_validate(cli):
    assert cli.run("--version").stdout == f"pdserve {pdserve.__version__}\n"
    assert json.loads(cli.run("schema").stdout)["oneOf"][0] == {"required": ["model"]}
    assert cli.json("validate", cli.topology())["ok"]
    bad = cli.topology(decode={"count": -1}, devise="cpu")
    assert [p["key"] for p in cli.json("validate", bad, code=2)["problems"]] == [
        "decode.count",
        "devise",
    ]
    assert "sim.yaml:1: decode.count" in cli.run("up", bad, code=2).stderr


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--env", "hf_secret"], "NAME=value"),
        (["--name", "../up"], "cannot name"),
        (["--device", "tpu"], "unknown device"),
    ],
)
def test_bad_options_exit_with_2_and_start_nothing(cli, args, message):
    said = cli.run("up", cli.topology(), *args, code=2).stderr
    assert message in said
    assert "hf_secret" not in said
    assert not (cli.folder / "home").exists()


def test_with_no_deployment(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        refused = cli.topology("x.yaml", router={"port": taken.getsockname()[1]})
        assert "is in use" in cli.run("up", refused, code=1).stderr
    assert "pdserve up" in cli.run("status", code=1).stderr
    assert "no deployment is named x" in cli.run("logs", "--name", "x", code=2).stderr
    assert cli.json("down")["was_running"] is False


def test_a_dry_run_needs_no_gpu_and_no_model(cli, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("INHERITED", "1")
    path = ROOT / "topologies/2p2d-tp2.yaml"
    *workers, router, gateway = cli.json("up", path, "--dry-run", "--env", "A=b=c")["processes"]
    assert [(w["id"], w["gpu_ids"], w["env"]["A"]) for w in workers] == [
        ("prefill-0", [0, 1], "b=c"),
        ("prefill-1", [2, 3], "b=c"),
        ("decode-0", [4, 5], "b=c"),
        ("decode-1", [6, 7], "b=c"),
    ]
    assert (router["role"], gateway["role"], gateway["ports"]) == ("router", "gateway", [8000])
    assert 8000 not in router["ports"]
    alone = cli.topology(gateway=False, router={})
    router = cli.json("up", alone, "--dry-run")["processes"][-1]
    assert (router["role"], router["ports"][0]) == ("router", 8000)
    assert "INHERITED" not in workers[0]["env"]
    assert "--model-path is unresolved" in cli.run("up", path, "--dry-run").stdout


def test_a_detached_deployment_from_up_to_down(cli):
    path = cli.topology(name="a b;$(c)'")
    up = cli.json("up", path, "--detach", "--env", "HF_TOKEN=hf_very_secret")
    assert up["state"] == "ready"
    assert complete(up["router_url"])
    assert "already running" in cli.run("up", path, code=1).stderr

    status = cli.json("status")
    assert status.keys() >= {"state", "pid", "router_url", "admin_url", "workers", "pairs"}
    assert [
        (w["id"], w["model"], w["role"], w["state"], w["gpu_ids"]) for w in status["workers"]
    ] == [
        ("prefill-0", "a b;$(c)'", "prefill", "ready", [0]),
        ("decode-0", "a b;$(c)'", "decode", "ready", [1]),
    ]
    assert "prefill-0 -> decode-0  proved" in cli.run("status").stdout
    for each in status["workers"]:
        assert psutil.Process(each["pid"]).environ()["HF_TOKEN"] == "hf_very_secret"
    everyone = family(status["pid"])
    assert "hf_very_secret" not in str(survivors(everyone))
    assert "control-plane" not in str(survivors(everyone))
    for file in (cli.folder / "home/sim").rglob("*"):
        assert file.stat().st_mode & 0o077 == 0
        assert not file.is_file() or b"hf_very_secret" not in file.read_bytes()

    logs, events = cli.start("logs", "decode-0", "-f"), cli.start("events", "-f", "--json")
    assert "pdserve starts decode-0" in logs.stdout.readline()
    assert "Did you mean decode-0?" in cli.run("restart", "decode0", code=2).stderr
    assert [w["restarts"] for w in cli.json("restart", "decode-0")["workers"]] == [0, 1]

    everyone = family(status["pid"])
    assert cli.json("down")["was_running"]
    assert survivors(everyone) == []
    assert [line[:3] for line in logs.stdout] == ["sim", "---", "sim"]
    followed = list(map(json.loads, events.stdout))
    assert followed == cli.json("events")["events"]
    assert [e["state"] for e in followed if e["subject"] == "deployment"] == [
        *("starting", "ready", "degraded", "ready", "stopping", "stopped")
    ]
    assert cli.json("status")["state"] == "stopped"
    assert "not running" in cli.run("restart", "--all", code=1).stderr


def test_the_dry_run_is_the_run(cli):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    keys = {
        "prefill": None,
        "decode": None,
        "direct": {"env": {"A": "1"}},
        "ports": {"direct": port},
    }
    planned = cli.json("up", cli.topology(**keys), "--dry-run")["processes"][0]
    running = psutil.Process(cli.up(**keys)[1].workers[0].pid)
    picked = planned["argv"].index("--nccl-port") + 1  # free ports are picked anew for each run
    planned["argv"][picked] = running.cmdline()[picked]
    assert running.cmdline() == planned["argv"]
    assert running.environ().items() >= planned["env"].items()


def test_with_two_running_a_name_is_needed(cli):
    starting = [
        cli.start("up", cli.topology(f"{name}.yaml", args="--sim-start-seconds 600"))
        for name in "ab"
    ]
    wait_for(lambda: cli.status("a") and cli.status("b"))
    assert "a, b" in cli.run("down", code=2).stderr
    cli.run("down", "--name", "a")
    assert starting[0].wait() == 0
    assert cli.json("status")["name"] == "b"


@pytest.mark.parametrize("mode", [[], ["--detach"]])
def test_a_failed_start_exits_with_1_and_is_remembered(cli, mode):
    done = cli.run("up", cli.topology(decode={"args": "--sim-fault crash"}), *mode, code=1)
    assert "decode-0 was killed by SIGKILL: RuntimeError: simulated crash" in done.stderr
    assert "\x1b" not in done.stderr
    status = cli.status()
    assert (status.state, [w.state for w in status.workers]) == ("failed", ["stopped", "failed"])


@pytest.mark.parametrize(
    ("how", "front"),
    [(signal.SIGINT, "gateway"), (signal.SIGTERM, "gateway"), *(("down", f) for f in FRONTS)],
)
def test_a_stop_finishes_the_request_in_flight(cli, how, front):
    process, status = cli.up(**FRONTS[front])
    everyone = family(process.pid)
    assert status.pid == process.pid
    with streaming(status.router_url, 200) as rest:
        cli.start("down") if how == "down" else process.send_signal(how)
        assert len(rest()) == 201
    assert process.wait() == 0
    assert survivors(everyone) == []


def test_a_second_ctrl_c_does_not_wait(cli):
    process, status = cli.up(timeouts={"drain": "1h"})
    with streaming(status.router_url, 200_000):
        process.send_signal(signal.SIGINT)
        wait_for(lambda: cli.status().state == "stopping")
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0


def test_a_terminal_gets_a_live_board(cli, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    ours, theirs = os.openpty()
    process = cli.start(
        "up", cli.topology(args="--sim-start-seconds 1"), stdout=theirs, stderr=theirs
    )
    os.close(theirs)
    screen = b""
    while b"curl" not in screen:
        screen += os.read(ours, 1 << 16)
    assert b"loading weights" in screen
    assert b"1 of 1 proved" in screen
    # The terminal goes away.
    os.close(ours)
    process.send_signal(signal.SIGHUP)
    assert cli.json("restart", "decode-0")["state"] == "ready"
    cli.run("down")
    assert process.wait() == 0
