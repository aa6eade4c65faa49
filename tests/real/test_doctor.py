"""Preflight's verdicts and the catalogue's signs, held against real SGLang and the real router."""

import json
import socket
import subprocess
import sys
from dataclasses import replace

import pytest
from support import REAL, write_topology

import pdserve
from pdserve.allocation.allocator import dry_run
from pdserve.cli import doctor_work
from pdserve.diagnosis.scan import diagnose

# One import of SGLang serves every fault: each runs in a fork, with a log of its own.
PROVOKE = """
import json, multiprocessing, os, sys, traceback
from pdserve.child import preload
preload.import_engine()
multiprocessing.set_start_method("fork", force=True)
multiprocessing.set_start_method = lambda *_, **__: None
for log, argv, env in json.loads(sys.argv[1]):
    if not (pid := os.fork()):
        fd = os.open(log, os.O_WRONLY | os.O_CREAT)
        os.dup2(fd, 1), os.dup2(fd, 2), os.environ.update(env)
        try:
            preload.serve(argv)
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(1)
    os.waitpid(pid, 0)
"""
MOONCAKE = {"transfer": {"backend": "mooncake"}}
FAULTS = {
    "unknown-flag": {"args": "--contxt-length 5"},
    "flag-value": {"args": "--dtype flaot32"},
    "context-too-long": {"args": "--context-length 1M"},
    "ib-device-absent": {"transfer": {"backend": "mooncake", "ib_device": "absent_0"}},
    "tp-does-not-divide": {"prefill": {"tp": 2}, "decode": {"tp": 2}},
}


def errors(findings):
    return [each.code for each in findings if each.severity == "error"]


def examine(file):
    return doctor_work.examine(doctor_work.DoctorOptions(file, None, (), None, None)).findings


def test_preflight_refuses_what_the_engine_would_and_its_log_says_the_same(tmp_path):
    from huggingface_hub import snapshot_download

    from pdserve.child.fetch import unwanted

    folder = snapshot_download(REAL["model"], ignore_patterns=unwanted(["model.safetensors"]))
    base = REAL | MOONCAKE | {"model": folder}
    sound = write_topology(
        tmp_path, **base, args="--context-len 4k --dtype=float32 --enable-metrics"
    )
    assert examine(sound) == []

    runs = []
    for code, keys in FAULTS.items():
        file = write_topology(tmp_path, **base | keys)
        assert errors(examine(file)) == [code]
        spec = dry_run(pdserve.load_topology(file)).process("prefill-0")
        runs.append((str(tmp_path / code), spec.argv, dict(spec.env)))
    argv = [sys.executable, "-P", "-c", PROVOKE, json.dumps(runs)]
    subprocess.run(argv, env=spec.environment(), check=True, timeout=600, capture_output=True)
    assert [errors(diagnose([tmp_path / code]))[0] for code in FAULTS] == list(FAULTS)


@pytest.mark.parametrize("implementation", ["sglang-router", "smg"])
def test_a_router_whose_metrics_port_is_taken(tmp_path, implementation):
    file = write_topology(tmp_path, router={"implementation": implementation})
    with socket.create_server(("127.0.0.1", 0)) as taken, (tmp_path / "log").open("w") as log:
        port = taken.getsockname()[1]
        made = dry_run(pdserve.load_topology(file))
        spec = replace(made, router=replace(made.router, metrics_port=port)).process("router")
        subprocess.run(spec.argv, env=spec.environment(), stdout=log, stderr=log, timeout=120)
    assert errors(diagnose([tmp_path / "log"])) == ["metrics-port-in-use"]
