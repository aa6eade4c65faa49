"""The files in launch/, and what systemd is told."""

import contextlib
import json
import os
import re
import secrets
import shlex
import shutil
import signal
import socket
import subprocess
import tomllib
from pathlib import Path

import psutil
import pytest
from support import PDSERVE, ROOT, complete, family, serve, survivors, wait_for

from pdserve.child import init
from pdserve.service import notify
from pdserve.status.schema import ProcessStatus, Status

UNIT = (ROOT / "launch/pdserve.service").read_text()
DOCKERFILE = (ROOT / "launch/Dockerfile").read_text()
SBATCH = ROOT / "launch/serve.sbatch"


class Systemd:
    """Its end of NOTIFY_SOCKET."""

    def __init__(self, listener):
        self.listener, self.lines = listener, []

    def heard(self):
        with contextlib.suppress(BlockingIOError):
            while True:
                self.lines += self.listener.recv(4096).decode().split("\n")
        return self.lines

    def wait_for(self, start):
        wait_for(lambda: any(line.startswith(start) for line in self.heard()))


@pytest.fixture
def systemd(monkeypatch):
    name = f"pdserve-test-{secrets.token_hex(8)}"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as listener:
        listener.bind(f"\0{name}")
        monkeypatch.setenv("NOTIFY_SOCKET", f"@{name}")
        yield Systemd(listener)


def tool(name, package):
    assert shutil.which(name), f"this test needs Debian's {package}"
    return name


def from_unit(key, file):
    """The arguments of each of the unit's own commands, for a file of ours."""
    lines = UNIT.replace("/etc/pdserve/topology.yaml", str(file)).splitlines()
    return [shlex.split(line)[1:] for line in lines if line.startswith(f"{key}=")]


def status(state, detail=""):
    router = ProcessStatus(id="router", state="starting", pid=2, url="", restarts=0, detail=detail)
    words = dict.fromkeys(("name", "router_url", "metrics_url", "model", "engine", "device"), "")
    return Status(**words, state=state, pid=1, router=router, workers=[], pairs=[])


def test_a_log_line_cannot_pass_for_an_assignment(systemd):
    notifier = notify.Notifier(init.Systemd().tell)
    notifier.hear(status("starting", "oh\nREADY=1\0" + "x" * 9000), proved=False)
    (line,) = systemd.heard()
    assert line.startswith("STATUS=starting: 0 of 0 workers ready; router: oh READY=1 x")
    assert "NOTIFY_SOCKET" not in os.environ


def test_what_could_not_be_sent_is_sent_later(monkeypatch):
    monkeypatch.setenv("NOTIFY_SOCKET", f"@{(name := secrets.token_hex(8))}")
    notifier = notify.Notifier(init.Systemd().tell)
    notifier.hear(status("ready"), proved=True)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as late:
        late.bind(f"\0{name}")
        notifier.hear(status("degraded"), proved=False)
        assert "READY=1" in Systemd(late).heard()


@pytest.mark.slow
def test_the_units_commands_start_reload_and_stop(cli, systemd):
    file = cli.topology()
    process = cli.start(*from_unit("ExecStart", file)[0])
    systemd.wait_for("READY=1")
    ready = cli.status("pdserve")
    assert [pair.ok for pair in ready.pairs] == [True]
    assert complete(ready.router_url)
    before = systemd.lines[: systemd.lines.index("READY=1")]
    assert "EXTEND_TIMEOUT_USEC=120000000" in before
    assert any(line.startswith("STATUS=starting: 0 of 2 workers ready") for line in before)
    systemd.wait_for(f"STATUS=ready: 2 of 2 workers ready at {ready.router_url}")

    for child in psutil.Process(process.pid).children():
        assert "PDSERVE_HOME" in child.environ()
        assert "NOTIFY_SOCKET" not in child.environ()
    assert all("NOTIFY_SOCKET" not in psutil.Process(w.pid).environ() for w in ready.workers)

    cli.topology(decode={"count": 2})
    for command in from_unit("ExecReload", file):
        cli.run(*command)
    reloaded = cli.status("pdserve")
    assert reloaded.supervisor_pid != ready.supervisor_pid
    assert reloaded.gateway.pid != ready.gateway.pid
    assert {w.pid for w in ready.workers} < {w.pid for w in reloaded.workers}
    systemd.wait_for("STATUS=ready: 3 of 3")

    everything = family(process.pid)
    assert "STOPPING=1" not in systemd.heard()
    process.terminate()
    systemd.wait_for("STOPPING=1")
    assert process.wait() == 0
    assert not survivors(everything)
    assert systemd.heard().count("READY=1") == 2  # once by each supervisor


