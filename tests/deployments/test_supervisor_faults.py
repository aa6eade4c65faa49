"""Faults of the supervisor itself."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest
from support import complete, family, survivors, wait_for, wait_until_gone

from pdserve.process import tree

pytestmark = pytest.mark.slow

STRAY = {"args": "--sim-fault stray-child"}


def decode_is(cli, state, restarts=0):
    status = cli.status()
    decode = status and status.workers[1]
    return decode and decode.pid and (decode.state, decode.restarts) == (state, restarts)


def test_sigkill_leaves_nothing_and_the_next_up_recovers(cli):
    process, _ = cli.up(decode=STRAY)
    everyone = family(process.pid)
    # Init and the supervisor, keepers, the gateway and the router, workers, and the stray.
    assert len(everyone) == 2 + 4 + 2 + 2 * 2 + 1
    process.kill()
    wait_until_gone(everyone)
    assert cli.status().state == "failed"
    assert "was killed" in cli.status().error
    assert complete(cli.up()[1].router_url)


@pytest.mark.parametrize(
    ("mode", "number"),
    [([], signal.SIGKILL), ([], signal.SIGINT), (["-d"], signal.SIGKILL), (["-d"], signal.SIGINT)],
)
def test_a_signal_during_the_start_leaves_nothing(cli, mode, number):
    process = cli.start("up", cli.topology(args="--sim-start-seconds 600"), *mode)
    wait_for(lambda: decode_is(cli, "starting"))
    everyone = family(process.pid)
    process.send_signal(number)
    wait_until_gone(everyone)
    assert "Traceback" not in process.stderr.read()


def test_what_outlives_even_the_keepers_is_swept_by_identity(cli):
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as bystander:
        process, status = cli.up()
        supervisor = psutil.Process(status.supervisor_pid)
        everyone, keepers = family(process.pid), supervisor.children()
        for each in everyone:
            os.kill(each.pid, signal.SIGSTOP)
        for each in (process, supervisor, *keepers):
            each.kill()
        process.wait()
        # A pid that has since been given to another process.
        file = cli.folder / "home/sim/processes.json"
        [(pid, started)] = tree.identities([bystander.pid])
        record = json.loads(file.read_text())
        record["processes"].append([pid, started - 1])
        # Stopped orphans get SIGHUP from the kernel, so the leftover is one of our own making.
        leftover = cli.start("up", cli.topology("other.yaml", args="--sim-start-seconds 600"))
        record["processes"] += tree.identities([leftover.pid])
        file.write_text(json.dumps(record))
        cli.up()
        assert survivors(everyone) == []
        assert leftover.poll() == -signal.SIGKILL
        assert bystander.poll() is None
        bystander.kill()


def test_damaged_state_is_reported_and_does_not_stop_the_next_up(cli):
    (folder := cli.folder / "home/sim").mkdir(parents=True)
    for name in ("lock", "status.json", "processes.json", "events.jsonl", "control.sock"):
        (folder / name).write_bytes(b'{"format": 1, "sta\0\xff')
    assert "no readable status" in cli.run("status", code=1).stderr
    assert complete(cli.up()[1].router_url)
    assert cli.json("events")["events"][0]["state"] == "starting"


def test_with_a_full_disk_and_no_output_it_still_serves_heals_and_stops(cli):
    (logs := cli.folder / "home/sim/logs").mkdir(parents=True)
    for path in (logs / "decode-0.log", logs / "router.log", logs.parent / "events.jsonl"):
        path.symlink_to("/dev/full")
    process = cli.start("up", cli.topology())
    assert any("No space left" in line for line in process.stderr)
    process.stderr.close()
    process.stdout.close()
    wait_for(lambda: decode_is(cli, "ready"))
    wait_for(lambda: cli.status().state == "ready")
    os.kill(cli.status().workers[1].pid, signal.SIGKILL)
    wait_for(lambda: decode_is(cli, "ready", restarts=1))
    assert complete(cli.status().router_url)
    cli.run("down")
    assert process.wait() == 0


def test_a_wall_clock_that_leaps_about_restarts_nobody(cli, monkeypatch):
    """Every Python process of the deployment sees each reading of the clock days from the last."""
    (cli.folder / "sitecustomize.py").write_text(
        "import random, time\n"
        "real = time.time\n"
        "time.time = lambda: real() + random.uniform(-1e6, 1e6)\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(cli.folder))
    _, status = cli.up(health={"interval": 0.1, "hang": 2})
    assert complete(status.router_url, max_tokens=600)  # lasts for longer than `hang`
    assert decode_is(cli, "ready")
