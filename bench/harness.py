"""What the benchmarks share: a deployment under pdserve, and the same one started by hand."""

import asyncio
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import psutil

from pdserve.service import remote
from pdserve.store import Store

ROOT = Path(__file__).parent.parent
PDSERVE = str(Path(sys.executable).parent / "pdserve")
QUICKSTART = ROOT / "topologies" / "quickstart.yaml"
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextlib.contextmanager
def scratch():
    """A folder for topology files, which is also PDSERVE_HOME."""
    with tempfile.TemporaryDirectory(prefix="pdserve-bench-") as folder:
        os.environ["PDSERVE_HOME"] = folder
        yield Path(folder)


@contextlib.contextmanager
def part(title):
    """Yields a scratch folder."""
    print(f"\n== {title}", flush=True)
    began = time.monotonic()
    with scratch() as folder:
        yield folder
    print(f"took {time.monotonic() - began:.0f} s", flush=True)


def keep_evidence(name="bench"):
    kept = shutil.copytree(
        Store(name).folder,
        tempfile.mkdtemp(prefix="pdserve-evidence-"),
        ignore=shutil.ignore_patterns("*.sock"),
        dirs_exist_ok=True,
    )
    print(f"events and logs are in {kept}", flush=True)


def write_topology(folder, stem="bench", /, **keys):
    path = folder / f"{stem}.yaml"
    path.write_text(json.dumps(keys))
    return path


def pdserve(*args):
    run = subprocess.run([PDSERVE, *map(str, args), "--json"], capture_output=True, text=True)
    if run.returncode:
        sys.exit(f"pdserve {args[0]} failed:\n{run.stderr}")
    return json.loads(run.stdout)


def request(url, body=None, timeout=60):
    data = None if body is None else json.dumps(body).encode()
    asking = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    with _opener.open(asking, timeout=timeout) as reply:
        return reply.read()


def wait_for(condition, timeout=600, every=0.05):
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            if condition():
                return
        time.sleep(every)
    raise TimeoutError(f"still waiting after {timeout} s")


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


def first_token(url, model):
    body = {"model": model, "prompt": "The capital of France is", "max_tokens": 1}
    wait_for(lambda: request(f"{url}/v1/completions", body))


def simulated(folder, prefill=2, decode=2, **keys):
    roles = {"prefill": {"count": prefill}, "decode": {"count": decode}}
    host = {"engine": "simulated", "gpu_budget": prefill + decode, "router": {"port": 0}}
    return write_topology(folder, model="m", **roles, **host, **keys)


def real(folder, **keys):
    model = {"model": REAL_MODEL, "name": "m", "device": "cpu"}
    return write_topology(folder, **model, prefill={}, decode={}, router={"port": 0}, **keys)


def status():
    """Asked from this process, since it is polled."""
    return remote.status(Store("bench"))


def is_ready(name, pid):
    """By what the run with that `pid` last recorded."""
    with contextlib.suppress(OSError):
        last = json.loads(Store(name).status_file.read_text())
        return (last["pid"], last["state"]) == (pid, "ready")
    return False


def working_in(folder):
    """Every process of a deployment stays in its working folder, orphaned or not."""
    there = (each for each in psutil.process_iter(["cwd"]) if each.info["cwd"] == str(folder))
    return {process for process in there if process.pid != os.getpid()}


def restarts():
    return sum(each.restarts for each in status().processes)


@contextlib.contextmanager
def supervised(path):
    """Yields the status once it is ready."""
    status = pdserve("up", path, "--detach")
    try:
        yield status
    finally:
        pdserve("down", "--force")


def flag(process, name):
    return process["argv"][process["argv"].index(name) + 1]


class ByHand:
    """What a launch script does: start the workers together, wait for /health, start the router.

    The workers get the command lines and environment of pdserve's dry run, and a model that is
    already in a local folder. The router is told only where to listen and where the workers are.
    """

    def __init__(self, path):
        planned = {each["id"]: each for each in pdserve("up", path, "--dry-run")["processes"]}
        planned.pop("gateway", None)
        self._router, self.workers = planned.pop("router"), list(planned.values())
        self.url = f"http://127.0.0.1:{flag(self._router, '--port')}"
        self.processes = {}
        for worker in self.workers:
            if worker["unresolved"]:
                at = worker["argv"].index("--model-path") + 1
                fetch = [sys.executable, "-m", "pdserve.child.fetch", worker["argv"][at]]
                worker["argv"][at] = subprocess.check_output(fetch, text=True).split()[-1]

    def _spawn(self, id_, argv, env):
        self.processes[id_] = subprocess.Popen(
            argv,
            env=os.environ | env,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def worker_url(self, worker):
        return f"http://127.0.0.1:{flag(worker, '--port')}"

    def start_workers(self):
        for worker in self.workers:
            self._spawn(worker["id"], worker["argv"], worker["env"])
        for worker in self.workers:
            wait_for(
                lambda w=worker: request(f"{self.worker_url(w)}/health") is not None, every=0.2
            )

    def start_router(self, *, skip_sglang_import=False):
        args = [
            "--pd-disaggregation",
            "--host",
            "127.0.0.1",
            "--port",
            flag(self._router, "--port"),
        ]
        args += ["--prometheus-host", "127.0.0.1"]
        args += ["--prometheus-port", flag(self._router, "--prometheus-port")]
        for worker in self.workers:
            args += [f"--{worker['role']}", self.worker_url(worker)]
            if worker["role"] == "prefill":
                args.append(flag(worker, "--disaggregation-bootstrap-port"))
        program = ["-m", "sglang_router.launch_router"]
        if skip_sglang_import:  # the same router, where its start-up is not being measured
            run = "from sglang_router.launch_router import main; main()"
            program = ["-c", f"import sys; sys.modules['sglang'] = None; {run}"]
            args += ["--log-level", "warn"]
        self._spawn("router", [sys.executable, *program, *args], {})

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes.values():
            rest = []
            with contextlib.suppress(psutil.Error, ProcessLookupError):
                rest = psutil.Process(process.pid).children(recursive=True)
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            psutil.wait_procs(rest, timeout=2)


def verdict(name, value, target, unit="x"):
    """Prints a figure beside the most that it may be."""
    result = "met" if value <= target else "MISSED"
    print(f"{name}: {value:.3g}{unit} (target <= {target:g}{unit}): {result}", flush=True)


def at_least(name, value, target, unit="x"):
    result = "met" if value >= target else "MISSED"
    print(f"{name}: {value:.3g}{unit} (target >= {target:g}{unit}): {result}", flush=True)