@pytest.mark.slow
def test_healthy_workers_with_a_broken_kv_path_are_never_ready(cli, systemd):
    process = cli.start("up", cli.topology(args=["--sim-fault", "failing-kv"]))
    systemd.wait_for("STOPPING=1")
    wait_for(lambda: systemd.heard() and process.poll() is not None)
    assert process.returncode == 1
    assert "READY=1" not in systemd.heard()


@pytest.mark.slow
def test_the_library_says_nothing(tmp_path, systemd):
    with serve(tmp_path):
        assert os.environ["NOTIFY_SOCKET"]
    assert systemd.heard() == []


@pytest.mark.slow
def test_systemd_accepts_the_unit(tmp_path):
    def complaints(text):
        (unit := tmp_path / "pdserve.service").write_text(text)
        argv = [tool("systemd-analyze", "systemd"), "verify", unit]
        done = subprocess.run(argv, capture_output=True, text=True)
        return [line for line in done.stderr.splitlines() if "pdserve" in line], done.returncode

    installed = UNIT.replace("/opt/pdserve/bin/pdserve", PDSERVE)
    assert complaints(installed) == ([], 0)
    assert complaints(installed.replace("KillMode=mixed", "KillMode=mixd"))[0]


@pytest.mark.slow
def test_shellcheck_accepts_the_scripts():
    argv = [tool("shellcheck", "shellcheck"), SBATCH, *(ROOT / "launch").glob("*.sh")]
    done = subprocess.run(argv, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.mark.slow
def test_the_slurm_script_serves_and_the_images_health_check_sees_it(cli, monkeypatch):
    def healthy():
        check = re.search(r"^HEALTHCHECK.*\n +CMD (.*)", DOCKERFILE, re.M)[1]
        return subprocess.run(["sh", "-c", check], capture_output=True).returncode == 0

    monkeypatch.setenv("PATH", f"{Path(PDSERVE).parent}:{os.environ['PATH']}")
    monkeypatch.setenv("SLURM_JOB_ID", "42")
    argv = ["bash", SBATCH, cli.topology(engine="sglang"), "--engine", "simulated"]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as job:
        try:
            assert "--name job-42" in job.stdout.readline()
            assert job.stdout.readline().startswith("ready:")
            assert cli.status("job-42").pid == job.pid
            assert healthy()
        finally:
            job.send_signal(signal.SIGTERM)
        assert job.wait() == 0
    assert not healthy()


def test_the_image_has_the_tested_engine_and_all_that_the_wheel_is_built_from():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (tag,) = re.findall(r"^ARG SGLANG_IMAGE=lmsysorg/sglang:v(.+)", DOCKERFILE, re.M)
    assert f"sglang=={tag}" in project["optional-dependencies"]["sglang"]
    (volume,) = re.findall(r"^VOLUME (.+)", DOCKERFILE, re.M)
    for name in ("SGLANG_CACHE_DIR", "SGLANG_JIT_CACHE_DIR", "TORCH_EXTENSIONS_DIR"):
        assert f" {name}={volume}/." in DOCKERFILE
    copied = set(" ".join(re.findall(r"^COPY (.+) \S+$", DOCKERFILE, re.M)).split())
    assert copied == set(re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.M))
    assert copied == {"pdserve", "pyproject.toml", project["readme"], "LICENSE"}
    assert json.loads(re.search(r"^ENTRYPOINT (.+)", DOCKERFILE, re.M)[1]) == [*project["scripts"]]
